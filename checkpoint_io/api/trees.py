"""Nested mappings, to and from keys joined by slashes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def flatten(tree: Mapping[str, Any]) -> dict[str, Any]:
    """The leaves of a nested mapping, by their joined keys."""
    if not isinstance(tree, Mapping):
        raise TypeError(f"Expected a mapping from names to arrays, not a {type(tree).__name__}.")
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        if not isinstance(name, str):
            raise TypeError(f"Names must be text, but one is {name!r}.")
        leaves = {name: value}
        if isinstance(value, Mapping):
            leaves = {f"{name}/{key}": leaf for key, leaf in flatten(value).items()}
        for key, leaf in leaves.items():
            if key in flat:
                raise ValueError(f"Two arrays have the name {key!r} once their keys are joined.")
            flat[key] = leaf
    return flat


def nest_like(tree: Mapping[str, Any], flat: Mapping[str, Any], path: str = "") -> dict[str, Any]:
    """Puts values into the structure of `tree`, leaving out the leaves that have none."""
    nested = {}
    for name, value in tree.items():
        if isinstance(value, Mapping):
            nested[name] = nest_like(value, flat, f"{path}{name}/")
        elif path + name in flat:
            nested[name] = flat[path + name]
    return nested
