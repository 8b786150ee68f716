"""Finds the kinds of value that are not finite."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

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
