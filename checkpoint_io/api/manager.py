"""The arguments and the ways of `tf.train.CheckpointManager`, for any framework's checkpoint."""

from __future__ import annotations

import abc
import contextlib
import functools
import os
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np

from checkpoint_io.manager.arguments import require_ranked, retention_of
from checkpoint_io.manager.manager import Manager, State
from checkpoint_io.manager.retention import Retention
from checkpoint_io.options import CheckpointOptions, own_copy, settings_of
from checkpoint_io.runtime import background
from checkpoint_io.storage import PathLike, locate


def open_manager(
    directory: str,
    name: str,
    retention: Retention,
    options: CheckpointOptions,
    mirror: PathLike | None = None,
) -> Manager:
    """The manager of a folder on any file system that we know."""
    place, settings = locate(directory or ".", options.storage_options), settings_of(options)
    return Manager(
        place.storage, place.path, directory, name, retention, mirror=mirror, settings=settings
    )


class CountedManager(abc.ABC):
    """A drop-in `tf.train.CheckpointManager`. The positional arguments are TensorFlow's.

    A checkpoint stays as long as any rule keeps it.

    Args:
        options: The `CheckpointOptions` of every save and restore.
        keep_best: Also keep this many with the best `metric` passed to `save`.
        metric: The name of that metric.
        mode: Whether its "min" or its "max" is best.
        keep_every: Also keep those whose step is a multiple of this. The step is the value of
            `step_counter` if there is one, and otherwise the checkpoint's number.
        mirror: A second folder or URL, to which checkpoints are copied in the background. A
            restore takes the newest from either place.
    """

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
        mirror: PathLike | None = None,
    ) -> None:
        if checkpoint_interval is not None and step_counter is None:
            raise ValueError("checkpoint_interval needs a step_counter.")
        hours = keep_checkpoint_every_n_hours
        retention = retention_of(max_to_keep, keep_best, metric, mode, keep_every, hours)
        self._checkpoint = checkpoint
        self._directory, name = os.fsdecode(directory), os.fsdecode(checkpoint_name)
        self._checkpoint_prefix = os.path.join(self._directory, name)
        self._step_counter = step_counter
        self._checkpoint_interval = checkpoint_interval
        self._last_checkpoint_step: float | None = last_checkpoint_step
        self._init_fn = init_fn
        self._options = own_copy(options)
        self._core = self._open(name, retention, mirror)
        # Until a save or restore has shown who leads a cluster, nobody copies to the mirror.
        self._core.leads = mirror is None or not self._in_cluster()

    @property
    def checkpoints(self) -> list[str]:
        """The prefixes of the committed checkpoints that are kept, oldest first."""
        return self._core.checkpoints

    @property
    def latest_checkpoint(self) -> str | None:
        """The prefix of the newest committed checkpoint."""
        return self._core.latest

    @property
    def best_checkpoint(self) -> str | None:
        """The prefix of the kept checkpoint with the best metric."""
        return self._core.path(best.name) if (best := self._core.best) else None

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
        values = {
            str(name): float(self._evaluate(value)) for name, value in (metrics or {}).items()
        }
        require_ranked(values, self._core.retention)
        step = None if self._step_counter is None else self._evaluate(self._step_counter)
        if step is not None and not self._is_due(step, check_interval):
            return None
        with self._errors():
            background.wait()
        count = self._count_save()
        number = count if checkpoint_number is None else int(self._evaluate(checkpoint_number))
        commit = functools.partial(
            self._core.save,
            number=number,
            step=number if step is None else int(step),
            metrics=values,
        )
        with self._errors():
            path = self._write(number, self._options if options is None else options, commit)
        self._last_checkpoint_step = step
        return path

    def _is_due(self, step: float, check_interval: bool) -> bool:
        last, interval = self._last_checkpoint_step, self._checkpoint_interval
        if interval is None or last is None:
            return True
        return step != last and (not check_interval or step >= last + interval)

    def restore_or_initialize(self) -> str | None:
        """Restores the newest whole checkpoint and returns its prefix, warning of any it skips.

        With no checkpoint at all, it calls `init_fn` and returns None.

        Raises:
            CorruptCheckpointError: If there are checkpoints and none is whole.
        """
        with self._errors():
            path = self._core.restore(self._state_to_restore())
        if path is None and self._init_fn is not None:
            self._init_fn()
        if path is not None and self._checkpoint_interval is not None:
            self._last_checkpoint_step = self._evaluate(self._step_counter)
        return path

    def sync(self) -> None:
        """Waits for the background save and the mirror, and raises the failure of either."""
        with self._errors():
            self._core.sync()

    def _errors(self) -> contextlib.AbstractContextManager[object]:
        """Raises our errors as the framework's users would catch them."""
        return contextlib.nullcontext()

    def _evaluate(self, value: Any) -> Any:
        """A Python number, from a tensor, a variable or an array of one element."""
        return np.asarray(value.numpy() if hasattr(value, "numpy") else value).item()

    @abc.abstractmethod
    def _open(self, name: str, retention: Retention, mirror: PathLike | None) -> Manager:
        """The manager of the folder."""

    @abc.abstractmethod
    def _in_cluster(self) -> bool:
        """Whether this process is one of several that run the same program."""

    @abc.abstractmethod
    def _count_save(self) -> int:
        """Moves the checkpoint's `save_counter` on, and gives it."""

    @abc.abstractmethod
    def _write(self, number: int, options: Any, commit: Callable[[State], str]) -> str:
        """Calls `commit` with the state to save under that number, and returns what it does."""

    @abc.abstractmethod
    def _state_to_restore(self) -> State:
        """The checkpoint, with the manager's options."""
