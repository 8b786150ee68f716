"""Describes and pairs layers for the loaders that follow no TensorFlow object graph."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeVar

from checkpoint_io.errors import MismatchError
from checkpoint_io.keras.graph.outlines import info_of
from checkpoint_io.keras.private.layers import all_layers, has_branches
from checkpoint_io.pairing.alignment import AMBIGUOUS, Member, pair_layers
from checkpoint_io.pairing.rules import RestoreRules
from checkpoint_io.restore.reader import Reader
from sharding_policies import TensorInfo
from sharding_policies.errors import listing

_Old = TypeVar("_Old")
_New = TypeVar("_New")


def member_of(
    name: str, weights: Sequence[TensorInfo], rules: RestoreRules, kind: str = ""
) -> Member:
    """A stored or present layer that has these weights."""
    shapes = tuple(sorted(str(tuple(weight.shape)) for weight in weights))
    excused = bool(weights) and not any(map(rules._selects, weights))
    excluded = excused and all(map(rules._excludes, weights))
    return Member(name, [weight.name for weight in weights], shapes, kind, excused, excluded)


def pair_or_refuse(
    reader: Reader,
    saved: Mapping[_Old, Member],
    present: Mapping[_New, Member],
    kinds: Collection[str],
    **how: Any,
) -> dict[_New, _Old]:
    """`pair_layers`, which raises for what is ambiguous."""
    pairs, ambiguous = pair_layers(saved, present, kinds, **how)
    if ambiguous:
        problem = f"{reader.prefix} does not fit the model at {listing(ambiguous)}: {AMBIGUOUS}."
        raise MismatchError(problem)
    return pairs


def pair_listed(
    reader: Reader, saved: Mapping[_Old, Member], model: Any, rules: RestoreRules
) -> list[tuple[Any, _Old]]:
    """Each of a Keras 3 model's layers with weights that has a partner, and that partner."""
    layers = [layer for layer in getattr(model, "layers", ()) if layer.weights]
    present = {
        at: member_of(layer.name, [info_of(w) for w in layer.weights], rules)
        for at, layer in enumerate(layers)
    }
    kinds = {type(layer).__name__ for layer in all_layers(model)}
    pairs = pair_or_refuse(
        reader, saved, present, kinds, branching=has_branches(model), skips=rules.skip_mismatch
    )
    return [(layers[at], place) for at, place in sorted(pairs.items())]
