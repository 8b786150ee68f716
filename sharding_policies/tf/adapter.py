"""Runs a policy as a sharding callback of stock TensorFlow's saver."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from tensorflow.experimental import dtensor

from sharding_policies import geometry, slot_names
from sharding_policies.errors import PolicyError
from sharding_policies.geometry import Box
from sharding_policies.slice_spec import format_spec, parse_spec
from sharding_policies.tensors import TensorInfo, pinned, storable, string_info, with_details
from sharding_policies.validation import Planner, lay_out

# What TensorFlow's saver takes for one file: key -> slice spec -> tensor.
TensorShard = dict[str, dict[Any, Any]]

# Stock TensorFlow reassembles these, but has no kernel that slices them.
_NO_SLICE_KERNEL = ("int4", "uint4")
# A callback sees only keys, which show a Keras optimizer by the attribute of its step counter.
_STEP_COUNTER = re.compile(r"(.*/)(_?)iterations")
_LEGACY_SLOT = "/.OPTIMIZER_SLOT/"


def shard_tensors(policy: Planner, shardables: Sequence[Any]) -> list[TensorShard]:
    """Plans one task's `ShardableTensor`s and cuts them accordingly."""
    if not policy.stock_compatible:
        raise PolicyError(
            f"{policy!r} may write slices that stock TensorFlow cannot restore, so it is refused "
            "under TensorFlow's own save ops. Save eagerly to a local path with "
            "checkpoint_io.Checkpoint, or leave stock_compatible on."
        )
    return cut_tensors(policy, shardables)


def cut_tensors(policy: Planner, shardables: Sequence[Any], device: str = "") -> list[TensorShard]:
    """`shard_tensors` for any policy. Tensors are cut on `device`, or else on each task's CPU."""
    described = zip(shardables, _with_slot_names(shardables), strict=True)
    kept = [(s, info) for s, found in described if (info := storable(found))]
    layout = lay_out(policy, [info for _, info in kept])
    shards = []
    for cuts in layout.shards:
        shard: TensorShard = {}
        for number, box in cuts:
            shardable, info = kept[number]
            spec, tensor = _cut(shardable, info, box, device or f"{info.task}/device:CPU:0")
            shard.setdefault(info.key, {})[spec] = tensor
        shards.append(shard)
    return shards


def describe(shardable: Any) -> TensorInfo:
    """The metadata of a `ShardableTensor`, whose tensor may be symbolic."""
    info, owner = _describe(shardable), getattr(shardable, "trackable", None)
    name = getattr(owner, "path", None) or (owner.name if isinstance(owner, tf.Variable) else "")
    if not isinstance(name, str) or "/" not in name:
        return info
    before, found, _ = info.key.partition("/_trainable_variables/")
    name = name.removesuffix(":0")
    plain_key = f"{before.rpartition('/')[0]}/{name}".lstrip("/") if found else ""
    return with_details(info, name=name, _plain_key=plain_key)


def _with_slot_names(shardables: Sequence[Any]) -> list[TensorInfo]:
    """Describes tensors, and names optimizer state after its weights, as our own saver does."""
    infos = [describe(shardable) for shardable in shardables]
    paths = [info.key.partition("/.ATTRIBUTES/")[0] for info in infos]
    counters = (_STEP_COUNTER.fullmatch(path) for path in paths)
    # Early Keras 3 has no underscore there, so only a list of slots tells it from a user's object.
    with_slots = {path.rpartition("_variables/")[0] for path in paths}
    optimizers = tuple(each[1] for each in counters if each and (each[2] or each[1] in with_slots))
    slots = {
        number: info.name if info.name != info.key else _own_name(shardables[number])
        for number, (info, path) in enumerate(zip(infos, paths, strict=True))
        if _LEGACY_SLOT in path or (path.startswith(optimizers) and not info._plain_key)
    }
    if not slots:
        return infos
    weights = {paths[n]: n for n in range(len(infos)) if n not in slots}
    names = {n: infos[n].name if infos[n].name != infos[n].key else p for p, n in weights.items()}
    owners = slot_names.owners_by_name(slots, names.items())
    for number, name in slots.items():
        owner = weights.get(paths[number].partition(_LEGACY_SLOT)[0], owners.get(number))
        has_its_shape = owner is not None and infos[owner].shape == infos[number].shape
        name = slot_names.slot_name(name, "" if owner is None else names[owner], has_its_shape)
        infos[number] = with_details(infos[number], name=name)
    return infos


