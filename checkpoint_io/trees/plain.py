"""Python's own values as tensors and back: scalars, and plain lists of them."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from checkpoint_io.arrays import Array
from checkpoint_io.trees.containers import PyTree
from sharding_policies.dtypes import DType

SCALARS = (bool, int, float, complex, str, bytes)
_SEQUENCES = (list, tuple, collections.deque)


def is_sequence(value: PyTree) -> bool:
    """Whether a value is a list, a tuple or a deque whose elements have no names."""
    return isinstance(value, _SEQUENCES) and not hasattr(value, "_fields")


def elements(value: PyTree) -> Iterator[Any]:
    """The elements of nested sequences, in row-major order."""
    for element in value:
        if is_sequence(element):
            yield from elements(element)
        else:
            yield element


def mapped(change: Callable[[Any, Any], Any], like: PyTree, values: Array) -> PyTree:
    """Sequences as in `like`, around `change(element, value)` for an array of the same shape."""
    if not is_sequence(like):
        return change(like, values)
    items = [mapped(change, element, values[n, ...]) for n, element in enumerate(like)]
    return resembling(like, items)


def resembling(like: PyTree, items: list[Any]) -> PyTree:
    """Converts a list to the type of the sequence `like`."""
    if isinstance(like, collections.deque):
        return collections.deque(items, like.maxlen)
    return type(like)(items)


def is_one_tensor(value: PyTree) -> bool:
    """Whether a value is a sequence of numbers or strings that one tensor holds with no loss.

    A tuple is one only if its elements have one type, since otherwise it is a record.
    """
    if not is_sequence(value):
        return False
    kinds = set()
    for element in elements(value):
        if not isinstance(element, (*SCALARS, np.generic)):
            return False
        kinds.add(type(element))
    texts = [issubclass(kind, str | bytes) for kind in kinds]
    if (any(texts) != all(texts) and kinds) or (len(kinds) > 1 and isinstance(value, tuple)):
        return False
    try:
        array = np.array(value, object) if any(texts) else np.asarray(value)
    except (ValueError, TypeError):  # It is ragged, or its dtypes have none in common.
        return False
    if any(texts):
        return not any(map(is_sequence, array.flat))
    if array.dtype.kind in "fc" and any(issubclass(kind, int | np.integer) for kind in kinds):
        if all(issubclass(kind, int | np.integer | np.bool_) for kind in kinds):
            return False  # NumPy makes floats of integers that no one integer dtype holds.
        pairs = zip(elements(value), array.ravel().tolist(), strict=True)
        return all(int(own) == held for own, held in pairs if isinstance(own, int | np.integer))
    return bool(array.dtype != object)


def storable(value: PyTree) -> PyTree:
    """A value for a tensor. An integer that no dtype holds becomes text, in hexadecimal."""
    return hex(value) if isinstance(value, int) and _is_huge(value) else value


def huge_integer(text: bytes) -> int | None:
    """The inverse of `storable`; None for any other text."""
    try:
        number = int(text, 16)
    except ValueError:
        return None
    return number if _is_huge(number) and hex(number).encode() == text else None


def _is_huge(number: int) -> bool:
    return not -(1 << 63) <= number < 1 << 64


def kind_of(dtype: DType) -> str:
    """What a dtype holds, whatever its width: "int", "float", "bool", "complex" or "string"."""
    return next((k for k in ("int", "float", "complex") if k in dtype.name), dtype.name)
