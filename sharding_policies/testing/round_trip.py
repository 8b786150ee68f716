"""Writes sample tensors as a policy says and reads them back, both with TensorFlow's own ops."""

from __future__ import annotations

import os
import tempfile
import types
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from sharding_policies import dtypes, geometry
from sharding_policies.base import ShardingPolicy, warnings_off
from sharding_policies.errors import PolicyError
from sharding_policies.slice_spec import format_spec, parse_spec
from sharding_policies.testing.samples import Sample
from sharding_policies.tf.adapter import TensorShard, cut_tensors


def failure_of(policy: ShardingPolicy, case: Sequence[Sample]) -> Exception | None:
    """The error that a round trip of these tensors under the policy raises, if any."""
    values = {sample.key: _values(sample) for sample in case}
    try:
        with warnings_off(), tempfile.TemporaryDirectory() as folder, tf.device("CPU:0"):
            shards = _shards(policy, case, values)
            if _outline(shards) != _outline(_shards(policy, case, values)):
                raise PolicyError("it plans the same tensors differently the second time.")
            _compare(_write(shards, folder), shards, values, whole=policy.stock_compatible)
    except Exception as error:
        return error
    return None


def _values(sample: Sample) -> NDArray[Any]:
    numbers = np.random.default_rng(0).integers(0, 100, sample.shape)
    if sample.dtype == "string":
        return np.array([b"x" * n for n in numbers.flat], object).reshape(sample.shape)
    return np.asarray(numbers % 2 if sample.dtype == "bool" else numbers).astype(
        dtypes.BY_NAME[sample.dtype].numpy
    )


def _shards(
    policy: ShardingPolicy, case: Sequence[Sample], values: dict[str, NDArray[Any]]
) -> list[TensorShard]:
    shardables = [
        types.SimpleNamespace(
            checkpoint_key=sample.key,
            tensor=tf.constant(
                values[sample.key][geometry.index_in(box, geometry.whole(sample.shape))],
                sample.dtype,
            ),
            dtype=tf.as_dtype(sample.dtype),
            slice_spec=format_spec(sample.shape, box),
            device=tf.DeviceSpec("worker", 0, sample.task, "CPU", sample.device),
        )
        for sample in case
        for box in sample.boxes()
    ]
    return cut_tensors(policy, shardables, device="CPU:0")


def _outline(shards: Sequence[TensorShard]) -> list[dict[str, set[str]]]:
    return [{key: set(slices) for key, slices in shard.items()} for shard in shards]


def _write(shards: Sequence[TensorShard], folder: str) -> str:
    parts = [os.path.join(folder, f"part-{number}") for number in range(len(shards))]
    for part, shard in zip(parts, shards, strict=True):
        rows = [(key, spec, t) for key, slices in shard.items() for spec, t in slices.items()]
        names, specs, tensors = map(list, zip(*rows, strict=True))
        tf.raw_ops.SaveV2(prefix=part, tensor_names=names, shape_and_slices=specs, tensors=tensors)
    prefix = os.path.join(folder, "checkpoint")
    tf.raw_ops.MergeV2Checkpoints(
        checkpoint_prefixes=parts, destination_prefix=prefix, delete_old_dirs=False
    )
    return prefix


def _compare(
    prefix: str, shards: Sequence[TensorShard], values: dict[str, NDArray[Any]], whole: bool
) -> None:
    for key, expected in values.items():
        dtype = dtypes.lookup(expected.dtype)
        specs = [spec for shard in shards for spec in shard.get(key, ())]
        if whole and dtype.stock_reassembles:
            specs = [""]  # Other dtypes can be read only in the very slices that were written.
        for spec in specs:
            (actual,) = tf.raw_ops.RestoreV2(
                prefix=prefix, tensor_names=[key], shape_and_slices=[spec], dtypes=[dtype.name]
            )
            full = geometry.whole(expected.shape)
            part = expected[geometry.index_in(parse_spec(spec)[1] if spec else full, full)]
            if not np.array_equal(np.asarray(actual.numpy(), part.dtype), part):
                raise PolicyError(f"{key!r} reads back with other values.")
