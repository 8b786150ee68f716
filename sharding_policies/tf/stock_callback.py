"""Gives a callback written for stock TensorFlow the validation that a policy gets."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from sharding_policies import dtypes, geometry
from sharding_policies.errors import PolicyError
from sharding_policies.slice_spec import parse_spec
from sharding_policies.tensors import Piece, TensorInfo, storable
from sharding_policies.tf.adapter import TensorShard, describe
from sharding_policies.validation import PlanChecker


class CheckedCallback(tf.train.experimental.ShardingCallback):  # type: ignore[misc]
    """Wraps a `ShardingCallback`: checks what it returns, and drops empty shards."""

    def __init__(self, callback: Any) -> None:
        self._callback = callback
        self._name = type(callback).__name__

    @property
    def description(self) -> str:
        return str(self._callback.description)

    def __call__(self, shardable_tensors: Sequence[Any]) -> list[TensorShard]:
        kept = [(s, info) for s in shardable_tensors if (info := storable(describe(s)))]
        infos = [info for _, info in kept]
        if type(self._callback) is tf.train.experimental.MaxShardSizePolicy:
            _refuse_endless(self._callback.max_shard_size, infos)
        shards = self._callback([_as_stored(shardable, info) for shardable, info in kept])
        if not isinstance(shards, Iterable) or isinstance(shards, Mapping):
            raise self._error(f"returned a {type(shards).__name__}, not a list of shards")
        shards = [shard for shard in shards if shard]
        by_key = {info.key: info for info in infos}
        pieces = [self._pieces(shard, by_key) for shard in shards]
        PlanChecker(self._name, infos, range(len(infos)), by_key).check(pieces)
        return [shard for shard, held in zip(shards, pieces, strict=True) if held]

    def _pieces(self, shard: Any, infos: Mapping[str, TensorInfo]) -> list[Piece]:
        if not isinstance(shard, Mapping) or not all(
            isinstance(s, Mapping) for s in shard.values()
        ):
            raise self._error("returned a shard that is not {key: {slice_spec: tensor}}")
        return [
            self._piece(key, spec, tensor, infos.get(key))
            for key, slices in shard.items()
            for spec, tensor in slices.items()
            if tensor is not None
        ]

    def _piece(self, key: str, spec: Any, tensor: Any, info: TensorInfo | None) -> Piece:
        if info is None:
            return Piece(key, geometry.whole(()))  # The checker reports the unknown key.
        shape, box = info.shape, geometry.whole(info.shape)
        if spec:
            try:
                shape, box = parse_spec(str(spec))
            except ValueError as error:
                raise self._error(f"mislabels {key}: {error}") from None
        piece = Piece(key, box)
        if not tf.is_tensor(tensor):
            raise self._error(f"returned a {type(tensor).__name__}, not a tensor, for {piece}")
        if tensor.dtype.base_dtype.name != info.dtype:
            raise self._error(f"changes {piece} from {info.dtype} to {tensor.dtype.name}")
        if not box.size and shape != box.shape:
            raise self._error(f"makes the empty slice {piece}, which the format cannot hold")
        if info._measured and (
            shape != info.shape or not tensor.shape.is_compatible_with(box.shape)
        ):
            raise self._error(
                f"reshapes {piece}: it gives {tensor.shape} as part of {shape}, "
                f"but the tensor has shape {info.shape}"
            )
        return piece

    def _error(self, problem: str) -> PolicyError:
        return PolicyError(f"{self._name} {problem}. Nothing was saved.")


def _as_stored(shardable: Any, info: TensorInfo) -> Any:
    """Presents the first part of an empty partitioned tensor as the whole tensor."""
    if info.box.size or not shardable.slice_spec:
        return shardable
    tensor = tf.reshape(shardable.tensor, info.shape)
    return dataclasses.replace(shardable, tensor=tensor, shape=tensor.shape, slice_spec="")


def _refuse_endless(cap: Any, infos: Sequence[TensorInfo]) -> None:
    """TensorFlow's size policy loops forever when no slab along a single axis fits the cap."""
    remedy = "Use sharding_policies.MaxShardSizePolicy. Nothing was saved."
    if isinstance(cap, str) or cap <= 0:
        raise PolicyError(f"TensorFlow's MaxShardSizePolicy cannot use the size {cap!r}. {remedy}")
    for info in infos:
        fixed_size = dtypes.BY_NAME[info.dtype].itemsize and info.shape and info.box.size
        if fixed_size and info.nbytes // max(info.box.shape) > cap:
            raise PolicyError(
                f"TensorFlow's MaxShardSizePolicy would never finish cutting {info.whole()} to "
                f"{cap:,} bytes. {remedy}"
            )
