"""DTensor values as sources, and DTensor variables as targets, block by block."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf
from tensorflow.experimental import dtensor

from checkpoint_io.tf.private import internals
from checkpoint_io.tf.private.holdings import Holding
from checkpoint_io.tf.variables import devices
from checkpoint_io.tf.variables.sources import tensor_source
from checkpoint_io.tf.variables.targets import scratch_holding, variable_target
from checkpoint_io.transfer import blocks
from checkpoint_io.transfer.sources import Source
from checkpoint_io.transfer.targets import Composite, Match, Target
from sharding_policies import geometry
from sharding_policies.geometry import Box
from sharding_policies.mesh import Mesh, PartitionSpec, Sharding
from sharding_policies.slice_spec import format_spec

Layout = dtensor.Layout


def sharding_of(layout: dtensor.Layout) -> Sharding:
    """A layout as our sharding, on a mesh of device names."""
    mesh = layout.mesh
    axes = {name: mesh.dim_size(name) for name in mesh.dim_names}
    names = mesh.local_devices()  # A mesh that spans clients gets numbers.
    dims = (None if name == dtensor.UNSHARDED else name for name in layout.sharding_specs)
    return Mesh(axes, names if len(names) == mesh.size else None).shard(PartitionSpec(*dims))


def layout_of(sharding: Sharding, rank: int) -> dtensor.Layout:
    """Our sharding as a layout, on devices of this process."""
    dims = sharding._padded_dims(rank)
    if any(len(dim) > 1 for dim in dims):
        raise ValueError(
            f"DTensor cannot cut one dimension by several axes, as {sharding.spec} does."
        )
    names = [devices.resolve(device) for device in sharding.mesh.devices]
    mesh = dtensor.create_mesh(list(sharding.mesh.axes.items()), devices=names)
    return Layout([dim[0] if dim else dtensor.UNSHARDED for dim in dims], mesh)


def fit_layout(layout: dtensor.Layout, shape: Sequence[int]) -> dtensor.Layout:
    """A layout padded to a shape's rank. Refuses a shape that it cannot divide evenly."""
    dims = sharding_of(layout)._padded_dims(len(shape)) if shape else ()
    fitted = Layout([dim[0] if dim else dtensor.UNSHARDED for dim in dims], layout.mesh)
    if any(length % fitted.num_shards(axis) for axis, length in enumerate(shape)):
        raise ValueError(
            f"DTensor cannot divide the shape {tuple(shape)} evenly by {layout.sharding_specs}. "
            "Mesh.shard allows uneven blocks."
        )
    return fitted


def boxes_needed(placement: object, shape: Sequence[int]) -> list[Box]:
    """The parts of a tensor that this process holds under any placement."""
    if isinstance(placement, Layout):
        return [box for box, _ in local_boxes(fit_layout(placement, shape), shape)]
    return [geometry.whole(shape)]


def local_boxes(layout: dtensor.Layout, shape: Sequence[int]) -> list[tuple[Box, bool]]:
    """For each device of this client, its box and whether it is the first to hold that box."""
    sharding = sharding_of(layout)
    boxes = list(sharding.boxes(shape).values())
    firsts: dict[Box, int] = {}
    for position, box in enumerate(boxes):
        firsts.setdefault(box, position)
    local = []
    for location in layout.mesh.local_device_locations():
        position = 0
        for name, length in sharding.mesh.axes.items():
            position = position * length + location[name]
        local.append((boxes[position], firsts[boxes[position]] == position))
    return local


def dtensor_sources(
    key: str, value: tf.Tensor | dtensor.DVariable, stock_compatible: bool
) -> Sequence[Source]:
    """The blocks of a DTensor or `DVariable` that this client is the first to hold."""
    if isinstance(value, dtensor.DVariable):
        as_bfloat16 = value.save_as_bf16
        value = value.read_value()
        value = tf.cast(value, tf.bfloat16) if as_bfloat16 else value
    layout, shape = dtensor.fetch_layout(value), tuple(value.shape)
    sharding = sharding_of(layout)
    spans_clients = layout.mesh.num_local_devices() < layout.mesh.size
    if spans_clients and blocks.needs_joining(value.dtype.name, len(shape), stock_compatible):
        layout = dtensor.Layout.replicated(layout.mesh, len(shape))
        value = dtensor.relayout(value, layout)
    sources, task = [], internals.local_task()
    for block, (box, first) in zip(dtensor.unpack(value), local_boxes(layout, shape), strict=True):
        if first and (
            source := tensor_source(key, format_spec(shape, box), block, block.device, task)
        ):
            sources.append(source)
    return blocks.block_sources(sources, sharding, stock_compatible)


class DVariableTarget(Composite):
    """Reads this client's blocks onto their devices, and assigns the DTensor that they make."""

    def __init__(self, match: Match, variable: dtensor.DVariable) -> None:
        self._match, self._variable = match, variable
        boxes = [box for box, _ in local_boxes(variable.layout, match.shape)]
        self._places = list(zip(boxes, variable.layout.mesh.local_devices(), strict=True))
        self.parts = [(match, box) for box in dict.fromkeys(boxes)]

    def open(self) -> Sequence[Target]:
        match, present = self._match, [None] * len(self._places)
        if match.keeps and match.shape != match.stored.shape:
            present = dtensor.unpack(tf.cast(self._variable.read_value(), match.dtype.name))
        self._blocks: dict[Box, Holding] = {}
        for (box, device), values in zip(self._places, present, strict=True):
            if box not in self._blocks:
                self._blocks[box] = scratch_holding(match, box, device, values)
        return [variable_target(held, match, box) for box, held in self._blocks.items()]

    def close(self) -> None:
        components = []
        for box, device in self._places:
            value = self._blocks[box].read()
            with tf.device(device):
                components.append(tf.identity(value))
        del self._blocks
        packed = dtensor.pack(components, self._variable.layout)
        self._variable.assign(tf.cast(packed, self._variable.dtype))
