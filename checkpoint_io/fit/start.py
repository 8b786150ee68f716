"""Where a `fit` starts: afresh, from the live model, from a checkpoint, or not at all."""

from __future__ import annotations

import copy
import dataclasses
import os
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from checkpoint_io.api.frameworks import objects_for
from checkpoint_io.api.weights import load_weights
from checkpoint_io.errors import CorruptCheckpointError
from checkpoint_io.fit import input_changes
from checkpoint_io.fit.config import Config
from checkpoint_io.fit.divergence import DivergenceCheck
from checkpoint_io.fit.private.fit_loop import FitLoop
from checkpoint_io.fit.progress import Fit, Input, Progress
from checkpoint_io.fit.training_state import SavedState
from checkpoint_io.keras.private.layers import inherits_from
from checkpoint_io.manager.finding import open_bundle
from checkpoint_io.manager.manager import Manager
from checkpoint_io.manager.records import Record
from checkpoint_io.options import settings_of
from checkpoint_io.restore.job import restore
from checkpoint_io.storage import scheme_of
from sharding_policies import log


@dataclasses.dataclass(frozen=True)
class Ending:
    """How a `fit` left the model and the folder."""

    progress: Progress
    input: Input
    latest: Record | None  # The folder's.
    epochs: int
    trained: frozenset[int]  # The ids of the trainable weights.
    optimizer: Callable[[], Any]


@dataclasses.dataclass
class Run:
    """It holds no reference to the model, which it must not keep alive."""

    fits: list[Fit] = dataclasses.field(default_factory=list)
    ending: Ending | None = None  # None if the folder is ahead of the model.
    is_unfinished: bool = False  # Whether a `fit` has begun since then.
    watch: DivergenceCheck = dataclasses.field(default_factory=DivergenceCheck)


_runs: weakref.WeakKeyDictionary[Any, dict[str, Run]] = weakref.WeakKeyDictionary()


def run_of(model: Any, directory: str, afresh: bool) -> Run:
    """The run of this model in this folder, however the folder is spelled."""
    folder = directory.rstrip("/") if scheme_of(directory) else os.path.realpath(directory)
    runs = _runs.setdefault(model, {})
    if afresh or folder not in runs:
        runs[folder] = Run()
    return runs[folder]


