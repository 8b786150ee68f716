"""The manager for trees of arrays."""

from __future__ import annotations

import functools
import operator
import os
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np

from checkpoint_io.cluster.team import DEFAULT_TIMEOUT, require_timeout
from checkpoint_io.errors import CheckpointError, Fault
from checkpoint_io.formats.labels import stored_labels
from checkpoint_io.manager.arguments import require_ranked, retention_of
from checkpoint_io.manager.manager import Manager, Teams
from checkpoint_io.pairing.rules import RestoreRules, require_rules
from checkpoint_io.restore.reader import BundleReader
from checkpoint_io.runtime.settings import DEFAULT_BUDGET, Progress, Settings, SnapshotPlace
from checkpoint_io.save.job import run_save
from checkpoint_io.storage import PathLike, locate
from checkpoint_io.trees import tree as trees
from checkpoint_io.trees.likes import load_tree
from checkpoint_io.trees.state import TreeSaver, in_cluster, teams_of
from sharding_policies import ShardByTaskPolicy, ShardingPolicy
from sharding_policies.base import require_policy


class _TreeState:
    """A tree to save, or one that says what to restore. A restore leaves its result in `loaded`."""

    def __init__(self, tree: Any, saver: TreeSaver, rules: RestoreRules | None = None) -> None:
        self._tree, self._saver, self._rules = tree, saver, rules
        self.in_background, self.durable = saver.in_background, saver.settings.durable
        self._leaves = {} if tree is None else trees.flatten(tree)
        self._teams = teams_of(self._leaves.values(), saver.timeout)
        self.loaded: Any = None

    def capture(self, prefix: str) -> Callable[[str], None]:
        job = self._saver.job(prefix, self._leaves)
        self._tree, self._leaves = None, {}  # So that each array is freed once it is written.
        return functools.partial(run_save, job)

    def saved(self, prefix: str) -> None:
        """Nothing follows a save."""

    def restore(self, prefix: str) -> None:
        settings, self.loaded = self._saver.settings, None
        reader = BundleReader(locate(prefix, settings.storage_options), settings, stored_labels)
        self.loaded = load_tree(reader, self._tree, self._rules)

    def teams(self) -> Teams:
        return self._teams


class TreeManager:
    """Keeps numbered checkpoints of a tree in one folder, for as long as any rule keeps them.

    Args:
        directory: A folder, or the URL of one in a bucket.
        max_to_keep: How many of the latest checkpoints to keep; None keeps all.
        keep_best: Also keep this many with the best `metric` passed to `save`.
        metric: The name of that metric.
        mode: Whether its "min" or its "max" is best.
        keep_every: Also keep those whose step is a multiple of this.
        keep_checkpoint_every_n_hours: Also keep one from each such span of time, for good.
        checkpoint_name: What comes before the step in each prefix.
        mirror: A second folder or URL, to which checkpoints are copied in the background. A
            restore takes the newest from either place.

    The other settings are those of `CheckpointOptions`.
    """

    def __init__(
        self,
        directory: PathLike,
        max_to_keep: int | None,
        *,
        keep_best: int | None = None,
        metric: str = "loss",
        mode: Literal["min", "max"] = "min",
        keep_every: int | None = None,
        keep_checkpoint_every_n_hours: float | None = None,
        checkpoint_name: str = "ckpt",
        mirror: PathLike | None = None,
        policy: ShardingPolicy | None = None,
        enable_async: bool = False,
        incremental: bool = False,
        memory_budget: int | str = DEFAULT_BUDGET,
        durable: bool = True,
        snapshot: SnapshotPlace = "auto",
        progress: Progress | None = None,
        storage_options: Mapping[str, Any] | None = None,
        cluster_timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        hours = keep_checkpoint_every_n_hours
        retention = retention_of(max_to_keep, keep_best, metric, mode, keep_every, hours)
        self._saver = TreeSaver(
            ShardByTaskPolicy() if policy is None else require_policy(policy, "policy"),
            Settings.of(memory_budget, durable, None, progress, storage_options, snapshot=snapshot),
            require_timeout(cluster_timeout),
            enable_async,
            incremental,
        )
        self._directory, name = os.fsdecode(directory), os.fsdecode(checkpoint_name)
        place = locate(self._directory or ".", storage_options)
        self._core = Manager(
            place.storage,
            place.path,
            self._directory,
            name,
            retention,
            mirror=mirror,
            settings=self._saver.settings,
        )
        # Until a save or restore has shown who leads a cluster, nobody copies to the mirror.
        self._core.leads = mirror is None or not in_cluster()
        self._teams: Teams | None = None  # Those of the last save or restore.

    @property
    def steps(self) -> list[int]:
        """The steps of the committed checkpoints, oldest save first, less any found damaged."""
        return [record.step for record in self._core.records if record.step is not None]

    @property
    def best_step(self) -> int | None:
        """The step of the kept checkpoint with the best metric."""
        return best.step if (best := self._core.best) else None

    def save(self, step: Any, tree: Any, metrics: Mapping[str, Any] | None = None) -> str:
        """Saves, then deletes what has expired. Returns the prefix.

        `metrics` are numbers to remember by name.
        """
        if metrics is not None and not isinstance(metrics, Mapping):
            raise TypeError(
                f"metrics must map names to numbers, as in {{'loss': 0.5}}, but is "
                f"{reprlib.repr(metrics)}."
            )
        values = {str(name): _number(name, v) for name, v in (metrics or {}).items()}
        require_ranked(values, self._core.retention)
        if tree is None:
            raise TypeError("There is no tree to save, but None.")
        number = _whole(step)
        return self._core.save(self._state(tree), number, number, values)

    def restore(
        self, like: Any = None, step: Any = None, *, rules: RestoreRules | None = None
    ) -> Any:
        """Returns a checkpoint as `load` does: that of `step`, or else the newest whole one.

        With no `step`, it warns of any that it skips, and returns None if there is none at all.

        Raises:
            CorruptCheckpointError: If the checkpoint of `step` is damaged, or with no `step`, all.
        """
        if isinstance(like, int | np.integer):
            raise TypeError(f"like must be a tree. For that step, use restore(step={like}).")
        state = self._state(like, require_rules(rules))
        name = None if step is None else self._core.catalog.name_for(_whole(step))
        if self._core.restore(state, name) is None and name is not None:
            raise CheckpointError(
                f"{self._directory} has no checkpoint of step {_whole(step)}. "
                f"Its latest steps are {self.steps[-5:]}.",
                Fault.MISSING,
            )
        return state.loaded

    def sync(self) -> None:
        """Waits for the background save and the mirror, and raises the failure of either."""
        self._core.sync(self._teams)

    def _state(self, tree: Any, rules: RestoreRules | None = None) -> _TreeState:
        state = _TreeState(tree, self._saver, rules)
        self._teams = state.teams()
        return state


def _number(name: str, value: Any) -> float:
    try:
        return float(np.asarray(value).item())
    except (TypeError, ValueError) as error:
        raise ValueError(f"The metric {name!r} must be one number: {error}.") from None


def _whole(step: Any) -> int:
    try:
        return operator.index(step)
    except TypeError:
        raise TypeError(f"step must be a whole number, but is {reprlib.repr(step)}.") from None
