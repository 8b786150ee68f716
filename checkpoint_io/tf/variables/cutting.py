"""Reads and writes boxes of tensors on a device, with the first method that passes a probe."""

from __future__ import annotations

import abc
import functools
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from checkpoint_io.tf.private import internals
from checkpoint_io.tf.variables import tensors
from checkpoint_io.transfer.links import once, passes_probe, random_bits
from sharding_policies import geometry
from sharding_policies.geometry import Box

# For the others, TensorFlow may lack a GPU kernel, and would move the whole tensor to the CPU.
_GPU_KERNELS = frozenset(("float16", "bfloat16", "float32", "float64", "int64"))


class Cutter(abc.ABC):
    """A method of reading and writing boxes, for one device and dtype."""

    def __init__(self, device: str, dtype: tf.DType) -> None:
        self._device, self._dtype = device, dtype

    @abc.abstractmethod
    def cut(self, tensor: tf.Tensor, start: Sequence[int], shape: Sequence[int]) -> tf.Tensor:
        """A box of a tensor."""

    @abc.abstractmethod
    def paste(self, handle: internals.Handle, start: Sequence[int], tile: tf.Tensor) -> None:
        """Writes a box of a variable, in its own buffer unless a tensor shares that."""

    @abc.abstractmethod
    def zeros(self, shape: Sequence[int]) -> tf.Tensor:
        """A tensor of zeros, made on the device."""


class Kernels(Cutter):
    """TensorFlow's ordinary ops. On an XLA device, each offset would be another compile."""

    def cut(self, tensor: tf.Tensor, start: Sequence[int], shape: Sequence[int]) -> tf.Tensor:
        begin, size = _indexes(start), _indexes(shape)
        with tf.device(self._device):
            return tf.raw_ops.Slice(input=tensor, begin=begin, size=size)

    def paste(self, handle: internals.Handle, start: Sequence[int], tile: tf.Tensor) -> None:
        box = Box(start, internals.shape_of(tile))
        tensors.assign_box(handle, geometry.whole(box.stop), box, tile)

    def zeros(self, shape: Sequence[int]) -> tf.Tensor:
        dims = _indexes(shape)
        with tf.device(tensors.host_device()):  # An eager `tf.zeros` cannot make a float8.
            zero = tensors.to_tensor(np.zeros((), self._dtype.as_numpy_dtype), self._dtype)
        with tf.device(self._device):
            return tf.raw_ops.Fill(dims=dims, value=zero)


class Compiled(Cutter):
    """XLA programs that take offsets at run time. Each is compiled once for each shape."""

    def __init__(self, device: str, dtype: tf.DType) -> None:
        super().__init__(device, dtype)
        self._traced = once(self._trace)

    def _trace(self, name: str) -> tf.types.experimental.ConcreteFunction:
        dtype = self._dtype
        values, indexes = tf.TensorSpec(None, dtype), tf.TensorSpec([None], tf.int64)

        def paste(handle: internals.Handle, tile: tf.Tensor, start: tf.Tensor) -> None:
            old = internals.read_variable_op(handle, dtype)
            internals.assign_variable_op(handle, internals.dynamic_update_slice(old, tile, start))

        function, *signature = {
            "cut": (internals.dynamic_slice, values, indexes, indexes),
            "paste": (paste, tf.TensorSpec((), tf.resource), values, indexes),
            "zeros": (lambda dims: tf.fill(dims, tf.zeros((), dtype)), indexes),
        }[name]
        compiled = tf.function(function, signature, autograph=False, jit_compile=True)
        return compiled.get_concrete_function()

    def _run(self, name: str, *arguments: tf.Tensor) -> tf.Tensor | None:
        with tf.device(self._device):
            return self._traced(name)(*arguments)

    def cut(self, tensor: tf.Tensor, start: Sequence[int], shape: Sequence[int]) -> tf.Tensor:
        return self._run("cut", tensor, _indexes(start), _indexes(shape))

    def paste(self, handle: internals.Handle, start: Sequence[int], tile: tf.Tensor) -> None:
        self._run("paste", handle, tile, _indexes(start))

    def zeros(self, shape: Sequence[int]) -> tf.Tensor:
        return self._run("zeros", _indexes(shape))


def _indexes(numbers: Sequence[int]) -> tf.Tensor:
    with tf.device(tensors.host_device()):
        return tensors.to_tensor(np.array(numbers, np.int64), tf.int64)


def choose_cutter(device: str, dtype: str) -> Cutter | None:
    """The fastest cutter that gives the same bits as copying a whole tensor, or None."""
    kind = internals.device_spec(device).device_type
    has_kernels = kind == "CPU" or (kind == "GPU" and dtype in _GPU_KERNELS)
    first, second = (Kernels, Compiled) if has_kernels else (Compiled, Kernels)
    for method, fallback in (
        (first, "Trying a slower way."),
        (second, "Such tensors are copied whole."),
    ):
        cutter = method(device, tf.as_dtype(dtype))
        what = f"Slicing {dtype} on {device} with {'XLA' if method is Compiled else 'plain ops'}"
        if passes_probe(what, fallback, functools.partial(_probe, cutter, device, dtype)):
            return cutter
    return None


def _probe(cutter: Cutter, device: str, dtype: str) -> bool:
    """Moves a box of random bits into a variable of zeros."""
    values = random_bits(dtype, (64, 96))
    with tf.device(tensors.host_device()):
        tensor = tensors.to_tensor(values.copy(), tf.as_dtype(dtype))
    with tf.device(device):
        tensor = tf.identity(tensor)
        handle = internals.anonymous_handle(tensor.dtype, tensor.shape)
    tile = cutter.cut(tensor, (3, 5), (40, 80))
    internals.assign_variable_op(handle, cutter.zeros(values.shape))
    cutter.paste(handle, (20, 1), tile)
    expected = np.zeros_like(values)
    expected[20:60, 1:81] = values[3:43, 5:85]
    found = tensors.to_array(internals.read_variable_op(handle, tensor.dtype))
    return tile.backing_device == device and found.tobytes() == expected.tobytes()
