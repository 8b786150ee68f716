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
from checkpoint_io.fit.types import Logs
from checkpoint_io.keras.private.variables import sync_jax_state
from checkpoint_io.manager.retention import retention_of
from checkpoint_io.runtime import background
from sharding_policies import log


class Session(callbacks.CompatibleCallback):
    """The callback for one `fit`. It is last in the list, so it saves the others' latest state.

    All hooks run on the training thread. At most one save is in the background, since each save
    first waits for the last. `_cleanup` undoes every patch of Keras and the signal handler.
    """

    def __init__(self, config: Config, loop: FitLoop, params: Mapping[str, Any]) -> None:
        super().__init__()
        self.set_model(loop.model)
        self.set_params(params)
        self._config = config
        self._loop = loop
        # Not `self.model`, which on JAX moves the whole state into the variables at each access.
        self._keras_model = loop.model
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
        self._is_save_pending = False  # A save was due at the last step of the epoch.
        self._cleanup = contextlib.ExitStack()

    def on_train_begin(self, logs: Logs = None) -> None:
        loop, config = self._loop, self._config
        if config.save_iterator:
            loop.expose_position()
        self._start = Start(config, loop, self._manager, self._checkpoint, self.params["epochs"])
        self._progress, self._earlier = self._start.progress, self._start.earlier
        loop.track(self._progress)
        self._saved_step, self._saved_time = self._progress.step, time.monotonic()
        self._guard = SigtermGuard(loop.is_running)
        self._cleanup.callback(self._guard.release)
        self._ema_finalizer = callbacks.DeferredEmaFinalizer(loop.callbacks, self._cleanup)
        if callbacks.restores_weights_at_epoch_end(loop.callbacks):
            self._cleanup.enter_context(loop.before_epoch_end(self._snapshot_before_callbacks))
        if self._start.trains_nothing:
            self._last_weights = self._snapshot()
            if self._start.has_returned_weights:
                self._cleanup.enter_context(loop.no_averaging())
            elif not self._progress.stopped:
                self._ema_finalizer.finalize_swapped()

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._loop.end_seek()
        self._progress.epoch = epoch
        self._start.undo_epoch_begin()

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        progress = self._progress
        self._earlier.divergence.set_baseline(self._loop.model, self._loop.non_finite)
        steps = self._loop.steps_in(batch, progress) if self._stepwise else 0
        if not steps:
            return
        progress.calls += 1
        progress.batches += steps
        progress.step += steps
        progress.drawn += steps
        since = time.monotonic() - self._saved_time
        due = self._config.schedule.is_due(progress.step, self._saved_step, since)
        due, signalled = self._on_any_worker(due)
        # The end of the epoch follows at once, and that checkpoint can carry its metrics.
        self._is_save_pending = due and (
            self._keras_model.stop_training
            or progress.batches >= (self.params.get("steps") or math.inf)
        )
        if signalled or (due and not self._is_save_pending):
            progress.logs = _numbers(logs)
            self._save({})
        if signalled:
            self._stop()
            self._cleanup.enter_context(self._loop.no_validation())

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        before, self._before_callbacks = self._before_callbacks, {}
        if self._preempted:
            self._ema_finalizer.run_deferred()
            return
        self._earlier.divergence.set_baseline(self._loop.model, self._loop.non_finite)
        progress = self._progress
        if not self._stepwise:
            progress.step += self.params["steps"]
        progress.end_epoch()
        progress.logs, progress.stopped = {}, bool(self._keras_model.stop_training)
        metrics, improved = self._score(_numbers(logs))
        _, signalled = self._on_any_worker(False)
        ends = progress.stopped or progress.epoch >= self.params["epochs"]
        if ends:
            self._last_weights = before if before and progress.stopped else self._snapshot()
        if before and progress.stopped:
            improved, metrics = False, {}  # They were measured on weights that have been replaced.
        due = self._config.schedule.each_epoch or self._is_save_pending
        if due or improved or ends or signalled:
            self._save(metrics if improved or not self._config.save_best_only else {})
        self._ema_finalizer.run_deferred()
        self._is_save_pending = False
        if signalled:
            self._stop()

    def on_train_end(self, logs: Logs = None) -> None:
        with self._cleanup:
            self._loop.end_seek()
            self._wait_for_save()
            last, self._last_weights = self._last_weights, {}
            if not self._preempted:
                self._finish(last)
            if self._config.mirror is not None:
                with self._objects.errors():
                    state = self._objects.State(self._checkpoint)
                    self._manager.sync(state.teams(self._config.options.cluster_timeout))

    def _finish(self, last: Snapshot) -> None:
        """Ends a `fit` that was not preempted. `last` has the weights as training left them."""
        replaced = changed_values(last, self._loop)
        if self._start.has_returned_weights:
            put_back(replaced, self._keras_model)
        elif replaced and self._manager.catalog.intact.records[-1].finite:
            self._save_returned_weights(replaced)
        self._start.finish()

    def _wait_for_save(self) -> None:
        """Waits for the background save, but not for the mirror, which may lag until `fit` ends."""
        with self._objects.errors():
            background.wait(raise_all=True)

    def _snapshot(self) -> Snapshot:
        """Captures the weights, to find out later whether the end of `fit` has replaced them."""
        if self._stepwise or callbacks.may_replace_weights(self._keras_model, self._loop.callbacks):
            self._cleanup.enter_context(self._loop.keeping_values())
            return take_snapshot(self._loop)
        return {}  # Parameter servers would have to send them all.

    def _snapshot_before_callbacks(self) -> None:
        self._before_callbacks = self._snapshot()

    def _save_returned_weights(self, replaced: Snapshot) -> None:
        """Saves the last step again, with the weights that `fit` returns as the model's own."""
        step, rules = self._progress.step, self._manager.retention
        best = self._manager.ranked()[: rules.best]
        # A checkpoint that is kept for its score keeps the weights that scored.
        is_taken = self._manager.name_for(step) in {record.name for record in best}
        self._save({}, replaced, step + 1 if is_taken else step)

    def abandon(self) -> None:
        """Cleans up after a `fit` that ended in an exception."""
        self._cleanup.close()

    def _on_any_worker(self, due: bool) -> tuple[bool, bool]:
        """Whether any worker has a save due, and whether any has received SIGTERM."""
        flags = self._loop.on_any_worker([due, self._guard.received])
        return flags[0], flags[1]

    def _score(self, logs: Mapping[str, float]) -> tuple[dict[str, float], bool]:
        """The monitored metric, if `logs` has it, and whether it is the best so far."""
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
        maximize = maximizes(name, self._config.mode, self._keras_model)
        self._manager.rank_by(name, maximize)
        sign, best = -1 if maximize else 1, next(iter(self._manager.ranked()), None)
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
        sync_jax_state(self._keras_model)
        self._counter.assign_add(1)
        if replaced is None and self._last_weights:
            replaced = changed_values(self._last_weights, self._loop)
        if replaced:
            options.enable_async = False  # It would copy them first, and `fit` is about to wait.
        extra = values_to_save(
            self._progress, self._loop, self._earlier.fits, self._position(), replaced or {}
        )
        is_finite = self._earlier.divergence.check(self._loop.model, self._loop.non_finite)
        with self._objects.errors():
            state = self._objects.State(self._checkpoint, extra)
            path = self._manager.save(state, options, number or step, step, metrics, is_finite)
        self._saved_step, self._saved_time = step, time.monotonic()
        scores = "".join(f" ({name} {value:.5g})" for name, value in metrics.items())
        self._config.report(f"Step {step}: saving to {path}{scores}.")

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
        self._preempted = self._keras_model.stop_training = True


def _numbers(logs: Logs) -> dict[str, float]:
    values = {name: np.asarray(value) for name, value in (logs or {}).items()}
    return {name: float(v) for name, v in values.items() if not v.shape and v.dtype.kind in "fiub"}
