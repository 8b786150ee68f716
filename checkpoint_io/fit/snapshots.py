"""The values that the end of `fit` may replace. They share buffers, so only changes cost memory."""

from __future__ import annotations

from typing import Any

from checkpoint_io.fit.private.fit_loop import FitLoop
from checkpoint_io.fit.training_state import replaceable

Snapshot = dict[str, Any]


def take(loop: FitLoop) -> Snapshot:
    """The present values."""
    variables = replaceable(loop.model)
    return dict(zip(variables, loop.read(list(variables.values())), strict=True))


def changed(earlier: Snapshot, loop: FitLoop) -> Snapshot:
    """The part of a snapshot that the model no longer holds."""
    now = take(loop) if earlier else {}
    return {
        key: value
        for key, value in earlier.items()
        if key in now and not (value.shape == now[key].shape and loop.are_equal(value, now[key]))
    }


def put_back(earlier: Snapshot, model: Any) -> None:
    """Assigns the values of a snapshot."""
    variables = replaceable(model)
    for key, value in earlier.items():
        variables[key].assign(value)
