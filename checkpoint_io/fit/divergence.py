"""Tells weights that training has ruined from weights that are infinite by design."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from checkpoint_io.fit.private.fit_loop import FitLoop
from sharding_policies import log

NAN, ABOVE, BELOW = "NaN", "infinity", "-infinity"
WITH_INFINITY = ("float16", "bfloat16", "float32", "float64")


def odd_in_array(values: Any) -> set[str]:
    """Those in a flat array, where NaN may hide the others.

    It makes no array of the same size, and for sound weights reads them once.
    """
    with np.errstate(all="ignore"):
        if not values.size or (values.itemsize > 2 and math.isfinite(np.dot(values, values))):
            return set()
    # As integers, the floats of one sign are in order of size, with infinity and then NaN last.
    signed, unsigned = (f"{kind}{values.itemsize}" for kind in "iu")
    infinity = int(np.array(math.inf, values.dtype).view(signed))
    sizes = {
        ABOVE: int(values.view(signed).max()),
        BELOW: int(values.view(unsigned).max()) - (1 << 8 * values.itemsize - 1),
    }
    return {NAN if size > infinity else kind for kind, size in sizes.items() if size >= infinity}


class DivergenceCheck:
    """Knows which weights of a model were not finite before training touched them."""

    def __init__(self) -> None:
        self._by_design: dict[int, set[str]] | None = None

    def learn(self, loop: FitLoop) -> None:
        """Takes the present weights as sound, the first time that there are any."""
        model = loop.model
        if self._by_design is not None or not (model.built or _has_weights(model)):
            return
        weights, trained = model.weights, set(map(id, model.trainable_weights))
        self._by_design = {}
        for weight, find in zip(weights, loop.non_finite(weights), strict=True):
            found = find()
            # A mask may hide more as training goes on. A trained weight has no use for NaN.
            is_trained = id(weight) in trained
            self._by_design[id(weight)] = found - {NAN} if is_trained else found | {BELOW}

    def check(self, loop: FitLoop) -> Callable[[], bool]:
        """Takes the present weights. The result says, once and on any thread, if they are sound."""
        weights, allowed = loop.model.weights, self._by_design or {}
        pending = list(zip(weights, loop.non_finite(weights), strict=True))[::-1]

        def is_finite() -> bool:
            while pending:
                weight, find = pending.pop()
                if odd := find() - allowed.get(id(weight), set()):
                    pending.clear()
                    name = getattr(weight, "path", weight.name)
                    log.warning("TRAINING HAS BLOWN UP: %s holds %s.", name, max(odd))
                    return False
            return True

        return is_finite


def _has_weights(model: Any) -> bool:
    """A model whose step calls only its parts never counts as built."""
    try:
        return bool(model.weights) and all(layer.built for layer in model.layers)
    except ValueError:  # tf_keras refuses to list weights that are yet to be made.
        return False
