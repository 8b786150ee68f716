"""A checkpoint manager with more retention rules and a restore that falls back."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import numbers
import os
import time
from collections.abc import Callable, Mapping
from typing import Any, Literal

import tensorflow as tf
from absl import logging

from checkpoint_io.cluster.team import Team
from checkpoint_io.errors import CheckpointError, CorruptCheckpointError, Fault, MismatchError
from checkpoint_io.manager.catalog import Catalog
from checkpoint_io.manager.retention import Record, Retention
from checkpoint_io.save.job import telling
from checkpoint_io.storage import PathLike, can_locate, locate
from checkpoint_io.storage.base import Folders
from checkpoint_io.tf.checkpoint import adopt
from checkpoint_io.tf.distribute import cluster
from checkpoint_io.tf.errors import as_stock_errors
from checkpoint_io.tf.gfile_folders import GFileFolders
from checkpoint_io.tf.graph.object_graph import walk
from checkpoint_io.tf.options import own_copy
from sharding_policies.errors import printable

_UNREADABLE = (tf.errors.NotFoundError, tf.errors.DataLossError, tf.errors.OutOfRangeError)


class CheckpointManager(tf.train.CheckpointManager):  # type: ignore[misc]
    """A drop-in `tf.train.CheckpointManager`. The positional arguments are TensorFlow's.

    A checkpoint stays as long as any rule keeps it.

    Args:
        options: The `CheckpointOptions` of every save and restore.
        keep_best: Also keep this many with the best `metric` passed to `save`.
        metric: The name of that metric.
        mode: Whether its "min" or its "max" is best.
        keep_every: Also keep those whose step is a multiple of this. The step is the value of
            `step_counter` if there is one, and otherwise the checkpoint's number.
    """

    # It shares no state with TensorFlow's class, from which it derives only to pass for one.

    def __init__(
        self,
        checkpoint: Any,
        directory: PathLike,
        max_to_keep: int | None,
        keep_checkpoint_every_n_hours: float | None = None,
        checkpoint_name: str = "ckpt",
        step_counter: Any = None,
        checkpoint_interval: int | None = None,
        init_fn: Callable[[], object] | None = None,
        last_checkpoint_step: int | None = None,
        *,
        options: Any = None,
        keep_best: int | None = None,
        metric: str = "loss",
        mode: Literal["min", "max"] = "min",
        keep_every: int | None = None,
    ) -> None:
        counts = {"max_to_keep": max_to_keep, "keep_best": keep_best, "keep_every": keep_every}
        for name, count in counts.items():
            if count is not None and (not isinstance(count, numbers.Integral) or count < 1):
                raise ValueError(f"Expected a positive integer or None for {name}, not {count!r}.")
        if mode not in ("min", "max"):
            raise ValueError(f'mode must be "min" or "max", but is {mode!r}.')
        if checkpoint_interval is not None and step_counter is None:
            raise ValueError("checkpoint_interval needs a step_counter.")
        if os.path.dirname(checkpoint_name):
            raise ValueError(
                f"checkpoint_name={checkpoint_name!r} has a folder; move it to directory."
            )
        self._checkpoint = checkpoint
        self._saver = adopt(checkpoint)
        self._directory = os.fsdecode(directory)
        self._name = checkpoint_name
        self._checkpoint_prefix = os.path.join(self._directory, checkpoint_name)
        self._step_counter = step_counter
        self._checkpoint_interval = checkpoint_interval
        self._last_checkpoint_step = last_checkpoint_step
        self._init_fn = init_fn
        self._options = own_copy(options)
        self._retention = Retention(max_to_keep, keep_best or 0, metric, mode == "max", keep_every)
        self._increment = None
        self.sync()
        with as_stock_errors():
            self._catalog = Catalog(*self._folder(), checkpoint_name, keep_checkpoint_every_n_hours)
        if self._catalog.trouble:
            logging.warning(
                "The state file of %s %s. Going by the %d checkpoints in the folder.",
                *(printable(self._directory), self._catalog.trouble, len(self._catalog.records)),
            )

    def _folder(self) -> tuple[Folders, str]:
        if not can_locate(self._directory):
            return GFileFolders(), self._directory
        location = locate(self._directory or ".", self._options.storage_options)
        return location.storage, location.path

    def _path(self, record: Record) -> str:
        return self._catalog.path(self._directory, record.name)

    @property
    def checkpoints(self) -> list[str]:
        """The prefixes of the committed checkpoints that are kept, oldest first."""
        return [self._path(record) for record in self._catalog.sound()]

    @property
    def latest_checkpoint(self) -> str | None:
        """The prefix of the newest committed checkpoint."""
        return next(reversed(self.checkpoints), None)

    @property
    def best_checkpoint(self) -> str | None:
        """The prefix of the kept checkpoint with the best metric."""
        return next(map(self._path, self._retention.ranked(self._catalog.sound())), None)

    def save(
        self,
        checkpoint_number: Any = None,
        check_interval: bool = True,
        options: Any = None,
        *,
        metrics: Mapping[str, Any] | None = None,
    ) -> str | None:
        """Saves, then deletes what has expired. Returns the prefix, or None if it is not yet time.

        `options` replace the manager's for this save. `metrics` are numbers to remember by name.
        """
        values = {str(name): float(_evaluate(value)) for name, value in (metrics or {}).items()}
        if values and self._retention.best and self._retention.metric not in values:
            raise ValueError(
                f"The best checkpoints are kept by {self._retention.metric!r}, but the metrics "
                f"are {sorted(values)}."
            )
        step = None if self._step_counter is None else int(_evaluate(self._step_counter))
        if step is not None and not self._is_due(step, check_interval):
            return None
        self.sync()
        count = self._count_save()
        number = count if checkpoint_number is None else int(_evaluate(checkpoint_number))
        name, ranking = f"{self._name}-{number}", (self._retention.metric, self._retention.maximize)
        record = Record(name, time.time(), number if step is None else step, values, *ranking)
        own = own_copy(self._options if options is None else options)
        own._record = record.to_json()

        next_team = self._teams()

        def list_and_retire() -> None:
            team = next_team()
            with as_stock_errors():
                with telling(team):
                    if team is None or team.leads:
                        self._catalog.add(record, self._retention, own.durable)
                self._follow_leader(team)

        # First, so that a callback that fails cannot keep a checkpoint off the list.
        own.experimental_write_callbacks = [
            list_and_retire,
            *(own.experimental_write_callbacks or ()),
        ]
        path: str = self._saver._write(self._path(record), options=own)
        self._last_checkpoint_step = step
        return path

    def _teams(self) -> Callable[[], Team | None]:
        """A function, for any thread, that starts an exchange among this checkpoint's workers."""
        if tf.executing_eagerly() and cluster.in_cluster():
            with tf.device(None):
                if cluster.are_shared(walk(self._saver._saver._graph_view).items):
                    return functools.partial(cluster.new_team, self._options.cluster_timeout)
        return lambda: None

    def _follow_leader(self, team: Team | None) -> None:
        """Gives every worker the leader's view of the folder."""
        if team is not None:
            view = team.exchange(self._catalog.to_message() if team.leads else {})[0]
            if not team.leads:
                self._catalog.take_message(view)

    def _rank_as_saved(self, metric: str | None = None, maximize: bool | None = None) -> None:
        """Sets the ranking. What is None follows the newest checkpoint that has a score."""
        scored = [r for r in self._catalog.records if r.metrics and metric in (None, r.metric)]
        last = scored[-1] if scored else self._retention
        self._retention = dataclasses.replace(
            self._retention,
            metric=metric or last.metric,
            maximize=last.maximize if maximize is None else maximize,
        )

    def _is_due(self, step: int, check_interval: bool) -> bool:
        last, interval = self._last_checkpoint_step, self._checkpoint_interval
        if interval is None or last is None:
            return True
        return step != last and (not check_interval or step >= last + interval)

    def _count_save(self) -> int:
        if tf.executing_eagerly():
            self._saver.save_counter.assign_add(1)
            return int(self._saver.save_counter.numpy())
        session = tf.compat.v1.get_default_session()
        if self._increment is None:
            counter = self._saver.save_counter
            if not session.run(counter.is_initialized()):
                session.run(counter.initializer)
            self._increment = counter.assign_add(1)
        return int(session.run(self._increment))

    def restore_or_initialize(self) -> str | None:
        """Restores the newest whole checkpoint and returns its prefix, warning of any it skips.

        With no checkpoint at all, it calls `init_fn` and returns None.

        Raises:
            CorruptCheckpointError: If there are checkpoints and none is whole.
        """
        path = self._restore_newest(lambda path: self._saver.restore(path, self._options))
        if path is None and self._init_fn is not None:
            self._init_fn()
        if path is not None and self._checkpoint_interval is not None:
            self._last_checkpoint_step = int(_evaluate(self._step_counter))
        return path

    def _restore_newest(self, restore: Callable[[str], object]) -> str | None:
        self.sync()
        catalog, failures = self._catalog, []
        with as_stock_errors():
            self._follow_leader(self._teams()())
        for record in catalog.newest_first():
            path = self._path(record)
            if failure := self._damage_met_by_any(restore, path):
                logging.warning("SKIPPING THE DAMAGED CHECKPOINT %s: %s", printable(path), failure)
                catalog.damaged.add(record.name)
                failures.append(f"\n  {failure}")
                continue
            if failures:
                logging.warning("RESUMING FROM THE OLDER CHECKPOINT %s.", printable(path))
            return path
        if failures or catalog.trouble:
            causes = "".join(failures) or f" Its state file {catalog.trouble}."
            with as_stock_errors():
                raise CorruptCheckpointError(
                    f"No checkpoint in {printable(self._directory)} is whole. To start afresh, "
                    f"move the folder away.{causes}"
                )
        return None

    def _damage_met_by_any(self, restore: Callable[[str], object], path: str) -> str:
        """Workers read different bytes, yet all must go back if one has to."""
        team = self._teams()()
        with as_stock_errors():
            with telling(team), contextlib.nullcontext() if team is None else team.busy():
                damage = _damage_met(restore, path)
            verdicts = [{"damage": damage}] if team is None else team.exchange({"damage": damage})
        return next((verdict["damage"] for verdict in verdicts if verdict["damage"]), "")

    def sync(self) -> None:
        """Waits for the background save, if there is one, and raises its failure."""
        self._saver.sync()


def _damage_met(restore: Callable[[str], object], path: str) -> str:
    """Restores, and says why if the files are damaged or gone. Other errors are raised."""
    try:
        restore(path)
    except CorruptCheckpointError as error:
        return str(error)
    except CheckpointError as error:
        if error._fault is not Fault.MISSING or isinstance(error, MismatchError):
            raise
        return str(error)
    except _UNREADABLE as error:  # From TensorFlow's own ops.
        return printable(error.message)
    return ""


def _evaluate(value: Any) -> Any:
    if tf.is_tensor(value) and not tf.executing_eagerly():
        return tf.compat.v1.get_default_session().run(value)
    return value.numpy() if hasattr(value, "numpy") else value
