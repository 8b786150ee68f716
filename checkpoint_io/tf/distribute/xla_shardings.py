"""XLA's sharding annotations, to and from our shardings."""

from __future__ import annotations

import itertools
import math

import numpy as np

from checkpoint_io.tf.private import internals
from sharding_policies.mesh import Mesh, PartitionSpec, Sharding


def to_xla(sharding: Sharding, rank: int) -> internals.XlaSharding:
    """TensorFlow's `xla_sharding.Sharding`. Partitions are the mesh's numbers, or its positions."""
    axes, dims, devices = sharding.mesh.axes, sharding._padded_dims(rank), sharding.mesh.devices
    numbers = devices if set(devices) == set(range(len(devices))) else range(len(devices))
    used = list(itertools.chain(*dims))
    order = [list(axes).index(name) for name in [*used, *(n for n in axes if n not in used)]]
    tiles = [math.prod(axes[name] for name in dim) for dim in dims]
    grid = np.array(numbers).reshape(tuple(axes.values())).transpose(order).reshape([*tiles, -1])
    if math.prod(tiles) == 1:
        return internals.XlaSharding.replicate()
    if grid.shape[-1] == 1:
        return internals.XlaSharding.tile(grid[..., 0])
    return internals.XlaSharding.partial_tile(grid)


def is_xla(value: object) -> bool:
    """Whether a value is an `xla_sharding.Sharding` or an `OpSharding` proto."""
    return isinstance(value, internals.XlaSharding | internals.OpSharding)


def from_xla(
    annotation: internals.XlaSharding | internals.OpSharding, num_devices: int | None
) -> Sharding:
    """Our sharding, on partition numbers, with the axes "d0", "d1", ... and "replicas"."""
    proto = getattr(annotation, "proto", annotation)
    if proto.type == proto.REPLICATED:
        if num_devices is None:
            raise ValueError("A replicated XLA sharding names no devices. Pass devices=.")
        return Mesh({"replicas": num_devices}).shard(PartitionSpec())
    kinds = list(proto.last_tile_dims) or [proto.REPLICATED] * proto.replicate_on_last_tile_dim
    if proto.type != proto.OTHER or set(kinds) - {proto.REPLICATED}:
        raise ValueError("Only tiled and replicated XLA shardings can be put on a mesh.")
    tiles = list(proto.tile_assignment_dimensions)
    axes = {f"d{axis}": count for axis, count in enumerate(tiles[: len(tiles) - len(kinds)])}
    spec = PartitionSpec(*axes)
    if kinds:
        axes["replicas"] = math.prod(tiles[len(axes) :])
    numbers = list(proto.tile_assignment_devices)
    if not numbers:  # The compact form.
        grid = np.arange(math.prod(tiles)).reshape(proto.iota_reshape_dims)
        numbers = grid.transpose(proto.iota_transpose_perm).ravel().tolist()
    return Mesh(axes, numbers).shard(spec)