class Start:
    """Making one puts the model, the callbacks and the loop where training goes on.

    Attributes:
        progress: Where that is.
        is_idle: Whether there is nothing to train.
        has_returned_weights: Whether, besides, the model is already as `fit` must return it.
    """

    def __init__(
        self, config: Config, loop: FitLoop, manager: Manager, checkpoint: Any, epochs: int
    ) -> None:
        self._config, self._loop, self._manager = config, loop, manager
        self._checkpoint, self._model, self._epochs = checkpoint, loop.model, epochs
        self._objects = objects_for(loop.model)
        self.progress = Progress()
        self.is_idle = self.has_returned_weights = self._is_built = False
        self._passed: Fit | None = None  # This very call, if the run has gone on to a later one.
        self._mid_epoch: tuple[SavedState, list[tuple[Any, Any]]] | None = None
        afresh = not config.resume or manager.latest is None
        self.run = run = run_of(self._model, config.directory, afresh)
        if not config.resume:
            manager.start_afresh()
        elif run.ending and self._is_live(run.ending):
            self._go_on(run.ending)
        else:
            self._resume()
        run.is_unfinished, run.watch = True, DivergenceCheck()
        run.watch.learn(loop)

    def undo_epoch_begin(self) -> None:
        """An epoch that begins a second time resets the metrics and reruns any scheduler."""
        if self._mid_epoch is None:
            return
        (state, rates), self._mid_epoch = self._mid_epoch, None
        for rate, value in rates:
            rate.assign(value)
        state.restore_own(self._loop.callbacks)
        if self.progress.calls and not state.restore_metrics(self._model):
            log.warning("The metrics have changed, so this epoch's start again from here.")

    def finish(self) -> None:
        """Notes that the `fit` has ended normally."""
        run, optimizer = self.run, self._model.optimizer
        run.fits.append(self._passed or self._as_fit())
        run.is_unfinished, run.ending = False, None
        if self._passed is None:
            run.ending = Ending(
                self.progress,
                self._loop.input(),
                self._manager.latest_record,
                self._epochs,
                self._trained(),
                (lambda: None) if optimizer is None else weakref.ref(optimizer),
            )

    def _as_fit(self) -> Fit:
        epochs, logs = [], {}
        for history in self._histories():
            epochs = [int(epoch) for epoch in history.epoch]
            arrays = {
                name: np.asarray(v)
                for name, v in history.history.items()
                if all(map(np.isscalar, v))
            }
            logs = {
                name: a.astype(float).tolist()
                for name, a in arrays.items()
                if a.dtype.kind in "fiu"
            }
        return Fit(self._call(), copy.deepcopy(self.progress.history), epochs, logs)

    def _histories(self) -> list[Any]:
        return [callback for callback in self._loop.callbacks if inherits_from(callback, "History")]

    def _call(self) -> list[int]:
        return [self._epochs, len(self._trained())]

    def _trained(self) -> frozenset[int]:
        return frozenset(map(id, self._model.trainable_weights))

    def _is_live(self, ending: Ending) -> bool:
        """Whether the model is the newest thing in the run, and so no checkpoint may replace it."""
        latest, seen = self._manager.latest_record, ending.latest
        if latest is None or seen is None or not latest.is_same_save(seen):
            return False
        if self.run.is_unfinished and ending.optimizer() is self._model.optimizer:
            return False
        if latest.finite or self.run.watch.check(self._loop)():
            return True
        del self.run.fits[-1:]  # This call takes the place of the one that blew up.
        self.run.ending = None
        return False

    def _go_on(self, ending: Ending) -> None:
        loop, config = self._loop, self._config
        at = self.progress = copy.deepcopy(ending.progress)
        if loop.initial_epoch or ending.trained != self._trained():  # A phase of its own.
            at.epoch, at.stopped = loop.initial_epoch, False
        elif (at.stopped and self._epochs <= ending.epochs) or at.epoch >= self._epochs:
            self._say_finished()
        else:
            is_same = not at.stopped and ending.optimizer() is self._model.optimizer
            state, at.stopped = None, False
            if is_same and (path := self._manager.latest):
                with self._objects.errors():
                    state = SavedState(open_bundle(path, settings_of(config.options)))
                state.restore_built_in(
                    [c for c in loop.callbacks if not inherits_from(c, "SwapEMAWeights")]
                )
            if ending.input.steps_per_epoch and ending.input == loop.input():
                loop.seek(at, config.replay_input, self._position(state))
                return
        at.forget_input()
        if at.stopped or at.epoch >= self._epochs:
            self.is_idle = self.has_returned_weights = True
            loop.skip([], self._epochs, draw=False)
        else:
            loop.seek(at, replay_input=False)

    def _resume(self) -> None:
        loop, config = self._loop, self._config
        with self._objects.errors():
            teams = self._objects.State(self._checkpoint).teams(config.options.cluster_timeout)
            path = self._manager.restore(self._restore, teams)
        if path is None:
            return
        saved, at = self._saved, self.progress
        del self._saved  # It holds arrays, which only a resume within an epoch needs any longer.
        if self._passed is not None:
            config.say(f"This fit is done: {path} is from a later one.")
            self.is_idle = self.has_returned_weights = True
            for history in self._histories():  # The script may take its next epoch from there.
                history.epoch = list(self._passed.epochs)
                history.history = copy.deepcopy(self._passed.logs)
            draw = config.replay_input and not config.save_iterator
            loop.skip(self._passed.history, self._epochs, draw)
            return
        saved.restore_built_in(loop.callbacks)
        saved.restore_own(loop.callbacks)
        if self.is_idle:
            self._say_finished()
            self.has_returned_weights = saved.has_returned_weights
            loop.skip(at.history, self._epochs, draw=False)
            return
        if at.stopped:
            at.stopped = False
            for stopper in (c for c in loop.callbacks if inherits_from(c, "EarlyStopping")):
                stopper.wait = stopper.stopped_epoch = 0
        if at.calls:
            optimizers = getattr(self._model.optimizer, "optimizers", [self._model.optimizer])
            rates: list[Any] = [getattr(each, "learning_rate", None) for each in optimizers]
            self._mid_epoch = saved, [(r, r.numpy()) for r in rates if hasattr(r, "assign")]
        position = self._position(saved)
        if saved.input and input_changes.differences(saved.input, loop.input()):
            input_changes.carry_over(at, saved.input, loop.input())
            position = None
        config.say(f"Resuming from {path}: step {at.step}, in epoch {at.epoch + 1}.")
        loop.seek(at, config.replay_input, position)

    def _position(self, state: SavedState | None) -> bytes | None:
        return state.position if state and self._config.save_iterator else None

    def _restore(self, path: str) -> None:
        options, loop = self._config.options, self._loop
        reader = open_bundle(path, settings_of(options))
        record = Record.from_json(reader.header.record) if reader.header.record else None
        if record is not None and not record.finite:
            raise CorruptCheckpointError(
                f"Training had blown up by step {record.step}: the weights hold NaN or infinity. "
                "The learning rate is restored with the weights, so lower it from a callback."
            )
        self._saved = saved = SavedState(reader)
        self.progress = at = saved.progress
        if not self._is_built:
            loop.build()
            self._is_built = True
        number = len(self.run.fits)
        self._passed = next((f for f in saved.fits[number:][:1] if f.call == self._call()), None)
        if self._passed is not None:
            load_weights(self._model, path, options=options)
            return
        restore(self._objects.State(self._checkpoint, complete=True), reader, options)
        stays_stopped = at.stopped and loop.initial_epoch < at.epoch
        self.is_idle = stays_stopped or at.epoch >= self._epochs
        if not self.is_idle:
            saved.restore_training_weights(self._model, options.in_place)

    def _say_finished(self) -> None:
        at = self.progress
        how = "was stopped by a callback" if at.stopped else "has finished"
        first = f"initial_epoch={at.epoch} and " if at.stopped else ""
        log.warning(
            "fit trains nothing: the run in %s %s after %d epochs. To train on, pass %smore than "
            "%d epochs. To start afresh, use another folder.",
            *(self._config.directory, how, at.epoch, first, at.epoch),
        )
