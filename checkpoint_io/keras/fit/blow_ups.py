"""Tells weights that training has ruined from weights that are infinite by design."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from absl import logging

from checkpoint_io.keras.fit import snapshots
from checkpoint_io.tf.variables import tensors
from sharding_policies.errors import printable

_NAN, _ABOVE, _BELOW = "NaN", "infinity", "-infinity"
_WITH_INFINITY = (tf.float16, tf.bfloat16, tf.float32, tf.float64)


class Watch:
    """Knows which weights of a model were not finite before training touched them."""

    def __init__(self) -> None:
        self._by_design: dict[int, set[str]] | None = None

    def learn(self, model: Any) -> None:
        """Takes the present weights as sound, the first time that there are any."""
        if self._by_design is not None or not (model.built or _has_weights(model)):
            return
        weights, trained = model.weights, set(map(id, model.trainable_weights))
        self._by_design = {}
        for weight, value in zip(weights, snapshots.read(weights), strict=True):
            found = _odd_values(value)
            # A mask may hide more as training goes on. A trained weight has no use for NaN.
            is_trained = id(weight) in trained
            self._by_design[id(weight)] = found - {_NAN} if is_trained else found | {_BELOW}

    def check(self, model: Any) -> Callable[[], bool]:
        """Takes the present weights. The result says, once and on any thread, if they are sound."""
        weights, allowed = model.weights, self._by_design or {}
        pending = list(zip(weights, snapshots.read(weights), strict=True))[::-1]

        def is_finite() -> bool:
            while pending:
                weight, value = pending.pop()
                if odd := _odd_values(value) - allowed.get(id(weight), set()):
                    pending.clear()
                    name = printable(getattr(weight, "path", weight.name))
                    logging.warning("TRAINING HAS BLOWN UP: %s holds %s.", name, max(odd))
                    return False
            return True

        return is_finite


def _has_weights(model: Any) -> bool:
    """A model whose step calls only its parts never counts as built."""
    try:
        return bool(model.weights) and all(layer.built for layer in model.layers)
    except ValueError:  # tf_keras refuses to list weights that are yet to be made.
        return False


def _odd_values(tensor: Any) -> set[str]:
    """The kinds of value in a tensor that are not finite. NaN may hide the others."""
    if tensor.dtype not in _WITH_INFINITY:
        return set()
    if snapshots.is_on_host(tensor):
        return _odd_in_array(tensors.to_array(tensor).reshape(-1))
    with tf.device(tensor.device):
        if math.isfinite(tf.reduce_sum(tensor)):
            return set()
        tests = {_NAN: tf.math.is_nan, _ABOVE: lambda t: t == math.inf}
        tests[_BELOW] = lambda t: t == -math.inf
        return {kind for kind, test in tests.items() if tf.reduce_any(test(tensor))}


def _odd_in_array(values: Any) -> set[str]:
    """It makes no array of the same size, and for sound weights reads them once."""
    with np.errstate(all="ignore"):
        if not values.size or (values.itemsize > 2 and math.isfinite(np.dot(values, values))):
            return set()
    # As integers, the floats of one sign are in order of size, with infinity and then NaN last.
    signed, unsigned = (f"{kind}{values.itemsize}" for kind in "iu")
    infinity = int(np.array(math.inf, values.dtype).view(signed))
    sizes = {
        _ABOVE: int(values.view(signed).max()),
        _BELOW: int(values.view(unsigned).max()) - (1 << 8 * values.itemsize - 1),
    }
    return {_NAN if size > infinity else kind for kind, size in sizes.items() if size >= infinity}
