"""One `fit` under the callback: the resume at its start and the saves along the way."""

from __future__ import annotations

import contextlib
import copy
import math
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from checkpoint_io.api.checkpoint import Checkpoint
from checkpoint_io.api.frameworks import objects_for
from checkpoint_io.api.manager import open_manager, public_manager
from checkpoint_io.fit.config import Config, maximizes
from checkpoint_io.fit.preemption import SigtermGuard
from checkpoint_io.fit.private import callbacks
from checkpoint_io.fit.private.fit_loop import FitLoop
from checkpoint_io.fit.private.inputs import NoPositionError
from checkpoint_io.fit.start import Start
from checkpoint_io.fit.training_state import (
    Snapshot,
    changed_values,
    put_back,
    take_snapshot,
    values_to_save,
)
from checkpoint_io.keras.private.variables import sync_jax_state
from checkpoint_io.manager.retention import retention_of
from checkpoint_io.runtime import background
from sharding_policies import log


class Session(callbacks.BothKerases):
    """It joins the end of the list of callbacks, so it sees the others' state after each event."""

    def __init__(self, config: Config, loop: FitLoop, params: Mapping[str, Any]) -> None:
        super().__init__()
        self.set_model(loop.model)
        self.set_params(params)
        self._config = config
        self._loop = loop
        # Not `self.model`, which on JAX moves the whole state into the variables at each access.
        self._trained = loop.model
        self._objects = objects = objects_for(loop.model)
        self._stepwise = loop.is_stepwise()
        if not self._stepwise and not config.schedule.each_epoch:
            raise ValueError('Under ParameterServerStrategy, save_freq must be "epoch".')
        self._checkpoint = Checkpoint(model=loop.model)
        # Made now, the counter marks the checkpoint as a cluster's before any weight exists.
        with loop.variable_scope():
            self._counter = self._checkpoint.save_counter
        keep_best = config.max_to_keep if config.save_best_only else 1
        retention = retention_of(
            max_to_keep=1 if config.save_best_only else config.max_to_keep,
            keep_best=(keep_best or 1 << 62) if config.monitor else None,
            metric=config.monitor or "loss",
            mode="min",
            keep_every=None,
            hours=None,
        )
        self._manager = open_manager(
            objects, config.directory, retention, config.options, mirror=config.mirror
        )
        self.manager = public_manager(self._checkpoint, self._manager, config.options)
        self._manager.rank_by(
            config.monitor, None if config.mode == "auto" else config.mode == "max"
        )
        self._saves_iterator = config.save_iterator
        self._last_weights: Snapshot = {}  # As training left them.
        self._before_callbacks: Snapshot = {}
        self._preempted = False
        self._owed = False  # A save fell due at the last step of the epoch.
        self._ending = contextlib.ExitStack()

    def on_train_begin(self, logs: Any = None) -> None:
        loop, config = self._loop, self._config
        if config.save_iterator:
            loop.expose_position()
        self._start = Start(config, loop, self._manager, self._checkpoint, self.params["epochs"])
        self._progress, self._run = self._start.progress, self._start.run
        loop.follow(self._progress)
        self._saved_step, self._saved_time = self._progress.step, time.monotonic()
        self._guard = SigtermGuard(loop.is_running)
        self._ending.callback(self._guard.release)
        self._swaps = callbacks.LateFinalizing(loop.callbacks, self._ending)
        if callbacks.restores_weights_at_epoch_end(loop.callbacks):
            self._ending.enter_context(loop.before_epoch_end(self._note_training_weights))
        if self._start.is_idle:
            self._last_weights = self._snapshot()
            if self._start.has_returned_weights:
                self._ending.enter_context(loop.no_averaging())
            elif not self._progress.stopped:
                self._swaps.finalize_swapped()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._loop.release()
        self._progress.epoch = epoch
        self._start.undo_epoch_begin()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        at = self._progress
        self._run.watch.learn(self._loop)
        steps = self._loop.steps_in(batch, at) if self._stepwise else 0
        if not steps:
            return
        at.calls, at.batches, at.step = at.calls + 1, at.batches + steps, at.step + steps
        at.drawn += steps
        since = time.monotonic() - self._saved_time
        due, signalled = self._agree(self._config.schedule.is_due(at.step, self._saved_step, since))
        # The end of the epoch follows at once, and that checkpoint can carry its metrics.
        self._owed = due and (
            self._trained.stop_training or at.batches >= (self.params.get("steps") or math.inf)
        )
        if signalled or (due and not self._owed):
            at.logs = _numbers(logs)
            self._save({})
        if signalled:
            self._stop()
            self._ending.enter_context(self._loop.no_validation())

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        before, self._before_callbacks = self._before_callbacks, {}
        if self._preempted:
            self._swaps.catch_up()
            return
        self._run.watch.learn(self._loop)
        at = self._progress
        if not self._stepwise:
            at.step += self.params["steps"]
        at.end_epoch()
        at.logs, at.stopped = {}, bool(self._trained.stop_training)
        metrics, improved = self._score(_numbers(logs))
        _, signalled = self._agree(False)
        ends = at.stopped or at.epoch >= self.params["epochs"]
        if ends:
            self._last_weights = before if before and at.stopped else self._snapshot()
        if before and at.stopped:
            improved, metrics = False, {}  # They were measured on weights that have been replaced.
        if self._config.schedule.each_epoch or self._owed or improved or ends or signalled:
            self._save(metrics if improved or not self._config.save_best_only else {})
        self._swaps.catch_up()
        self._owed = False
        if signalled:
            self._stop()

    def on_train_end(self, logs: Any = None) -> None:
        with self._ending:
            self._loop.release()
            self._wait_for_save()
            last, self._last_weights = self._last_weights, {}
            if not self._preempted:
                self._finish(last)
            if self._config.mirror is not None:
                with self._objects.errors():
                    state = self._objects.State(self._checkpoint)
                    self._manager.sync(state.teams(self._config.options.cluster_timeout))

    def _finish(self, last: Snapshot) -> None:
        """Ends a `fit` that has run its course. `last` has the weights as training left them."""
        replaced = changed_values(last, self._loop)
        if self._start.has_returned_weights:
            put_back(replaced, self._trained)
        elif replaced and self._manager.records[-1].finite:
            self._save_returned_weights(replaced)
        self._start.finish()

    def _wait_for_save(self) -> None:
        """Only for the folder's. The mirror may lag until `fit` ends."""
        with self._objects.errors():
            background.wait(raise_all=True)

    def _snapshot(self) -> Snapshot:
        """The weights, for telling what the end of `fit` does to them."""
        if self._stepwise or callbacks.may_replace_weights(self._trained, self._loop.callbacks):
            self._ending.enter_context(self._loop.keeping_values())
            return take_snapshot(self._loop)
        return {}  # Parameter servers would have to send them all.

    def _note_training_weights(self) -> None:
        self._before_callbacks = self._snapshot()

    def _save_returned_weights(self, replaced: Snapshot) -> None:
        """Saves the last step again, with the weights that `fit` returns as the model's own."""
        step, rules = self._progress.step, self._manager.retention
        best = rules.ranked(self._manager.records)[: rules.best]
        # A checkpoint that is kept for its score keeps the weights that scored.
        is_taken = self._manager.catalog.name_for(step) in {record.name for record in best}
        self._save({}, replaced, step + is_taken)

    def abandon(self) -> None:
        """Cleans up after a `fit` that ended in an exception."""
        self._ending.close()

    def _agree(self, due: bool) -> tuple[bool, bool]:
        """Whether a save is due and whether SIGTERM came, on any worker. Clocks differ."""
        flags = self._loop.on_any_worker([due, self._guard.received])
        return flags[0], flags[1]

    def _score(self, logs: Mapping[str, float]) -> tuple[dict[str, float], bool]:
        """The monitored metric, if it is there, and whether it is the best so far."""
        name = self._config.monitor
        if name is None:
            return {}, False
        if name not in logs:
            log.warning(
                "ShardedCheckpoint monitors %r, which this epoch lacks. The metrics are: %s.",
                *(name, ", ".join(sorted(logs))),
            )
            return {}, False
        self._wait_for_save()
        maximize = maximizes(name, self._config.mode, self._trained)
        self._manager.rank_by(name, maximize)
        sign, best = -1 if maximize else 1, self._manager.best
        improved = sign * logs[name] < (sign * best.metrics[name] if best else math.inf)
        return {name: logs[name]}, improved

    def _save(
        self,
        metrics: Mapping[str, float],
        replaced: Snapshot | None = None,
        number: int | None = None,
    ) -> None:
        step, options = self._progress.step, copy.copy(self._config.options)
        self._wait_for_save()
        sync_jax_state(self._trained)
        self._counter.assign_add(1)
        if replaced is None and self._last_weights:
            replaced = changed_values(self._last_weights, self._loop)
        if replaced:
            options.enable_async = False  # It would copy them first, and `fit` is about to wait.
        extra = values_to_save(
            self._progress, self._loop, self._run.fits, self._position(), replaced or {}
        )
        is_finite = self._run.watch.check(self._loop)
        with self._objects.errors():
            state = self._objects.State(self._checkpoint, extra)
            path = self._manager.save(state, options, number or step, step, metrics, is_finite)
        self._saved_step, self._saved_time = step, time.monotonic()
        scores = "".join(f" ({name} {value:.5g})" for name, value in metrics.items())
        self._config.say(f"Step {step}: saving to {path}{scores}.")

    def _position(self) -> bytes | None:
        try:
            return self._loop.position(self._progress) if self._saves_iterator else None
        except NoPositionError as error:
            log.warning("Saving no position of the input, so a resume replays it: %s.", error)
            self._saves_iterator = False
            return None

    def _stop(self) -> None:
        self._wait_for_save()
        log.warning("SIGTERM: saved step %d, and stopping.", self._progress.step)
        self._preempted = self._trained.stop_training = True


def _numbers(logs: Mapping[str, Any] | None) -> dict[str, float]:
    values = {name: np.asarray(value) for name, value in (logs or {}).items()}
    return {name: float(v) for name, v in values.items() if not v.shape and v.dtype.kind in "fiub"}
