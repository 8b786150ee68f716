"""The values that the end of `fit` may replace. They share buffers, so only changes cost memory."""

from __future__ import annotations

from typing import Any

from checkpoint_io.fit.training_state import replaceable
from checkpoint_io.keras.backends import backend_of

Snapshot = dict[str, Any]


def take(model: Any) -> Snapshot:
    """The present values."""
    variables = replaceable(model)
    return dict(zip(variables, backend_of(model).read(list(variables.values())), strict=True))


def changed(earlier: Snapshot, model: Any) -> Snapshot:
    """The part of a snapshot that the model no longer holds."""
    now, same = take(model) if earlier else {}, backend_of(model).same
    return {
        key: value
        for key, value in earlier.items()
        if key in now and not (value.shape == now[key].shape and same(value, now[key]))
    }


def put_back(earlier: Snapshot, model: Any) -> None:
    """Assigns the values of a snapshot."""
    variables = replaceable(model)
    for key, value in earlier.items():
        variables[key].assign(value)
