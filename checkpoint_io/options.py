"""The options of a checkpoint object, a manager and the Keras callback, with no framework."""

from __future__ import annotations

import copy
import math
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from checkpoint_io.cluster.team import DEFAULT_TIMEOUT
from checkpoint_io.pairing.rules import RestoreRules, require_rules
from checkpoint_io.runtime.settings import DEFAULT_BUDGET, Progress, Settings, SnapshotPlace
from checkpoint_io.storage import PathLike
from sharding_policies import ShardByTaskPolicy, ShardingPolicy

Own = TypeVar("Own", bound="CheckpointOptions")
# Those of `tf.train.CheckpointOptions`, which keeps them in slots.
STOCK_FIELDS = (
    "experimental_io_device",
    "experimental_enable_async_checkpoint",
    "experimental_write_callbacks",
    "enable_async",
    "experimental_sharding_callback",
    "experimental_skip_slot_variables",
)


class CheckpointOptions:
    """TensorFlow's `CheckpointOptions`, and those that Shardwright adds.

    Args:
        policy: A `ShardingPolicy` or a stock `ShardingCallback`; by default one file per task.
            It is the same setting as `experimental_sharding_callback`.
        memory_budget: The host memory that a save or restore may use beyond the model, as bytes
            or text.
        durable: Whether a save syncs to disk before it returns. It is atomic either way.
        verify_first: Whether a restore checks all checksums before it changes a variable. The
            default is True for local files and False for object stores.
        rules: What a restore may rename, cast, resize or leave out.
        progress: Called, from any thread, with the bytes done and the bytes in all.
        storage_options: Passed to the client of a URL, such as s3://, gs:// or az://.
        cluster_timeout: The seconds that a worker or server may go without progress in a save.
        in_place: Whether a restore may fill a variable's own buffer. With False, each variable
            changes in one step, for a process that reads its variables while it restores them.
        incremental: Whether a save reuses what has not changed since the last checkpoint in its
            folder whose name differs at most in its number.
        base: The prefix of a checkpoint to reuse. With `incremental`, it serves only until the
            folder has such a checkpoint.
        snapshot: Where a background save holds the values of accelerators: "device", "host", or
            "auto" for the device as far as it has room.
    """

    experimental_io_device: str | None
    experimental_enable_async_checkpoint: bool
    experimental_write_callbacks: list[Callable[..., object]] | None
    enable_async: bool

    def __init__(
        self,
        experimental_io_device: str | None = None,
        experimental_enable_async_checkpoint: bool = False,
        experimental_write_callbacks: Sequence[Callable[..., object]] | None = None,
        enable_async: bool = False,
        experimental_skip_slot_variables: bool = False,
        experimental_sharding_callback: Any = None,
        *,
        policy: Any = None,
        memory_budget: int | str = DEFAULT_BUDGET,
        durable: bool = True,
        verify_first: bool | None = None,
        rules: RestoreRules | None = None,
        progress: Progress | None = None,
        storage_options: Mapping[str, Any] | None = None,
        cluster_timeout: float = DEFAULT_TIMEOUT,
        in_place: bool = True,
        incremental: bool = False,
        base: PathLike | None = None,
        snapshot: SnapshotPlace = "auto",
    ) -> None:
        if policy is None:
            policy = experimental_sharding_callback
        elif experimental_sharding_callback not in (None, policy):
            raise ValueError("Give policy or experimental_sharding_callback, not both.")
        callbacks = experimental_write_callbacks
        self._set_stock_fields(
            experimental_io_device=experimental_io_device,
            experimental_write_callbacks=None if callbacks is None else list(callbacks),
            enable_async=enable_async or experimental_enable_async_checkpoint,
            experimental_skip_slot_variables=experimental_skip_slot_variables,
        )
        self.policy = policy
        self.memory_budget = memory_budget
        self.durable = durable
        self.in_place = in_place
        self.incremental = incremental
        self.base = None if base is None else os.fsdecode(base)
        self.verify_first = verify_first
        self.rules = require_rules(rules)
        self.progress = progress
        if not 0 < cluster_timeout < math.inf:
            raise ValueError(
                f"cluster_timeout must be positive seconds, but is {cluster_timeout!r}."
            )
        self.cluster_timeout = cluster_timeout
        self.storage_options = storage_options
        self.snapshot = snapshot
        self.memory_budget = settings_of(self).budget.total

    def _set_stock_fields(self, **fields: Any) -> None:
        vars(self).update(fields, experimental_enable_async_checkpoint=False)

    @property
    def policy(self) -> Any:
        """The policy that plans the files."""
        return self.experimental_sharding_callback

    @policy.setter
    def policy(self, policy: Any) -> None:
        self.experimental_sharding_callback = require_callback(policy)

    def __copy__(self: Own) -> Own:
        return _copy_into(object.__new__(type(self)), self)


def settings_of(own: CheckpointOptions) -> Settings:
    """The settings, with a new budget, for one save or restore."""
    return Settings.of(
        own.memory_budget,
        own.durable,
        own.verify_first,
        own.progress,
        own.storage_options,
        snapshot=own.snapshot,
    )


def require_callback(policy: Any) -> Any:
    """Checks a `policy` argument that may be a stock callback too."""
    if policy is None:
        return ShardByTaskPolicy()
    tf = sys.modules.get("tensorflow")
    if isinstance(policy, tf.train.experimental.ShardingCallback if tf else ShardingPolicy):
        return policy
    raise TypeError(
        'policy must be a ShardingPolicy instance, such as MaxShardSizePolicy("500MB"), or a '
        f"tf.train.experimental.ShardingCallback, but is {policy!r}."
    )


def own_copy(options: Any) -> CheckpointOptions:
    """A copy of any options or None."""
    return copy_as(CheckpointOptions, options)


def copy_as(kind: type[Own], options: Any) -> Own:
    """A copy, of a class of ours, of any options or None."""
    if options is None:
        return kind()
    tf = sys.modules.get("tensorflow")
    if not isinstance(options, (CheckpointOptions, tf.train.CheckpointOptions if tf else ())):
        raise TypeError(
            f"options must be a CheckpointOptions, but is {options!r}. "
            "A policy goes in CheckpointOptions(policy=...)."
        )
    own = _copy_into(kind(), options)
    # TensorFlow's methods look at the second, and would start a background save of their own.
    own.enable_async = own.enable_async or own.experimental_enable_async_checkpoint
    own.experimental_enable_async_checkpoint = False
    return own


def _copy_into(result: Own, options: Any) -> Own:
    result.__dict__.update(getattr(options, "__dict__", {}))
    for name in STOCK_FIELDS:
        setattr(result, name, getattr(options, name))
    result.policy = options.experimental_sharding_callback
    result.experimental_write_callbacks = copy.copy(options.experimental_write_callbacks)
    return result
