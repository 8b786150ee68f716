"""The metric that decides which checkpoint is best."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from checkpoint_io.keras.private.layers import direction_of

# For metrics that do not state their direction, as in tf_keras.
_RISING = ("acc", "auc", "precision", "recall", "f1", "fbeta", "iou", "fmeasure")
_FALLING = ("loss", "error", "mae", "mse", "crossentropy")


def maximizes(monitor: str, mode: str, model: Any) -> bool:
    """Whether a larger value is better. "auto" asks the metric, and then goes by its name."""
    if mode != "auto":
        return mode == "max"
    name = monitor.removeprefix("val_")
    for metric in _flatten(model.metrics):
        if metric.name == name and direction_of(metric):
            return direction_of(metric) == "up"
    rising, falling = (any(word in name.lower() for word in words) for words in (_RISING, _FALLING))
    if name.endswith("loss"):
        return False
    if rising == falling:
        raise ValueError(f'Cannot tell which way {monitor!r} improves. Pass mode="min" or "max".')
    return rising


def _flatten(metrics: Any) -> Iterator[Any]:
    for metric in metrics:
        yield metric
        yield from _flatten(getattr(metric, "metrics", ()))
