"""Where a `fit` starts: afresh, from the live model, from a checkpoint, or not at all."""

from __future__ import annotations

import copy
import dataclasses
import os
import weakref
from collections.abc import Callable

import numpy as np

from checkpoint_io.api.frameworks import objects_for
from checkpoint_io.api.weights import load_weights
from checkpoint_io.arrays import Array
from checkpoint_io.errors import CorruptCheckpointError
from checkpoint_io.fit import input_changes
from checkpoint_io.fit.config import Config
from checkpoint_io.fit.divergence import DivergenceCheck
from checkpoint_io.fit.private.fit_loop import FitLoop
from checkpoint_io.fit.progress import Fit, Input, Progress
from checkpoint_io.fit.training_state import SavedState
from checkpoint_io.fit.types import Callback, Model, Optimizer
from checkpoint_io.keras.objects import AnyCheckpoint
from checkpoint_io.keras.private.layers import inherits_from
from checkpoint_io.keras.types import Variable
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
    latest: Record | None  # The folder's latest checkpoint.
    epochs: int
    trained: frozenset[int]  # The ids of the trainable weights.
    optimizer: Callable[[], Optimizer]  # A weak reference.


@dataclasses.dataclass
class EarlierFits:
    """What this process remembers of a model's `fit` calls on one folder.

    It holds no reference to the model, which it must not keep alive.
    """

    fits: list[Fit] = dataclasses.field(default_factory=list)
    ending: Ending | None = None  # None if the folder is ahead of the model.
    is_unfinished: bool = False  # Whether a `fit` has begun since `ending`.
    divergence: DivergenceCheck = dataclasses.field(default_factory=DivergenceCheck)


_by_model: weakref.WeakKeyDictionary[Model, dict[str, EarlierFits]] = weakref.WeakKeyDictionary()


def _earlier_fits_of(model: Model, directory: str, afresh: bool) -> EarlierFits:
    """A model's earlier `fit` calls on a folder, by whichever path. `afresh` forgets them."""
    folder = directory.rstrip("/") if scheme_of(directory) else os.path.realpath(directory)
    by_folder = _by_model.setdefault(model, {})
    if afresh or folder not in by_folder:
        by_folder[folder] = EarlierFits()
    return by_folder[folder]