def _own_name(shardable: Any) -> str:
    name = getattr(getattr(shardable, "trackable", None), "name", shardable.checkpoint_key)
    return str(name).removesuffix(":0")


def _describe(shardable: Any) -> TensorInfo:
    key, tensor, dtype = shardable.checkpoint_key, shardable.tensor, shardable.dtype.base_dtype
    device = shardable.device.to_string()
    where: dict[str, Any] = {"device": device, "task": task_of(device)}
    known_shape = tensor.shape.is_fully_defined()
    shape, box = tuple(tensor.shape) if known_shape else (), None
    if isinstance(shardable.slice_spec, str) and shardable.slice_spec:
        (shape, box), known_shape = parse_spec(shardable.slice_spec), True

    if dtype == tf.string:
        if (lengths := _static_lengths(tensor)) is not None:
            return string_info(key, shape, box, lengths, **where)
    elif dtype == tf.variant:
        if tf.executing_eagerly():
            nbytes = sum(map(_framed_size, variant_elements(tensor)))
            return TensorInfo(key, dtype, shape, box, nbytes=nbytes, **where)
    elif known_shape:
        info = TensorInfo(key, dtype, shape, box, **where)
        if "CUSTOM" in device.upper() or is_dtensor(tensor):
            return pinned(info, "TensorFlow's save ops take a DTensor only whole")
        if dtype.name in _NO_SLICE_KERNEL and not tf.executing_eagerly():
            return pinned(info, f"a graph cannot slice {dtype.name}")
        return info
    info = TensorInfo(key, dtype, shape, box, nbytes=0, **where)
    return with_details(pinned(info, "its size is unknown until the graph runs"), _measured=False)


def task_of(device: str) -> str:
    """The job, replica and task in a device name."""
    return device.partition("/device:")[0]


def is_dtensor(tensor: Any) -> bool:
    """Like `dtensor.is_dtensor`, without starting the DTensor runtime for an ordinary tensor."""
    return "CUSTOM" in tensor.device and tf.executing_eagerly() and dtensor.is_dtensor(tensor)


def string_lengths(tensor: Any) -> NDArray[Any]:
    """The byte length of each element of an eager string tensor."""
    with tf.device(tensor.device):
        return np.asarray(tf.strings.length(tensor))


def variant_elements(tensor: Any) -> list[bytes]:
    """The serialized `VariantTensorDataProto` of each element of an eager variant tensor."""
    with tf.device("CPU:0"):
        proto = tf.make_tensor_proto(0).FromString(tf.io.serialize_tensor(tensor).numpy())
    # The content is a varint length for each element, then the elements.
    content, position, lengths = proto.tensor_content, 0, []
    for _ in range(tensor.shape.num_elements()):
        length = shift = 0
        while True:
            byte, position = content[position], position + 1
            length, shift = length | (byte & 127) << shift, shift + 7
            if byte < 128:
                break
        lengths.append(length)
    elements = []
    for length in lengths:
        elements.append(content[position : position + length])
        position += length
    return elements


def _framed_size(element: bytes) -> int:
    """A variant element on disk has a varint length before it and a checksum after."""
    return (max(len(element).bit_length(), 1) + 6) // 7 + len(element) + 4


def _static_lengths(tensor: Any) -> NDArray[Any] | None:
    if not tf.is_symbolic_tensor(tensor):
        with tf.init_scope():
            return string_lengths(tensor)
    # Not tf.get_static_value, which would stop a session from feeding the tensor.
    value = tf.make_ndarray(tensor.op.get_attr("value")) if tensor.op.type == "Const" else None
    # In a session, an empty constant stands in for text that is fed at each save.
    if value is None or (value.ndim == 0 and not value.item()):
        return None
    return np.array([len(element) for element in value.flat], np.int64)


def _cut(shardable: Any, info: TensorInfo, box: Box, device: str) -> tuple[Any, Any]:
    """The slice spec and the tensor for one piece."""
    tensor = shardable.tensor
    spec = format_spec(info.shape, box)
    if box == info.box and (box.size or not shardable.slice_spec):
        # Return the original object: a DTensor carries attributes that the saver needs.
        return (shardable.slice_spec if spec else ""), tensor
    with tf.device(device):
        if not box.size:
            return "", tf.reshape(tensor, info.shape)
        if info.dtype in _NO_SLICE_KERNEL:
            return spec, tf.constant(np.asarray(tensor)[geometry.index_in(box, info.box)])
        begin = tf.constant(geometry.offset_in(box, info.box), tf.int64)
        return spec, tf.slice(tensor, begin, tf.constant(box.shape, tf.int64))
