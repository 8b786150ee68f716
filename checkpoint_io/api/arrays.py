"""Saving and loading trees of arrays, with no object graph and without importing TensorFlow."""

from __future__ import annotations

import os
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any, Literal, overload

from checkpoint_io.api.frameworks import arrays_for
from checkpoint_io.api.opened import CheckpointReader
from checkpoint_io.cluster.team import DEFAULT_TIMEOUT
from checkpoint_io.manager.finding import find_checkpoint, open_bundle
from checkpoint_io.options import CheckpointOptions, settings_of
from checkpoint_io.pairing.rules import RestoreRules, require_rules
from checkpoint_io.restore.job import restore
from checkpoint_io.restore.verifying import VerifyReport, verify_checkpoint
from checkpoint_io.runtime.settings import DEFAULT_BUDGET, Progress, Settings, SnapshotPlace
from checkpoint_io.save.job import save as save_state
from checkpoint_io.storage import PathLike
from checkpoint_io.trees.state import TreeState
from sharding_policies import ShardingPolicy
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
    """Saves a tree of NumPy, TensorFlow or JAX arrays.

    If a JAX array spans processes, all of them make this call.

    Args:
        prefix: The start of the file names, as a path or URL.
        arrays: A mapping or another tree. A leaf's key is its path, joined by "/".
        enable_async: Return as soon as there is a snapshot, and write in the background.
        base: The prefix of a checkpoint. What has not changed since is reused, and not written.

    The other settings are those of `CheckpointOptions`.

    Returns:
        The prefix, or with `enable_async`, a future of it.

    Raises:
        TypeError: If a leaf cannot be stored.
        CheckpointError: If the save fails, or the last background save has failed.
    """
    if arrays is None:
        raise TypeError("There is no mapping or other tree to save, but None.")
    options = CheckpointOptions(
        policy=None if policy is None else require_policy(policy, "policy"),
        memory_budget=memory_budget,
        durable=durable,
        enable_async=enable_async,
        progress=progress,
        storage_options=storage_options,
        base=base,
        cluster_timeout=cluster_timeout,
        snapshot=snapshot,
    )
    future = save_state(TreeState(arrays, arrays_for), prefix, options)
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
    """Loads a checkpoint's tensors.

    Args:
        prefix: A prefix, one of its files, a run's or a SavedModel's folder, or a file of
            safetensors, NumPy or Keras.
        like: A tree that chooses the keys. Its leaves are Python values, or anything with a `shape`
            and a `dtype`. Where a leaf has a JAX `sharding`, the result is a `jax.Array` with it,
            of which each process reads its own blocks.

    The other settings are those of `CheckpointOptions`.

    Returns:
        A tree like `like`, or without it, a flat dict of NumPy arrays.

    Raises:
        MismatchError: If a key, shape or dtype differs from `like`, and no rule allows that.
        CorruptCheckpointError: If the checkpoint is damaged.
        CheckpointError: If there is no checkpoint, or it cannot be read.
    """
    options = CheckpointOptions(
        rules=rules,
        memory_budget=memory_budget,
        verify_first=verify_first,
        progress=progress,
        storage_options=storage_options,
    )
    state = TreeState(like, arrays_for)
    restore(state, open_bundle(prefix, settings_of(options)), options)
    return state.restored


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
