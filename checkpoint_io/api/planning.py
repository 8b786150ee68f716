"""Dry runs: what a save would write and what a restore would do."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from typing import Any

from checkpoint_io.api import frameworks
from checkpoint_io.keras.private.tracking import Root
from checkpoint_io.manager.finding import open_bundle
from checkpoint_io.pairing.report import RestoreReport
from checkpoint_io.pairing.rules import RestoreRules, require_rules
from checkpoint_io.restore.matching import Matcher
from checkpoint_io.runtime import background
from checkpoint_io.runtime.settings import Settings
from checkpoint_io.save.reuse.increments import preview
from checkpoint_io.storage import PathLike, locate
from checkpoint_io.trees import nodes, plain
from checkpoint_io.trees import tree as trees
from checkpoint_io.trees.likes import Like
from sharding_policies import Plan, ShardByTaskPolicy, TensorInfo
from sharding_policies.base import require_policy
from sharding_policies.tensors import storable
from sharding_policies.validation import lay_out


def plan(
    what: Any,
    policy: Any = None,
    *,
    base: PathLike | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Plan:
    """Returns the checked plan that a save would follow, with file sizes, and writes nothing.

    Args:
        what: A checkpoint object (as its `write` would save it now), a tree of arrays or of
            anything with a `shape` and a `dtype`, or an iterable of `TensorInfo`.
        policy: The policy; by default one file per task.
        base: The prefix of a checkpoint to reuse. Finding what has changed reads all the values.
        storage_options: As in `CheckpointOptions`.
    """
    settings = Settings.of(storage_options=storage_options)
    earlier = None if base is None else locate(base, storage_options)
    if earlier is not None:
        background.wait()  # It may be writing the base.
    if _is_checkpoint(what):
        from checkpoint_io.tf.graph.dry_runs import plan_graph

        return plan_graph(what, policy, earlier, settings)
    policy = ShardByTaskPolicy() if policy is None else require_policy(policy, "policy")
    if isinstance(what, Root):
        return what.dry_save(policy, earlier, settings)
    leaves = trees.Tree(what, _is_tensor).leaves if _is_tree(what) else None
    if earlier is not None:
        if leaves is None or not all(map(_has_values, leaves.values())):
            raise TypeError("A plan with a base needs the values, to find what has changed.")
        sources = frameworks.sources(leaves, policy.stock_compatible, snapshot=False)
        return preview(lay_out(policy, [s.info for s in sources]), sources, earlier, settings)
    infos: list[TensorInfo] = []
    if leaves is not None:
        for key, value in leaves.items():
            infos += _infos(key, value, policy.stock_compatible)
    else:
        infos = list(what) if isinstance(what, Iterable) else [what]
        if stray := [info for info in infos if not isinstance(info, TensorInfo)]:
            raise TypeError(
                "plan takes a Checkpoint, a tree of arrays, or TensorInfo objects, "
                f"not a {type(stray[0]).__name__}."
            )
    return lay_out(policy, list(filter(None, map(storable, infos)))).to_plan()


def plan_restore(
    prefix: PathLike,
    target: Any = None,
    *,
    rules: RestoreRules | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> RestoreReport:
    """Reports what a restore would load, rename, cast, resize and miss. No variable changes.

    Args:
        prefix: The checkpoint.
        target: A checkpoint object, a `like` tree as `load` takes it, or None for all tensors.
        rules: The rules that the restore would use.
        storage_options: As in `CheckpointOptions`.
    """
    reader, rules = (
        open_bundle(prefix, Settings.of(storage_options=storage_options)),
        require_rules(rules),
    )
    if _is_checkpoint(target):
        from checkpoint_io.tf.graph.dry_runs import report_graph

        return report_graph(target, reader, rules)
    if isinstance(target, Root):
        return target.dry_restore(reader, rules)
    matcher = Matcher(reader, rules)
    if target is None:
        for key in matcher.available:
            matcher.match(key)
    else:
        Like(target, reader, matcher)
    return matcher.report()


def _is_checkpoint(value: Any) -> bool:
    tf = sys.modules.get("tensorflow")
    return tf is not None and isinstance(value, tf.train.Checkpoint)


def _is_tree(value: Any) -> bool:
    if value is None or isinstance(value, TensorInfo):
        return False
    if plain.is_sequence(value) and (not value or any(isinstance(v, TensorInfo) for v in value)):
        return False
    return nodes.split(value) is not None


def _is_tensor(_: str, value: Any) -> bool:
    return plain.is_one_tensor(value) or frameworks.is_description(value)


def _has_values(value: Any) -> bool:
    is_array = hasattr(value, "__array__") or frameworks.is_tensorflow(value)
    return (is_array and not frameworks.is_partial(value)) or not hasattr(value, "shape")


def _infos(key: str, value: Any, stock_compatible: bool) -> list[TensorInfo]:
    if isinstance(value, TensorInfo):
        return [value]
    if _has_values(value):
        return [s.info for s in frameworks.sources({key: value}, stock_compatible, snapshot=False)]
    dtype, shape = frameworks.describe(key, frameworks.stored_like(value))
    if None in shape:
        raise ValueError(f"{key!r} has the shape {shape}, but a plan needs every length.")
    return [TensorInfo(key, dtype.name, [n or 0 for n in shape])]
