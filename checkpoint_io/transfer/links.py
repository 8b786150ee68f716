"""A framework's interface for moving values between the host and one device, tile by tile."""

from __future__ import annotations

import abc
import functools
import itertools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from checkpoint_io.runtime.parallel import Bytes
from sharding_policies import dtypes, geometry, log
from sharding_policies.geometry import Box

Result = TypeVar("Result")
Buffer: TypeAlias = Any  # An array on one device: a `tf.Tensor` or a `jax.Array`.


class FreeMemory(NamedTuple):
    """The bytes of a device that are free now, and that were free even at its peak use."""

    now: float
    always: float


class Link(abc.ABC):
    """A framework's operations on the memory of one device. Thread-safe."""

    name: str
    # Whether the device's memory is the process's heap, which keeps many freed tiles. Its tiles are
    # small, so that they stay within the bound on the host.
    is_heap = False
    # The bytes that the last background snapshot held on the device.
    last_snapshot = 0

    @abc.abstractmethod
    def can_cut(self, dtype: str, rank: int) -> bool:
        """Whether the device can read and write a box of such a buffer."""

    @abc.abstractmethod
    def cut(self, buffer: Buffer, start: Sequence[int], shape: Sequence[int]) -> Buffer:
        """The bits of a box, in any dtype of their width. `start` causes no recompile."""

    @abc.abstractmethod
    def fetch(self, buffers: Sequence[Buffer]) -> list[NDArray[Any]]:
        """Copies buffers to the host. All copies start before any is awaited."""

    @abc.abstractmethod
    def send(self, arrays: Sequence[NDArray[Any]]) -> list[Buffer]:
        """Copies arrays to the device at once. A buffer may alias an array outside `staging`."""

    def staging(self, nbytes: int) -> Bytes | None:
        """Reusable pinned memory to send from, or None if the framework has none."""
        return None

    @abc.abstractmethod
    def free_memory(self) -> FreeMemory:
        """How much memory the device has to spare. Where unknown, `always` is zero."""

    @abc.abstractmethod
    def duplicate(self, buffers: Sequence[Buffer]) -> list[Buffer | None]:
        """A copy of each buffer on the device, or None where the device cannot make one."""


def once(make: Callable[..., Result]) -> Callable[..., Result]:
    """Caches a function that threads call at the same time, so that only one traces or compiles."""
    results: dict[Hashable, Result] = {}
    locks: dict[Hashable, threading.Lock] = {}

    @functools.wraps(make)
    def call(*key: Hashable) -> Result:
        if key not in results:
            with locks.setdefault(key, threading.Lock()):
                if key not in results:
                    results[key] = make(*key)
        return results[key]

    return call


def passes_probe(what: str, fallback: str, probe: Callable[[], bool]) -> bool:
    """Tries a fast path against the plain one, and warns if it fails."""
    try:
        if probe():
            return True
        problem = "it gave wrong values"
    except Exception as error:
        problem = f"{type(error).__name__}: {str(error).strip()[:300]}"
    log.warning("%s failed its check (%s). %s", what, problem, fallback)
    return False


def random_bits(dtype: str, shape: Sequence[int], seed: int = 0) -> NDArray[Any]:
    """Values for a probe: any bit patterns that the dtype has, odd NaNs among them."""
    kind = dtypes.BY_NAME[dtype]
    tops = {"bool": 2, "int4": 16, "uint4": 16, "int2": 4, "uint2": 4, "float4_e2m1fn": 16}
    count = int(np.prod(shape)) * kind.itemsize
    raw = np.random.default_rng(seed).integers(0, tops.get(dtype, 256), count, np.uint8)
    return raw.view(kind.numpy).reshape(shape)


class Tile(NamedTuple):
    """A box that is copied between device and host, and the part of it that is used."""

    box: Box
    used: Box


def tiles(box: Box, held: Box, most: int) -> Iterator[Tile]:
    """Tiles of at most `most` elements whose used parts give `box` in row-major order.

    All have one shape, so that one compiled slice moves them all.

    Their length along the axis that is cut follows from `held`, which they stay inside, and not
    from `box`. So the last may overlap its neighbour or reach past `box`.
    """
    if not box.shape:
        yield Tile(box, box)
        return
    steps = geometry.strides(box.shape)
    axis = next(
        (a for a, step in enumerate(steps) if step <= most and box.shape[a] > 1), len(steps) - 1
    )
    count = -(-held.shape[axis] // (most // steps[axis]))
    length = -(-held.shape[axis] // count)
    ones, rest_start, rest = (1,) * axis, box.start[axis + 1 :], box.shape[axis + 1 :]
    for outer in itertools.product(*map(range, box.start[:axis], box.stop[:axis])):
        for low in range(box.start[axis], box.stop[axis], length):
            inside, used = min(low, held.stop[axis] - length), min(length, box.stop[axis] - low)
            yield Tile(
                Box((*outer, inside, *rest_start), (*ones, length, *rest)),
                Box((*outer, low, *rest_start), (*ones, used, *rest)),
            )
