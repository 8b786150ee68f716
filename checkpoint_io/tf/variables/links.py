"""TensorFlow's side of the pipeline between the host and a device."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from numpy.typing import NDArray

from checkpoint_io.tf.private import internals
from checkpoint_io.tf.variables import tensors
from checkpoint_io.tf.variables.cutting import Cutter, choose_cutter
from checkpoint_io.transfer.links import FreeMemory, Link, once, passes_probe, random_bits
from sharding_policies import dtypes
from sharding_policies.tf.adapter import task_of

# How many tensors one call copies. Each count is traced once for each dtype.
_BATCHES = (16, 4, 1)


@functools.lru_cache(maxsize=4096)
def is_accelerator(device: str, local_task: str) -> bool:
    """Whether a device is this process's, but its memory is not the host's."""
    return "/device:CPU:" not in device and "CUSTOM" not in device and task_of(device) == local_task


def link_to(device: str) -> TensorFlowLink:
    """The one link to a device."""
    return _link(device, internals.context_id())


@functools.cache
def _link(device: str, context: int) -> TensorFlowLink:
    return TensorFlowLink(device)


class TensorFlowLink(Link):
    """Copies go through graphs that span the two devices.

    A graph starts all its copies at once, and receives from a GPU in pinned memory. An eager copy
    does neither.
    """

    def __init__(self, device: str) -> None:
        self.name = device
        self.is_heap = "CPU:" in device
        self._cutter = once(functools.partial(choose_cutter, device))
        self._copier = once(_trace_copies)
        self._has_graphs = once(self._check_graphs)

    def can_cut(self, dtype: str, rank: int) -> bool:
        return tensors.can_slice(dtype, rank) and self._cutter(dtype) is not None

    def cutter(self, dtype: str) -> Cutter:
        """The way to read and write boxes, for a dtype that `can_cut` has accepted."""
        cutter = self._cutter(dtype)
        assert cutter is not None
        return cutter

    def cut(self, buffer: Any, start: Sequence[int], shape: Sequence[int]) -> Any:
        return self.cutter(buffer.dtype.name).cut(buffer, start, shape)

    def fetch(self, buffers: Sequence[Any]) -> list[NDArray[Any]]:
        return [tensors.to_array(each) for each in self._copy(buffers, tensors.host_device())]

    def send(self, arrays: Sequence[NDArray[Any]]) -> list[Any]:
        return self._copy([_on_host(array) for array in arrays], self.name)

    def _copy(self, values: Sequence[Any], device: str) -> list[Any]:
        """The tensors on a device. One that no graph takes stays, for its next use to copy it."""
        by_dtype: dict[Any, list[int]] = {}
        for number, value in enumerate(values):
            by_dtype.setdefault(value.dtype, []).append(number)
        copies = list(values)
        for dtype, numbers in by_dtype.items():
            while numbers and tensors.can_slice(dtype.name, 1) and self._has_graphs(dtype):
                count = next(count for count in _BATCHES if count <= len(numbers))
                batch, numbers = numbers[:count], numbers[count:]
                made = self._copier(dtype, count, device)(*(values[n] for n in batch))
                for number, copy in zip(batch, made, strict=True):
                    copies[number] = copy
        return copies

    def _check_graphs(self, dtype: Any) -> bool:
        def probe() -> bool:
            values = random_bits(dtype.name, (64, 96))
            (sent,) = self._copier(dtype, 1, self.name)(_on_host(values.copy()))
            (back,) = self._copier(dtype, 1, tensors.host_device())(sent)
            return all(
                tensors.to_array(each).tobytes() == values.tobytes() for each in (sent, back)
            )

        what = f"Copying {dtype.name} to and from {self.name} in batches"
        return passes_probe(what, "Each tensor is copied by itself.", probe)

    def free_memory(self) -> FreeMemory:
        if "/device:GPU:" not in self.name:  # XLA's devices claim a limit that is not theirs.
            return FreeMemory(math.inf, math.inf if self.is_heap else 0)
        limit = internals.memory_limits()[self.name]
        try:
            use = tf.config.experimental.get_memory_info(self.name)
        except ValueError:  # This allocator keeps no statistics.
            return FreeMemory(math.inf, 0)
        return FreeMemory(limit - use["current"], limit - use["peak"])

    def duplicate(self, buffers: Sequence[Any]) -> list[Any | None]:
        return [_duplicate(buffer) for buffer in buffers]


def _duplicate(tensor: Any) -> Any | None:
    if not tensor.dtype.is_floating or tensor.dtype.size < 2:  # A GPU may have no kernel for it.
        return None
    try:
        return tensors.copy_of(tensor)
    except tf.errors.ResourceExhaustedError:
        return None


def _on_host(array: NDArray[Any]) -> Any:
    with tf.device(tensors.host_device()):
        return tensors.to_tensor(array, tf.as_dtype(dtypes.lookup(array.dtype).code))


def _trace_copies(dtype: Any, count: int, device: str) -> Any:
    def copies(*values: Any) -> list[Any]:
        with tf.device(device):
            return [tf.identity(value) for value in values]

    signature = [tf.TensorSpec(None, dtype)] * count
    return tf.function(copies, signature, autograph=False).get_concrete_function()
