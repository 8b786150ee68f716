"""One `fit` under the callback: the resume at its start and the saves along the way."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from absl import logging

from checkpoint_io.errors import MismatchError
from checkpoint_io.keras.fit import monitor
from checkpoint_io.keras.fit.preemption import SigtermGuard
from checkpoint_io.keras.fit.schedule import Schedule
from checkpoint_io.keras.fit.training_state import SavedState, items_to_save
from checkpoint_io.keras.private.fit_loop import BothKerases, FitLoop
from checkpoint_io.keras.progress import Progress
from checkpoint_io.keras.stored_graph import TRAINING_STATE
from checkpoint_io.manager.finding import open_bundle
from checkpoint_io.tf.checkpoint import Checkpoint
from checkpoint_io.tf.errors import as_stock_errors
from checkpoint_io.tf.graph.restorer import restore_graph
from checkpoint_io.tf.graph.status import LoadStatus
from checkpoint_io.tf.manager import CheckpointManager, core_of
from checkpoint_io.tf.options import CheckpointOptions, settings_of
from checkpoint_io.tf.private import internals
from checkpoint_io.tf.private.checkpoints import graph_view
from checkpoint_io.tf.state import GraphState, why_stock_ops
from sharding_policies.errors import printable


@dataclasses.dataclass(frozen=True)
class Config:
    """The callback's checked arguments."""

    directory: str
    schedule: Schedule
    monitor: str | None
    mode: str
    save_best_only: bool
    max_to_keep: int | None
    verbose: int
    resume: bool
    replay_input: bool
    options: CheckpointOptions


