"""Saving and loading named arrays, with no object graph and without importing TensorFlow."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, Literal, overload

from checkpoint_io.api import frameworks, trees
from checkpoint_io.api.opened import CheckpointReader
from checkpoint_io.manager.finding import find_checkpoint, open_bundle
from checkpoint_io.restore.job import fill_new
from checkpoint_io.restore.matching import Matcher
from checkpoint_io.restore.rules import RestoreRules, require_rules
from checkpoint_io.restore.verifying import VerifyReport, verify_checkpoint
from checkpoint_io.runtime import background
from checkpoint_io.runtime.settings import DEFAULT_BUDGET, Progress, Settings
from checkpoint_io.save.job import SaveJob, run_save
from checkpoint_io.storage import PathLike, locate
from checkpoint_io.transfer.targets import NewArray
from sharding_policies import ShardByTaskPolicy, ShardingPolicy
from sharding_policies.base import require_policy
from sharding_policies.validation import lay_out


@overload
def save(
    prefix: PathLike, arrays: Mapping[str, Any], *, enable_async: Literal[True], **settings: Any
) -> Future[str]: ...


@overload
def save(
    prefix: PathLike,
    arrays: Mapping[str, Any],
    *,
    enable_async: Literal[False] = False,
    **settings: Any,
) -> str: ...


def save(  # type: ignore[misc]
    prefix: PathLike,
    arrays: Mapping[str, Any],
    *,
    policy: ShardingPolicy | None = None,
    memory_budget: int | str = DEFAULT_BUDGET,
    durable: bool = True,
    enable_async: bool = False,
    progress: Progress | None = None,
    storage_options: Mapping[str, Any] | None = None,
    base: PathLike | None = None,
) -> str | Future[str]:
    """Saves NumPy, TensorFlow or JAX arrays under their names, and returns the prefix.

    Nested mappings give names joined by "/". With `enable_async`, it returns a future as soon as
    it has a snapshot. What has not changed since the checkpoint at the prefix `base` is reused,
    and not written again. The other settings are those of `CheckpointOptions`.
    """
    policy = ShardByTaskPolicy() if policy is None else require_policy(policy, "policy")
    settings = Settings.of(memory_budget, durable, None, progress, storage_options)
    location = locate(prefix, storage_options)
    earlier = None if base is None else locate(base, storage_options)

    def prepare() -> Callable[[], None]:
        sources = frameworks.sources(trees.flatten(arrays), policy.stock_compatible, enable_async)
        layout = lay_out(policy, [source.info for source in sources])
        return functools.partial(
            run_save, SaveJob(location, layout, sources, settings, base=earlier)
        )

    future = background.save(prepare, os.fsdecode(prefix), enable_async)
    return future if future and enable_async else os.fsdecode(prefix)


def load(
    prefix: PathLike,
    like: Mapping[str, Any] | None = None,
    *,
    rules: RestoreRules | None = None,
    memory_budget: int | str = DEFAULT_BUDGET,
    verify_first: bool | None = None,
    progress: Progress | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Loads a checkpoint's tensors as a dict of NumPy arrays.

    `like` chooses the keys, and maps each to anything with a `shape` and a `dtype`, which must
    match unless `rules` allow otherwise. Where that has a JAX `sharding`, the result is a
    `jax.Array` with it. The result is nested as `like` is.
    """
    reader = open_bundle(
        prefix, Settings.of(memory_budget, True, verify_first, progress, storage_options)
    )
    matcher = Matcher(reader, require_rules(rules))
    if like is None:
        targets: dict[str, Any] = {m.key: NewArray(m, m.box) for m in matcher.match_all()}
    else:
        leaves = trees.flatten(like)
        matches = frameworks.matches(leaves, matcher)
        matcher.finish()
        targets = {key: frameworks.target(match, leaves[key]) for key, match in matches.items()}
    fill_new(reader, list(targets.values()))
    arrays = {key: target.array for key, target in targets.items()}
    return arrays if like is None else trees.nest_like(like, arrays)


def open_checkpoint(
    prefix: PathLike,
    *,
    rules: RestoreRules | None = None,
    memory_budget: int | str = DEFAULT_BUDGET,
    verify_first: bool | None = None,
    progress: Progress | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> CheckpointReader:
    """Opens a checkpoint to list its tensors and read them, whole or in part."""
    settings = Settings.of(memory_budget, True, verify_first, progress, storage_options)
    return CheckpointReader(open_bundle(prefix, settings), require_rules(rules))


def verify(
    prefix: PathLike,
    *,
    memory_budget: int | str = DEFAULT_BUDGET,
    progress: Progress | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> VerifyReport:
    """Checks every checksum and slice cover, and reports all damage and what is still readable."""
    settings = Settings.of(memory_budget, progress=progress)
    return verify_checkpoint(find_checkpoint(prefix, storage_options), settings)
