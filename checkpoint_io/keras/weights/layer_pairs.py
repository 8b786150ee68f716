"""Describes and pairs layers for the loaders that follow no TensorFlow object graph."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeVar

from checkpoint_io.errors import MismatchError
from checkpoint_io.keras.graph.outlines import info_of
from checkpoint_io.keras.private.layers import all_layers, has_branches
from checkpoint_io.keras.types import Layer
from checkpoint_io.pairing.alignment import AMBIGUOUS, LayerSummary, pair_layers
from checkpoint_io.pairing.rules import RestoreRules
from checkpoint_io.restore.reader import Reader
from sharding_policies import TensorInfo
from sharding_policies.errors import listing

_Old = TypeVar("_Old")
_New = TypeVar("_New")


def summary_of(
    name: str, weights: Sequence[TensorInfo], rules: RestoreRules, kind: str = ""
) -> LayerSummary:
    """The summary of a stored or live layer, from its weights."""
    shapes = tuple(sorted(str(tuple(weight.shape)) for weight in weights))
    unselected = bool(weights) and not any(map(rules._selects, weights))
    excluded = unselected and all(map(rules._excludes, weights))
    return LayerSummary(
        name, [weight.name for weight in weights], shapes, kind, unselected, excluded
    )


def pair_or_refuse(
    reader: Reader,
    saved: Mapping[_Old, LayerSummary],
    live: Mapping[_New, LayerSummary],
    kinds: Collection[str],
    **options: Any,
) -> dict[_New, _Old]:
    """Calls `pair_layers`, and raises if any layer is ambiguous."""
    pairs, ambiguous = pair_layers(saved, live, kinds, **options)
    if ambiguous:
        problem = f"{reader.prefix} does not fit the model at {listing(ambiguous)}: {AMBIGUOUS}."
        raise MismatchError(problem)
    return pairs


def pair_listed(
    reader: Reader, saved: Mapping[_Old, LayerSummary], model: Layer, rules: RestoreRules
) -> list[tuple[Layer, _Old]]:
    """Pairs a Keras 3 model's layers that have weights with saved layers, in the model's order."""
    layers = [layer for layer in getattr(model, "layers", ()) if layer.weights]
    live = {
        index: summary_of(layer.name, [info_of(w) for w in layer.weights], rules)
        for index, layer in enumerate(layers)
    }
    kinds = {type(layer).__name__ for layer in all_layers(model)}
    pairs = pair_or_refuse(
        reader, saved, live, kinds, branching=has_branches(model), skip_mismatch=rules.skip_mismatch
    )
    return [(layers[index], place) for index, place in sorted(pairs.items())]
