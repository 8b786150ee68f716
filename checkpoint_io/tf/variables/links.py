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
    """The link to a device, of which there is one for each eager context."""
    return _link(device, internals.context_id())


@functools.cache
def _link(device: str, context: int) -> TensorFlowLink:
    return TensorFlowLink(device)


class TensorFlowLink(Link):
    """A link whose copies run as graphs that span the host and the device.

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
        """The cutter for a dtype that `can_cut` has accepted."""
        cutter = self._cutter(dtype)
        assert cutter is not None
        return cutter

    def cut(self, buffer: tf.Tensor, start: Sequence[int], shape: Sequence[int]) -> tf.Tensor:
        return self.cutter(buffer.dtype.name).cut(buffer, start, shape)

    def fetch(self, buffers: Sequence[tf.Tensor]) -> list[NDArray[Any]]:
        return [tensors.to_array(each) for each in self._copy(buffers, tensors.host_device())]

    def send(self, arrays: Sequence[NDArray[Any]]) -> list[tf.Tensor]:
        return self._copy([_on_host(array) for array in arrays], self.name)

    def _copy(self, values: Sequence[tf.Tensor], device: str) -> list[tf.Tensor]:
        """Copies tensors to a device. A tensor that no graph can copy is copied by its next op."""
        by_dtype: dict[tf.DType, list[int]] = {}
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

    def _check_graphs(self, dtype: tf.DType) -> bool:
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

    def duplicate(self, buffers: Sequence[tf.Tensor]) -> list[tf.Tensor | None]:
        return [_duplicate(buffer) for buffer in buffers]


def _duplicate(tensor: tf.Tensor) -> tf.Tensor | None:
    if not tensor.dtype.is_floating or tensor.dtype.size < 2:  # A GPU may have no kernel for it.
        return None
    try:
        return tensors.copy_of(tensor)
    except tf.errors.ResourceExhaustedError:
        return None


def _on_host(array: NDArray[Any]) -> tf.Tensor:
    with tf.device(tensors.host_device()):
        return tensors.to_tensor(array, tf.as_dtype(dtypes.lookup(array.dtype).code))


def _trace_copies(
    dtype: tf.DType, count: int, device: str
) -> tf.types.experimental.ConcreteFunction:
    def copies(*values: tf.Tensor) -> list[tf.Tensor]:
        with tf.device(device):
            return [tf.identity(value) for value in values]

    signature = [tf.TensorSpec(None, dtype)] * count
    return tf.function(copies, signature, autograph=False).get_concrete_function()
