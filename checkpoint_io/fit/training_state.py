"""The state beside the model that a resume needs, and snapshots of the weights."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from checkpoint_io.api.frameworks import objects_for
from checkpoint_io.arrays import Array
from checkpoint_io.errors import CheckpointError, MismatchError
from checkpoint_io.fit import callback_states
from checkpoint_io.fit.private.callbacks import optimizer_variables, weights_in_order
from checkpoint_io.fit.private.fit_loop import FitLoop
from checkpoint_io.fit.progress import Count, Fit, Input, Number, Progress
from checkpoint_io.fit.types import Callback, Model
from checkpoint_io.formats.keras_graph import TRAINING_STATE
from checkpoint_io.keras.types import Variable
from checkpoint_io.options import CheckpointOptions
from checkpoint_io.restore.filling import fill_new
from checkpoint_io.restore.job import restore
from checkpoint_io.restore.reader import Reader
from checkpoint_io.transfer.targets import Match, NewArray
from sharding_policies import log

_VERSION = 2
_POSITION = f"{TRAINING_STATE}/iterator"
_REPLACED = f"{TRAINING_STATE}/replaced/"

# The values that the end of `fit` may replace. They share buffers, so only changes cost memory.
Snapshot = dict[str, Array]


class _Versioned(msgspec.Struct):
    """The part of the stored JSON that every version has."""

    version: int


class _StoredState(_Versioned, kw_only=True):
    """The JSON under the key `TRAINING_STATE`. Version 1 may lack the fields with defaults."""

    # Two fields of `Progress`, which are stored beside the others.
    drawn: Count | msgspec.UnsetType = msgspec.UNSET
    recounted: bool = False
    progress: Progress
    input: Input | msgspec.UnsetType = msgspec.UNSET
    fits: Sequence[Fit] = ()
    callbacks: dict[str, dict[str, bool | Number | list[bool | Number] | None]]  # Keras's.
    own: dict[str, Any] = msgspec.field(default_factory=dict)  # The user's callbacks.

    def to_json(self) -> str:
        """The text to store."""
        fields = msgspec.to_builtins(self)
        del fields["progress"]["drawn"], fields["progress"]["recounted"]
        return json.dumps(fields)

    @classmethod
    def from_fields(cls, fields: object) -> _StoredState:
        """Reads parsed JSON, and refuses a state that no `fit` could have saved."""
        stored = msgspec.convert(fields, cls)
        progress = stored.progress
        progress.drawn = progress.step if stored.drawn is msgspec.UNSET else stored.drawn
        progress.recounted = stored.recounted
        steps = math.inf if progress.recounted else progress.step
        if not progress.calls <= progress.batches <= steps or progress.drawn > steps:
            raise ValueError("the epoch has more steps than the whole run")
        if sum(calls * repeats for calls, repeats in progress.history) > steps:
            raise ValueError("the history has more steps than the run")
        if sum(repeats for _, repeats in progress.history) > progress.epoch:
            raise ValueError("the history has more epochs than the run")
        for state in stored.callbacks.values():
            for name, value in state.items():
                # Only a monitored value may be a vector, of one element.
                if isinstance(value, list) and name != "best":
                    raise ValueError(f"a callback's {name} is not a number")
        return stored


def _metric_variables(model: Model) -> dict[str, Variable]:
    return {
        f"{TRAINING_STATE}/metrics/{number}/{position}": variable
        for number, metric in enumerate(model.metrics)
        for position, variable in enumerate(metric.variables)
    }


def _replaceable(model: Model) -> dict[str, Variable]:
    """The variables that the end of `fit` may overwrite, by the key for their earlier values."""
    groups = {"weights": weights_in_order(model), "optimizer": optimizer_variables(model)}
    return {
        f"{_REPLACED}{group}/{number}_of_{len(variables)}": variable
        for group, variables in groups.items()
        for number, variable in enumerate(variables)
    }


def take_snapshot(loop: FitLoop) -> Snapshot:
    """The current values of the variables that the end of `fit` may overwrite."""
    variables = _replaceable(loop.model)
    return dict(zip(variables, loop.read(list(variables.values())), strict=True))


def changed_values(earlier: Snapshot, loop: FitLoop) -> Snapshot:
    """The part of a snapshot that the model no longer holds."""
    now = take_snapshot(loop) if earlier else {}
    return {
        key: value
        for key, value in earlier.items()
        if key in now and not (value.shape == now[key].shape and loop.are_equal(value, now[key]))
    }


def put_back(earlier: Snapshot, model: Model) -> None:
    """Assigns the values of a snapshot."""
    variables = _replaceable(model)
    for key, value in earlier.items():
        variables[key].assign(value)


def values_to_save(
    progress: Progress,
    loop: FitLoop,
    fits: Sequence[Fit],
    position: bytes | None,
    replaced: Snapshot,
) -> dict[str, Array]:
    """The training state by key: progress, metrics, callbacks, position and replaced values."""
    values: dict[str, Array] = dict(replaced)
    metrics = _metric_variables(loop.model) if progress.calls else {}
    stored = _StoredState(
        _VERSION,
        drawn=progress.drawn,
        recounted=progress.recounted,
        progress=progress,
        input=loop.input(),
        fits=fits,
        callbacks=callback_states.built_in(loop.callbacks, values),
        own=callback_states.own(loop.callbacks, values),
    )
    values[TRAINING_STATE] = np.array(stored.to_json().encode(), object)
    if position is not None:
        values[_POSITION] = np.array(position, object)
    return metrics | values


class SavedState:
    """A checkpoint's training state, read and validated. The inverse of `values_to_save`."""

    def __init__(self, reader: Reader) -> None:
        self._reader, self._prefix = reader, reader.prefix
        self._replaced = {k: t for k, t in reader.tensors.items() if k.startswith(_REPLACED)}
        self.has_returned_weights = bool(self._replaced)
        targets = {
            key: NewArray(match := Match.as_stored(tensor), match.box)
            for key, tensor in reader.tensors.items()
            if key.startswith(TRAINING_STATE) and key not in self._replaced
        }
        fill_new(reader, list(targets.values()))
        self._values = {key: target.array for key, target in targets.items()}
        if TRAINING_STATE not in self._values:
            raise MismatchError(
                f"{self._prefix} was not saved by ShardedCheckpoint, so there is no step to resume "
                "at. Use another folder, and load the weights with checkpoint_io.load_weights."
            )
        try:
            fields = json.loads(self._values[TRAINING_STATE].item())
            if msgspec.convert(fields, _Versioned).version > _VERSION:
                raise CheckpointError(f"A later release wrote {self._prefix}; upgrade Shardwright.")
            stored = _StoredState.from_fields(fields)
            self.progress, self.fits = stored.progress, stored.fits
            self.input = None if stored.input is msgspec.UNSET else stored.input
            self._callbacks, self._own = stored.callbacks, stored.own
            for state in self._own.values():
                callback_states.decode(state, self._values)
            self.position = self._values[_POSITION].item() if _POSITION in self._values else None
            if not isinstance(self.position, bytes | None):
                raise ValueError("the input's position is not a string")
        except (ValueError, TypeError, KeyError, RecursionError, msgspec.ValidationError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
            raise CheckpointError(
                f"The training state in {self._prefix} is invalid: {cause[:200]}."
            ) from error

    def restore_built_in(self, callbacks: Sequence[Callback]) -> None:
        """Gives Keras's callbacks their state back. A new callback starts afresh."""
        callback_states.restore_built_in(callbacks, self._callbacks, self._values)

    def restore_own(self, callbacks: Sequence[Callback]) -> None:
        """Gives the user's callbacks their state back."""
        callback_states.restore_own(callbacks, self._own, self._values)

    def restore_training_weights(self, model: Model, in_place: bool) -> None:
        """Undoes what the end of `fit` did to the weights."""
        variables = {k: v for k, v in _replaceable(model).items() if k in self._replaced}
        stored = {
            k: t.shape for k, t in self._replaced.items() if k in variables or "/weights/" in k
        }
        if stored != {key: tuple(variable.shape) for key, variable in variables.items()}:
            log.warning("The model has changed, so it goes on from the weights fit returned.")
        elif variables:
            state = objects_for(model).State(None, variables)
            restore(state, self._reader, CheckpointOptions(in_place=in_place))

    def restore_metrics(self, model: Model) -> bool:
        """Restores the running metrics. Returns False if they differ from the saved ones."""
        variables = _metric_variables(model)
        saved = {
            k: v.shape
            for k, v in self._values.items()
            if k.startswith(f"{TRAINING_STATE}/metrics/")
        }
        if saved != {key: tuple(variable.shape) for key, variable in variables.items()}:
            return False
        for key, variable in variables.items():
            variable.assign(self._values[key])
        return True
