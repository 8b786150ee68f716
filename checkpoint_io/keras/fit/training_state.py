"""The state beside the model that a resume needs."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from checkpoint_io.api import arrays
from checkpoint_io.errors import CheckpointError, MismatchError
from checkpoint_io.keras.progress import Progress
from checkpoint_io.keras.stored_graph import TRAINING_STATE
from checkpoint_io.restore.rules import RestoreRules
from checkpoint_io.tf.graph.object_graph import Item, variable_items
from checkpoint_io.tf.options import CheckpointOptions
from sharding_policies.errors import printable

_VERSION = 1
_CALLBACK_FIELDS = {
    "EarlyStopping": ("wait", "stopped_epoch", "best", "best_epoch"),
    "ReduceLROnPlateau": ("wait", "cooldown_counter", "best"),
}


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 1 << 63


def _is_number(value: Any) -> bool:
    return isinstance(value, float) or (isinstance(value, int) and abs(value) < 1 << 63)


def _parse(record: Any) -> tuple[Progress, dict[str, dict[str, Any]]]:
    """The progress and the callbacks' state, if a `fit` could have saved them."""
    at, callbacks = Progress(**record["progress"]), record["callbacks"]
    for name in ("epoch", "calls", "batches", "step", "iterator_epoch"):
        if not _is_count(getattr(at, name)):
            raise ValueError(f"{name} is not a count")
    if not at.calls <= at.batches <= at.step:
        raise ValueError("the epoch has more steps than the whole run")
    if not isinstance(at.history, list) or not all(
        _is_count(calls) and _is_count(repeats) for calls, repeats in at.history
    ):
        raise ValueError("the history is not pairs of counts")
    if sum(repeats for _, repeats in at.history) > at.epoch:
        raise ValueError("the history has more epochs than the run")
    if sum(calls * repeats for calls, repeats in at.history) > at.step:
        raise ValueError("the history has more steps than the run")
    if not isinstance(at.stopped, bool):
        raise ValueError("stopped is not true or false")
    if not all(map(_is_number, at.logs.values())):
        raise ValueError("the logs are not numbers")
    for state in callbacks.values():
        for name, value in state.items():
            # A monitored value may be a vector of one element.
            values = value if name == "best" and isinstance(value, list) else [value]
            if value is not None and not all(map(_is_number, values)):
                raise ValueError(f"a callback's {name} is not a number")
    return at, callbacks


def _stateful(callbacks: Sequence[Any]) -> Iterator[tuple[str, Any, Sequence[str]]]:
    """The callbacks whose state is saved, each with a name that is the same in every run."""
    counts: dict[str, int] = {}
    for callback in callbacks:
        for kind in {cls.__name__ for cls in type(callback).__mro__} & _CALLBACK_FIELDS.keys():
            name = f"{kind}:{callback.monitor}"
            counts[name] = counts.get(name, 0) + 1
            yield f"{name}:{counts[name]}", callback, _CALLBACK_FIELDS[kind]


def _metric_variables(model: Any) -> dict[str, Any]:
    return {
        f"{TRAINING_STATE}/metrics/{number}/{position}": variable
        for number, metric in enumerate(model.metrics)
        for position, variable in enumerate(metric.variables)
    }


def items_to_save(progress: Progress, model: Any, callbacks: Sequence[Any]) -> list[Item]:
    """The progress, the running metrics and the other callbacks' state."""
    values: dict[str, Any] = {}
    metrics = _metric_variables(model) if progress.calls else {}
    states = {}
    for name, callback, fields in _stateful(callbacks):
        states[name] = {f: np.asarray(getattr(callback, f, None)).tolist() for f in fields}
        for number, weight in enumerate(getattr(callback, "best_weights", None) or ()):
            values[f"{TRAINING_STATE}/{name}/best_weights/{number}"] = np.asarray(weight)
    record = {"version": _VERSION, "progress": dataclasses.asdict(progress), "callbacks": states}
    values[TRAINING_STATE] = np.array(json.dumps(record).encode(), object)
    items = [item for key, variable in metrics.items() for item in variable_items(key, variable)]
    return items + [Item(key, "", value, None) for key, value in values.items()]


class SavedState:
    """What `items_to_save` saved, read back."""

    def __init__(self, prefix: str, options: CheckpointOptions) -> None:
        self._prefix = printable(prefix)
        rules = RestoreRules(include=f"/{TRAINING_STATE}")
        self._values = arrays.load(
            prefix,
            rules=rules,
            memory_budget=options.memory_budget,
            storage_options=options.storage_options,
        )
        if TRAINING_STATE not in self._values:
            raise MismatchError(
                f"{self._prefix} was not saved by ShardedCheckpoint, so there is no step to resume "
                "at. Use another folder, and load the weights with checkpoint_io.load_weights."
            )
        try:
            record = json.loads(self._values[TRAINING_STATE].item())
            if record["version"] > _VERSION:
                raise CheckpointError(f"A later release wrote {self._prefix}; upgrade Shardwright.")
            self.progress, self._callbacks = _parse(record)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
            raise CheckpointError(
                f"The training state in {self._prefix} is invalid: {printable(cause[:200])}."
            ) from error

    def restore_callbacks(self, callbacks: Sequence[Any]) -> None:
        """Gives the other callbacks their state back. One that is new starts afresh."""
        for name, callback, fields in _stateful(callbacks):
            for field in self._callbacks.get(name, {}).keys() & set(fields):
                setattr(callback, field, self._callbacks[name][field])
            weights: list[Any] = []
            while (key := f"{TRAINING_STATE}/{name}/best_weights/{len(weights)}") in self._values:
                weights.append(self._values.pop(key))
            if weights:
                callback.best_weights = weights

    def restore_metrics(self, model: Any) -> bool:
        """Puts the running metrics back, unless they are not those that were saved."""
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
