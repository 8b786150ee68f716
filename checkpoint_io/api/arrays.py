"""Saving and loading trees of arrays, with no object graph and without importing TensorFlow."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, Literal, overload

from checkpoint_io.api.opened import CheckpointReader
from checkpoint_io.cluster.team import DEFAULT_TIMEOUT, require_timeout
from checkpoint_io.manager.finding import find_checkpoint, open_bundle
from checkpoint_io.pairing.rules import RestoreRules, require_rules
from checkpoint_io.restore.verifying import VerifyReport, verify_checkpoint
from checkpoint_io.runtime import background
from checkpoint_io.runtime.settings import DEFAULT_BUDGET, Progress, Settings, SnapshotPlace
from checkpoint_io.save.job import run_save
from checkpoint_io.storage import PathLike, locate
from checkpoint_io.trees import tree as trees
from checkpoint_io.trees.likes import load_tree
from checkpoint_io.trees.state import TreeSaver
from sharding_policies import ShardByTaskPolicy, ShardingPolicy
from sharding_policies.base import require_policy


@overload
def save(
    prefix: PathLike, arrays: Any, *, enable_async: Literal[True], **settings: Any
) -> Future[str]: ...


@overload
def save(
    prefix: PathLike,
    arrays: Any,
    *,
    enable_async: Literal[False] = False,
    **settings: Any,
) -> str: ...


def save(  # type: ignore[misc]
    prefix: PathLike,
    arrays: Any,
    *,
    policy: ShardingPolicy | None = None,
    memory_budget: int | str = DEFAULT_BUDGET,
    durable: bool = True,
    enable_async: bool = False,
    progress: Progress | None = None,
    storage_options: Mapping[str, Any] | None = None,
    base: PathLike | None = None,
    cluster_timeout: float = DEFAULT_TIMEOUT,
    snapshot: SnapshotPlace = "auto",
) -> str | Future[str]:
    """Saves a tree of NumPy, TensorFlow or JAX arrays, and returns the prefix.

    A leaf's key is its path, joined by "/". If a JAX array spans processes, all of them make this
    call. With `enable_async`, it returns a future as soon as it has a snapshot. What has not
    changed since the checkpoint at the prefix `base` is reused, and not written again. The other
    settings are those of `CheckpointOptions`.
    """
    policy = ShardByTaskPolicy() if policy is None else require_policy(policy, "policy")
    settings = Settings.of(
        memory_budget, durable, None, progress, storage_options, snapshot=snapshot
    )
    earlier = None if base is None else locate(base, storage_options)
    timeout = require_timeout(cluster_timeout)
    saver = TreeSaver(policy, settings, timeout, enable_async, base=earlier)

    def prepare() -> Callable[[], None]:
        return functools.partial(run_save, saver.job(prefix, trees.flatten(arrays)))

    future = background.save(prepare, os.fsdecode(prefix), enable_async)
    return future if future and enable_async else os.fsdecode(prefix)


def load(
    prefix: PathLike,
    like: Any = None,
    *,
    rules: RestoreRules | None = None,
    memory_budget: int | str = DEFAULT_BUDGET,
    verify_first: bool | None = None,
    progress: Progress | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Any:
    """Loads a checkpoint's tensors as a flat dict of NumPy arrays, or as a tree like `like`.

    `like` chooses the keys. Its leaves are Python values, or anything with a `shape` and a `dtype`,
    which must match unless `rules` allow otherwise. Where a leaf has a JAX `sharding`, the result
    is a `jax.Array` with it, of which each process reads its own blocks.
    """
    settings = Settings.of(memory_budget, True, verify_first, progress, storage_options)
    return load_tree(open_bundle(prefix, settings), like, require_rules(rules))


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
