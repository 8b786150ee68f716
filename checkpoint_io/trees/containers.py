"""Opens one container of a tree: its children, their names, and how to make another like it."""

from __future__ import annotations

import collections
import copy
import dataclasses
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import optree

from checkpoint_io.arrays import is_jax, is_tensorflow

PyTree: TypeAlias = Any  # A leaf, or any nesting of containers of leaves.


class Container(NamedTuple):
    """One container of a tree, taken apart."""

    names: Sequence[Any] | None  # None for a wrapper, whose one child takes the wrapper's key.
    children: Sequence[PyTree]
    rebuild: Callable[[list[PyTree]], PyTree]
    is_positional: bool = False


def split(value: PyTree) -> Container | None:
    """The container that a value is, or None for a leaf. None itself is an empty container."""
    if isinstance(value, np.ndarray | np.generic | str | bytes | int | float) or is_jax(value):
        return None
    if isinstance(value, Mapping):
        return _mapping(value)
    if is_tensorflow(value):
        return None
    if value is None or type(value) in (list, tuple, collections.deque):
        return _by_optree(value)
    # JAX comes first, since even a NamedTuple can be registered there to have static fields.
    return _by_jax(value) or _by_optree(value) or _unregistered(value)


def _mapping(value: Mapping[Any, Any]) -> Container:
    """Splits a mapping in the order of its items, which both tree libraries would sort."""
    is_builtin = type(value) in (dict, collections.OrderedDict, collections.defaultdict)
    registered = None if is_builtin else _by_jax(value) or _by_optree(value)
    if registered and not registered.is_positional:
        return registered
    names = list(value)

    def rebuild(children: list[PyTree]) -> PyTree:
        return _with_items(value, bool(registered), dict(zip(names, children, strict=True)))

    return Container(names, [value[name] for name in names], rebuild)


def _with_items(value: Mapping[Any, Any], is_registered: bool, items: dict[Any, Any]) -> PyTree:
    """A mapping of the class of `value`, or the dict itself if that class is not made from one.

    A copy would not do, since it could share state with `value` or keep old items as attributes.
    """
    is_container = is_registered or isinstance(value, dict | collections.UserDict)
    if not is_container or is_tensorflow(value):
        return items
    kind: Any = type(value)
    first = [value.default_factory] if isinstance(value, collections.defaultdict) else []
    try:
        rebuilt = kind(*first, items)
    except TypeError:
        return items
    return rebuilt if set(rebuilt) == set(items) else items


def _by_optree(value: PyTree) -> Container | None:
    if optree.tree_is_leaf(value):
        return None
    children, metadata, names, unflatten = optree.tree_flatten_one_level(value)
    is_positional = value is not None and names == tuple(range(len(names)))
    if optree.is_namedtuple(value):
        names, is_positional = optree.namedtuple_fields(value), False
    return Container(names, children, functools.partial(unflatten, metadata), is_positional)


def _by_jax(value: PyTree) -> Container | None:
    """Splits a class that is registered with JAX, which it cannot be until JAX is imported."""
    if (jax := sys.modules.get("jax")) is None:
        return None
    pairs, structure = jax.tree_util.tree_flatten_with_path(value, lambda v: v is not value)
    if pairs and not pairs[0][0]:
        return None
    steps, children = [path[0] for path, _ in pairs], [child for _, child in pairs]
    variable = getattr(sys.modules.get("flax.nnx"), "Variable", ())
    if isinstance(value, variable) and len(children) == 1:
        return Container(None, children, structure.unflatten)
    by_place = jax.tree_util.SequenceKey, jax.tree_util.FlattenedIndexKey
    is_positional = bool(steps) and all(isinstance(step, by_place) for step in steps)
    return Container([_name(step) for step in steps], children, structure.unflatten, is_positional)


def _name(step: Any) -> Any:
    """The name in one step of a JAX key path. A class may also bring steps of its own."""
    for field in ("key", "name", "idx"):
        if hasattr(step, field):
            return getattr(step, field)
    return str(step)


def _unregistered(value: PyTree) -> Container | None:
    if isinstance(value, list | tuple):  # A subclass, which NumPy would stack.
        return Container(range(len(value)), value, type(value), is_positional=True)
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return None
    if hasattr(value, "__array__"):
        return None
    names = [
        field.name
        for field in dataclasses.fields(value)
        if hasattr(value, field.name)
        and not field.metadata.get("static")
        and field.metadata.get("pytree_node", True)
    ]
    rebuild = functools.partial(_with_fields, value, names)
    return Container(names, [getattr(value, name) for name in names], rebuild)


def _with_fields(value: PyTree, names: Sequence[str], children: Sequence[PyTree]) -> PyTree:
    """A copy of a dataclass. Its `__post_init__` does not run, since it could change the values."""
    rebuilt = copy.copy(value)
    for name in list(getattr(rebuilt, "__dict__", ())):
        if isinstance(getattr(type(rebuilt), name, None), functools.cached_property):
            del vars(rebuilt)[name]
    for name, child in zip(names, children, strict=True):
        object.__setattr__(rebuilt, name, child)
    return rebuilt