class Start:
    """The start of one `fit`. Its constructor moves the model, callbacks and loop to that point.

    Attributes:
        progress: Where training continues.
        earlier: The model's earlier `fit` calls on this folder.
        trains_nothing: Whether this `fit` has no step left.
        has_returned_weights: Whether, besides, the model is already as `fit` must return it.
    """

    def __init__(
        self,
        config: Config,
        loop: FitLoop,
        manager: Manager,
        checkpoint: AnyCheckpoint,
        epochs: int,
    ) -> None:
        self._config, self._loop, self._manager = config, loop, manager
        self._checkpoint, self._model, self._epochs = checkpoint, loop.model, epochs
        self._objects = objects_for(loop.model)
        self.progress = Progress()
        self.trains_nothing = self.has_returned_weights = self._is_built = False
        self._completed: Fit | None = None  # This call, if the run is in a later one already.
        self._mid_epoch: tuple[SavedState, list[tuple[Variable, Array]]] | None = None
        afresh = not config.resume or manager.latest is None
        self.earlier = earlier = _earlier_fits_of(self._model, config.directory, afresh)
        if not config.resume:
            manager.start_afresh()
        elif earlier.ending and self._is_model_current(earlier.ending):
            self._continue_from(earlier.ending)
        else:
            self._resume()
        earlier.is_unfinished, earlier.divergence = True, DivergenceCheck()
        earlier.divergence.set_baseline(loop.model, loop.non_finite)

    def undo_epoch_begin(self) -> None:
        """Restores the metrics and learning rates that beginning a resumed epoch has reset."""
        if self._mid_epoch is None:
            return
        (state, rates), self._mid_epoch = self._mid_epoch, None
        for rate, value in rates:
            rate.assign(value)
        state.restore_own(self._loop.callbacks)
        if self.progress.calls and not state.restore_metrics(self._model):
            log.warning("The metrics have changed, so this epoch's start again from here.")

    def finish(self) -> None:
        """Remembers that the `fit` has ended normally."""
        earlier, optimizer = self.earlier, self._model.optimizer
        earlier.fits.append(self._completed or self._as_fit())
        earlier.is_unfinished, earlier.ending = False, None
        if self._completed is None:
            earlier.ending = Ending(
                self.progress,
                self._loop.input(),
                self._latest_record(),
                self._epochs,
                self._trainable_ids(),
                (lambda: None) if optimizer is None else weakref.ref(optimizer),
            )

    def _latest_record(self) -> Record | None:
        return latest.record if (latest := self._manager.latest) else None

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
        return Fit(self._call_key(), copy.deepcopy(self.progress.history), epochs, logs)

    def _histories(self) -> list[Callback]:
        return [callback for callback in self._loop.callbacks if inherits_from(callback, "History")]

    def _call_key(self) -> list[int]:
        return [self._epochs, len(self._trainable_ids())]

    def _trainable_ids(self) -> frozenset[int]:
        return frozenset(map(id, self._model.trainable_weights))

    def _is_model_current(self, ending: Ending) -> bool:
        """Whether the model is at least as new as the run, so that no checkpoint may replace it."""
        latest, seen = self._latest_record(), ending.latest
        if latest is None or seen is None or latest.key != seen.key:
            return False
        if self.earlier.is_unfinished and ending.optimizer() is self._model.optimizer:
            return False
        if latest.finite or self.earlier.divergence.check(self._model, self._loop.non_finite)():
            return True
        del self.earlier.fits[-1:]  # This call takes the place of the one that diverged.
        self.earlier.ending = None
        return False

    def _continue_from(self, ending: Ending) -> None:
        loop, config = self._loop, self._config
        progress = self.progress = copy.deepcopy(ending.progress)
        if loop.initial_epoch or ending.trained != self._trainable_ids():  # A phase of its own.
            progress.epoch, progress.stopped = loop.initial_epoch, False
        elif (progress.stopped and self._epochs <= ending.epochs) or progress.epoch >= self._epochs:
            self._warn_finished()
        else:
            is_same = not progress.stopped and ending.optimizer() is self._model.optimizer
            state, progress.stopped = None, False
            if is_same and (latest := self._manager.latest):
                path = self._manager.prefix_of(latest)
                with self._objects.errors():
                    state = SavedState(open_bundle(path, settings_of(config.options)))
                state.restore_built_in(
                    [c for c in loop.callbacks if not inherits_from(c, "SwapEMAWeights")]
                )
            if ending.input.steps_per_epoch and ending.input == loop.input():
                loop.seek(progress, config.replay_input, self._position(state))
                return
        progress.forget_input()
        if progress.stopped or progress.epoch >= self._epochs:
            self.trains_nothing = self.has_returned_weights = True
            loop.skip([], self._epochs, draw=False)
        else:
            loop.seek(progress, replay_input=False)

    def _resume(self) -> None:
        loop, config = self._loop, self._config
        with self._objects.errors():
            teams = self._objects.State(self._checkpoint).teams(config.options.cluster_timeout)
            path = self._manager.restore(self._restore, teams)
        if path is None:
            return
        saved, progress = self._saved, self.progress
        del self._saved  # It holds arrays, which only a resume within an epoch needs any longer.
        if self._completed is not None:
            config.report(f"This fit is done: {path} is from a later one.")
            self.trains_nothing = self.has_returned_weights = True
            for history in self._histories():  # The script may take its next epoch from there.
                history.epoch = list(self._completed.epochs)
                history.history = copy.deepcopy(self._completed.logs)
            draw = config.replay_input and not config.save_iterator
            loop.skip(self._completed.history, self._epochs, draw)
            return
        saved.restore_built_in(loop.callbacks)
        saved.restore_own(loop.callbacks)
        if self.trains_nothing:
            self._warn_finished()
            self.has_returned_weights = saved.has_returned_weights
            loop.skip(progress.history, self._epochs, draw=False)
            return
        if progress.stopped:
            progress.stopped = False
            for stopper in (c for c in loop.callbacks if inherits_from(c, "EarlyStopping")):
                stopper.wait = stopper.stopped_epoch = 0
        if progress.calls:
            optimizers = getattr(self._model.optimizer, "optimizers", [self._model.optimizer])
            rates: list[Variable] = [getattr(each, "learning_rate", None) for each in optimizers]
            self._mid_epoch = saved, [(r, r.numpy()) for r in rates if hasattr(r, "assign")]
        position = self._position(saved)
        if saved.input and input_changes.differences(saved.input, loop.input()):
            input_changes.carry_over(progress, saved.input, loop.input())
            position = None
        config.report(f"Resuming from {path}: step {progress.step}, in epoch {progress.epoch + 1}.")
        loop.seek(progress, config.replay_input, position)

    def _position(self, state: SavedState | None) -> bytes | None:
        return state.position if state and self._config.save_iterator else None

    def _restore(self, path: str) -> None:
        options, loop = self._config.options, self._loop
        reader = open_bundle(path, settings_of(options))
        record = Record.from_json(reader.header.record) if reader.header.record else None
        if record is not None and not record.finite:
            raise CorruptCheckpointError(
                f"Training had diverged by step {record.step}: the weights hold NaN or infinity. "
                "The learning rate is restored with the weights, so lower it from a callback."
            )
        self._saved = saved = SavedState(reader)
        self.progress = progress = saved.progress
        if not self._is_built:
            loop.build()
            self._is_built = True
        number = len(self.earlier.fits)
        is_completed = number < len(saved.fits) and saved.fits[number].call == self._call_key()
        self._completed = saved.fits[number] if is_completed else None
        if self._completed is not None:
            load_weights(self._model, path, options=options)
            return
        restore(self._objects.State(self._checkpoint, complete=True), reader, options)
        stays_stopped = progress.stopped and loop.initial_epoch < progress.epoch
        self.trains_nothing = stays_stopped or progress.epoch >= self._epochs
        if not self.trains_nothing:
            saved.restore_training_weights(self._model, options.in_place)

    def _warn_finished(self) -> None:
        progress = self.progress
        how = "was stopped by a callback" if progress.stopped else "has finished"
        first = f"initial_epoch={progress.epoch} and " if progress.stopped else ""
        log.warning(
            "fit trains nothing: the run in %s %s after %d epochs. To train on, pass %smore than "
            "%d epochs. To start afresh, use another folder.",
            *(self._config.directory, how, progress.epoch, first, progress.epoch),
        )