class Session(BothKerases):
    """It joins the end of the list of callbacks, so it sees the others' state after each event."""

    def __init__(self, config: Config, loop: FitLoop, params: Mapping[str, Any]) -> None:
        super().__init__()
        self.set_model(loop.model)
        self.set_params(params)
        self._config = config
        self._loop = loop
        self._strategy = loop.model.distribute_strategy
        self._stepwise = not internals.uses_coordinator(self._strategy)
        if not self._stepwise and not config.schedule.each_epoch:
            raise ValueError('Under ParameterServerStrategy, save_freq must be "epoch".')
        if reason := why_stock_ops(config.directory, config.options):
            raise ValueError(f"ShardedCheckpoint does not work {reason}. Use a CheckpointManager.")
        self._checkpoint = Checkpoint(model=loop.model)
        # Made now, the counter marks the checkpoint as a cluster's before any weight exists.
        with contextlib.nullcontext() if tf.distribute.has_strategy() else self._strategy.scope():
            self._counter = self._checkpoint.save_counter
        keep_best = config.max_to_keep if config.save_best_only else 1
        self.manager = CheckpointManager(
            self._checkpoint,
            config.directory,
            1 if config.save_best_only else config.max_to_keep,
            options=config.options,
            keep_best=(keep_best or 1 << 62) if config.monitor else None,
            metric=config.monitor or "loss",
        )
        self._core = core_of(self.manager)
        self._core.rank_by(config.monitor, None if config.mode == "auto" else config.mode == "max")
        self._progress = Progress()
        self._on_first_epoch: Callable[[], None] | None = None
        self._preempted = False
        self._owed = False  # A save fell due at the last step of the epoch.
        self._ending = contextlib.ExitStack()

    def on_train_begin(self, logs: Any = None) -> None:
        if not self._config.resume:
            self._core.catalog.forget_metrics()
        elif path := self._resume():
            at = self._progress
            first_epoch = self.params["epochs"] if at.stopped else at.epoch
            self._say(f"Resuming from {printable(path)}: step {at.step}, in epoch {at.epoch + 1}.")
            self._loop.seek(
                at, first_epoch, self._config.replay_input and at.epoch < self.params["epochs"]
            )
        self._loop.follow(self._progress)
        self._saved_step, self._saved_time = self._progress.step, time.monotonic()
        self._guard = SigtermGuard(self._loop.is_running)
        self._ending.callback(self._guard.release)

    def _resume(self) -> str | None:
        state = GraphState(self._checkpoint, self._config.options, read=self._restore)
        with as_stock_errors():
            return self._core.restore(state)

    def _restore(self, path: str) -> None:
        state = SavedState(path, self._config.options)
        self._loop.build()
        options = self._config.options
        approve = functools.partial(_require_same, path=path, strict=options.rules is None)
        reader = open_bundle(path, settings_of(options))
        restore_graph(graph_view(self._checkpoint), reader, options, approve=approve)
        state.restore_callbacks(self._loop.callbacks)
        self._progress = state.progress
        if not state.progress.calls:
            return
        # The epoch begins a second time, which resets the metrics and reruns any scheduler.
        optimizers = getattr(self.model.optimizer, "optimizers", [self.model.optimizer])
        rates: list[Any] = [getattr(optimizer, "learning_rate", None) for optimizer in optimizers]
        values = [(rate, rate.numpy()) for rate in rates if hasattr(rate, "assign")]

        def undo_epoch_begin() -> None:
            for rate, value in values:
                rate.assign(value)
            if not state.restore_metrics(self.model):
                logging.warning("The metrics have changed, so this epoch's start again from here.")

        self._on_first_epoch = undo_epoch_begin

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._loop.release()
        self._progress.epoch = epoch
        undo, self._on_first_epoch = self._on_first_epoch, None
        if undo is not None:
            undo()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        at = self._progress
        steps = self._loop.steps_in(batch, at) if self._stepwise else 0
        if not steps:
            return
        at.calls, at.batches, at.step = at.calls + 1, at.batches + steps, at.step + steps
        since = time.monotonic() - self._saved_time
        due, signalled = self._agree(self._config.schedule.is_due(at.step, self._saved_step, since))
        # The end of the epoch follows at once, and that checkpoint can carry its metrics.
        self._owed = due and (
            self.model.stop_training or at.batches >= (self.params.get("steps") or math.inf)
        )
        if signalled or (due and not self._owed):
            at.logs = _numbers(logs)
            self._save({})
        if signalled:
            self._stop()
            self._ending.enter_context(self._loop.no_validation())

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._preempted:
            return
        at = self._progress
        if not self._stepwise:
            at.step += self.params["steps"]
        at.end_epoch()
        at.logs, at.stopped = {}, bool(self.model.stop_training)
        metrics, improved = self._score(_numbers(logs))
        _, signalled = self._agree(False)
        ends = at.stopped or at.epoch >= self.params["epochs"]
        if self._config.schedule.each_epoch or self._owed or improved or ends or signalled:
            self._save(metrics if improved or not self._config.save_best_only else {})
        self._owed = False
        if signalled:
            self._stop()

    def on_train_end(self, logs: Any = None) -> None:
        with self._ending:
            self._loop.release()
            self.manager.sync()

    def abandon(self) -> None:
        """Cleans up after a `fit` that ended in an exception."""
        self._ending.close()

    def _agree(self, due: bool) -> tuple[bool, bool]:
        """Whether a save is due and whether SIGTERM came, on any worker. Clocks differ."""
        flags = [due, self._guard.received]
        if self._stepwise and internals.has_several_workers(self._strategy):
            counts = self._strategy.run(tf.identity, args=(tf.constant(flags, tf.float32),))
            flags = list(self._strategy.reduce("SUM", counts, axis=None).numpy() > 0)
        return flags[0], flags[1]

    def _score(self, logs: Mapping[str, float]) -> tuple[dict[str, float], bool]:
        """The monitored metric, if it is there, and whether it is the best so far."""
        name = self._config.monitor
        if name is None:
            return {}, False
        if name not in logs:
            logging.warning(
                "ShardedCheckpoint monitors %r, which this epoch lacks. The metrics are: %s.",
                *(name, ", ".join(sorted(logs))),
            )
            return {}, False
        self.manager.sync()
        maximize = monitor.maximizes(name, self._config.mode, self.model)
        self._core.rank_by(name, maximize)
        sign, best = -1 if maximize else 1, self._core.best
        improved = sign * logs[name] < (sign * best.metrics[name] if best else math.inf)
        return {name: logs[name]}, improved

    def _save(self, metrics: Mapping[str, float]) -> None:
        step = self._progress.step
        self.manager.sync()
        self._counter.assign_add(1)
        extra = items_to_save(self._progress, self.model, self._loop.callbacks)
        with as_stock_errors():
            state = GraphState(self._checkpoint, self._config.options, extra)
            path = self._core.save(state, step, step, metrics)
        self._saved_step, self._saved_time = step, time.monotonic()
        scores = "".join(f" ({name} {value:.5g})" for name, value in metrics.items())
        self._say(f"Step {step}: saving to {printable(path)}{scores}.")

    def _stop(self) -> None:
        self.manager.sync()
        logging.warning("SIGTERM: saved step %d, and stopping.", self._progress.step)
        self._preempted = self.model.stop_training = True

    def _say(self, message: str) -> None:
        if self._config.verbose:
            print(f"\n{message}", flush=True)
        else:
            logging.info("%s", message)


def _numbers(logs: Mapping[str, Any] | None) -> dict[str, float]:
    values = {name: np.asarray(value) for name, value in (logs or {}).items()}
    return {name: float(v) for name, v in values.items() if not v.shape and v.dtype.kind in "fiub"}


def _require_same(status: LoadStatus, path: str, strict: bool) -> None:
    report = status.expect_partial().report
    unused = tuple(key for key in report.unused if not key.startswith(TRAINING_STATE))
    if report.mismatched or (strict and (report.missing or unused)):
        raise MismatchError(
            f"The model is not the one in {printable(path)}, and nothing was restored. Use another "
            f"folder, or pass options with RestoreRules.\n"
            f"{dataclasses.replace(report, unused=unused)}"
        )
