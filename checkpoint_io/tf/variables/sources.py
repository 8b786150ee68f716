"""Eager tensors as sources for the engine."""

from __future__ import annotations

from typing import Any

import tensorflow as tf
from numpy.typing import NDArray

from checkpoint_io.bundle import variants
from checkpoint_io.tf.private import internals
from checkpoint_io.tf.variables import tensors
from checkpoint_io.tf.variables.links import is_accelerator, link_to
from checkpoint_io.transfer.sources import ArraySource, DeviceSource, Source, objects
from sharding_policies import dtypes
from sharding_policies.geometry import Box
from sharding_policies.slice_spec import dashed_axes, parse_spec
from sharding_policies.tensors import TensorInfo, storable, string_info
from sharding_policies.tf.adapter import string_lengths, task_of, variant_elements


class TensorSource(Source):
    """A tensor that is copied to the host a box at a time: strings, or a remote tensor."""

    def __init__(self, info: TensorInfo, tensor: tf.Tensor) -> None:
        self.info = info
        self.tensor = tensor

    def read(self, box: Box) -> NDArray[Any]:
        return tensors.to_array(tensors.cut(self.tensor, self.info.box, box))

    def read_joined(self, box: Box) -> bytes:
        return tensors.join_strings(tensors.cut(self.tensor, self.info.box, box))

    def release(self) -> None:
        del self.tensor


def crosses_by_link(tensor: tf.Tensor, local_task: str) -> bool:
    """Whether a tensor holds numbers on an accelerator of this process."""
    return (
        is_accelerator(tensor.backing_device, local_task)
        and tensor.dtype.name not in ("string", "variant")
        and 0 not in internals.shape_of(tensor)
    )


def tensor_source(
    key: str, spec: str, tensor: tf.Tensor, device: str, local_task: str
) -> Source | None:
    """A source for a tensor at the place that `spec` gives; None for an empty partition."""
    dtype, held = tensor.dtype.name, internals.shape_of(tensor)
    if dtype not in dtypes.BY_NAME:
        raise TypeError(f"Cannot save {key!r}: a checkpoint cannot hold a {dtype}.")
    shape, box = parse_spec(spec) if spec else (held, None)
    if box is not None and box.shape != held:
        raise ValueError(f"{key!r} has shape {held}, which its slice {spec!r} does not.")
    where: dict[str, Any] = {"device": device, "task": task_of(device)}
    array = None
    if dtype == "string":
        lengths = string_lengths(tensor)
        info = string_info(key, shape, box, lengths, **where)
    elif dtype == "variant":
        array = objects(variant_elements(tensor), held)
        info = TensorInfo(key, dtype, shape, box, nbytes=variants.encoded_size(array.flat), **where)
    else:
        info = TensorInfo(key, dtype, shape, box, **where)
    if (kept := storable(info)) is None:
        return None
    is_local = task_of(tensor.device) == local_task
    uses_link = crosses_by_link(tensor, local_task) and kept.box.shape == held
    if (
        array is None
        and not uses_link
        and (
            not info.box.size
            or (not tensors.can_slice(dtype, len(held)) and (is_local or held))
            or (dtype != "string" and tensors.on_host(tensor.backing_device, local_task))
        )
    ):
        array = tensors.to_array(tensor)
    source: Source
    if uses_link:
        source = DeviceSource(kept, link_to(tensor.backing_device), tensor)
    elif array is None:
        source = TensorSource(kept, tensor)
    else:
        source = ArraySource(kept, array if kept is info else array.reshape(kept.shape))
    if dtype == "string":
        source.lengths = lengths.reshape(kept.box.shape)
    if "-" in spec:
        source.dashed = dashed_axes(spec)
    return source
