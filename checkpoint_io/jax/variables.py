"""Keras variables as values to save and as targets. Dtypes are stored as TensorFlow has them.

JAX has 32 bits where TensorFlow counts in 64, and narrows a variable that asks for 64.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from checkpoint_io.api import frameworks
from checkpoint_io.formats.keras_graph import is_seed
from checkpoint_io.keras.private.variables import let_go, value_of
from checkpoint_io.restore.matching import Matcher
from checkpoint_io.runtime.pages import libc
from checkpoint_io.transfer.targets import Composite, Match, Target
from sharding_policies import dtypes

_SMALL_BYTES = 64 << 10  # Arrays up to this size are read together, and replaced afterwards.


def stored_value(variable: Any, is_counter: bool) -> Any:
    """The array to save. Widening copies it to the host, so one that is sharded stays narrow."""
    array = value_of(variable)
    dtype = "int64" if is_counter and variable.dtype == "int32" else variable.dtype
    is_narrow = dtypes.lookup(dtype).itemsize > array.dtype.itemsize
    return np.asarray(array, dtype) if is_narrow and array.is_fully_replicated else array


def match_variable(matcher: Matcher, key: str, variable: Any, alias: str | None) -> Match | None:
    """Finds a variable's values, which may be stored as wide as TensorFlow has them."""
    array, stored = value_of(variable), matcher.available.get(alias or key)
    wide = {variable.dtype, *["int64"] * (variable.dtype == "int32" and not array.shape)}
    may_cast = is_seed(key) or (stored is not None and stored.dtype.name in wide)
    dtype = dtypes.lookup(array.dtype)
    return matcher.match(key, dtype, array.shape, has_values=True, alias=alias, may_cast=may_cast)


def _return_freed_memory() -> None:
    """glibc keeps what XLA's threads allocated for those threads, so new arrays would add to it."""
    if trim := getattr(libc(), "malloc_trim", None):
        trim(0)


class VariableTarget(Composite):
    """Gives a variable a new array that is laid out as its present one is.

    With `in_place`, the old array goes first, so that the two never take memory together. All
    go at once only if the files have been verified, since a read that fails leaves them zeros.
    """

    def __init__(self, match: Match, variable: Any, in_place: bool, is_verified: bool) -> None:
        array = value_of(variable)
        is_small = array.nbytes <= _SMALL_BYTES
        self._variable, self._lets_go = variable, in_place and not is_small
        self._place = array.sharding if array.committed else None
        self._inner = cast(Any, frameworks.target(match, array))
        self.parts = self._inner.parts
        self.opens_alone = self._inner.opens_alone or not (is_small or (in_place and is_verified))
        self.is_empty = False

    def open(self) -> Sequence[Target]:
        if self._lets_go:
            self.is_empty = True
            let_go(self._variable)
            _return_freed_memory()
        blocks: Sequence[Target] = self._inner.open()
        return blocks

    def close(self) -> None:
        self._inner.close()
        self._variable.assign(self._inner.array)
        self.is_empty = False
        del self._inner

    def fill_with_zeros(self) -> None:
        """For a restore that fails between the old array and the new. It asks no other process."""
        import jax.numpy as jnp

        del self._inner
        variable = self._variable
        variable.assign(jnp.zeros(variable.shape, variable.dtype, device=self._place))
