"""Moves values between NumPy arrays and tensors, without a copy where that can be done."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from checkpoint_io.bundle import varints
from checkpoint_io.bundle.strings import Packed
from checkpoint_io.tf.private import internals
from checkpoint_io.transfer.sources import objects
from sharding_policies import dtypes, geometry, limits
from sharding_policies.geometry import Box
from sharding_policies.tf.adapter import task_of

# Tensors of these types hold the very bytes that NumPy does, yet TensorFlow cannot slice them.
_NO_SLICING = frozenset(
    name
    for name in dtypes.BY_NAME
    if name.endswith(("int4", "int2", "uz", "e2m1fn")) or name in ("qint16", "quint16", "variant")
)
_COPYABLE = frozenset(("string", "float16", "bfloat16", "float32", "float64", "int32", "int64"))


def host_device() -> str:
    """This process's first CPU."""
    return f"{internals.local_task()}/device:CPU:0"


def on_host(device: str, local_task: str) -> bool:
    """Whether a device's memory is this process's own."""
    return "/device:CPU:" in device and task_of(device) == local_task


def can_slice(dtype: str, rank: int) -> bool:
    """Whether TensorFlow has kernels that read and write a box of such a tensor."""
    return dtype not in _NO_SLICING and 0 < rank <= limits.MAX_SLICED_RANK


def to_tensor(values: NDArray[Any], dtype: tf.DType) -> tf.Tensor:
    """A tensor that may share the array's memory, so nothing may change the array afterwards."""
    if dtype != tf.variant:
        return internals.eager_tensor(values, dtype)
    proto = tf.make_tensor_proto(np.zeros(values.shape, np.uint8))
    lengths = [varints.encode(len(element)) for element in values.flat]
    proto.dtype, proto.tensor_content = dtype.as_datatype_enum, b"".join([*lengths, *values.flat])
    proto.ClearField("int_val")
    with tf.device(host_device()):
        return tf.io.parse_tensor(proto.SerializeToString(), dtype)


def to_array(tensor: tf.Tensor) -> NDArray[Any]:
    """A tensor's values, sharing its memory if that is on the host."""
    values = internals.host_view(tensor)
    return np.asarray(values, dtypes.BY_NAME[tensor.dtype.name].numpy)


def copy_of(tensor: tf.Tensor) -> tf.Tensor:
    """A tensor with a buffer of its own: on the same device, if a kernel there can copy it."""
    if tensor.dtype.name in _COPYABLE:
        with tf.device(tensor.device):
            return tf.raw_ops.DeepCopy(x=tensor)
    with tf.device(host_device()):
        return to_tensor(to_array(tensor).copy(), tensor.dtype)


def unpack_strings(strings: Packed) -> tf.Tensor:
    """A string tensor on the host, made with no Python object for each element."""
    starts, stops = strings.starts.ravel(), strings.stops.ravel()
    low, high = (starts[0], stops[-1]) if starts.size else (0, 0)
    with tf.device(host_device()):
        flat = tf.raw_ops.Substr(
            input=internals.eager_tensor(objects([strings.data[low:high]], (1,)), tf.string),
            pos=internals.eager_tensor(starts - low, tf.int64),
            len=internals.eager_tensor(stops - starts, tf.int64),
        )
        return flat if strings.starts.ndim == 1 else tf.reshape(flat, strings.starts.shape)


def join_strings(tensor: tf.Tensor) -> bytes:
    """The elements of a string tensor end to end, joined on its own device."""
    with tf.device(tensor.device):
        flat = tensor if tensor.shape.rank == 1 else tf.reshape(tensor, [-1])
        return bytes(tf.raw_ops.ReduceJoin(inputs=flat, reduction_indices=0).numpy())


def cut(tensor: tf.Tensor, held: Box, box: Box) -> tf.Tensor:
    """A box of a tensor that holds `held`, cut on the tensor's own device."""
    if box == held:
        return tensor
    with tf.device(tensor.device):
        begin = tf.constant(geometry.offset_in(box, held), tf.int64)
        return tf.slice(tensor, begin, tf.constant(box.shape, tf.int64))


def assign_box(handle: internals.Handle, held: Box, box: Box, tensor: tf.Tensor) -> None:
    """Writes a box of a variable that holds `held`, on the variable's own device."""
    begin = np.array(geometry.offset_in(box, held), np.int64)
    with tf.device(handle.device):
        if tensor.dtype == tf.string and box.shape[1:] == held.shape[1:]:
            # This copies each string once, and the op for any box copies it twice.
            rows = internals.eager_tensor(np.arange(box.shape[0]) + begin[0], tf.int64)
            tf.raw_ops.ResourceScatterUpdate(resource=handle, indices=rows, updates=tensor)
            return
        tf.raw_ops.ResourceStridedSliceAssign(
            ref=handle,
            begin=begin,
            end=begin + box.shape,
            strides=np.ones_like(begin),
            value=tensor,
        )
