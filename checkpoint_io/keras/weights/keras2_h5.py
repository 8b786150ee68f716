"""Pairs a Keras 3 model with Keras 2's own `.h5`, which has a flat list for each layer."""

from __future__ import annotations

from typing import Any

from checkpoint_io.convert import keras_names, name_pairs
from checkpoint_io.convert.keras_files import KerasReader
from checkpoint_io.keras.private.file_layout import kind_of
from checkpoint_io.keras.private.layers import all_layers, own_weights
from checkpoint_io.keras.weights.assigning import Pairs, info_of
from checkpoint_io.keras.weights.layer_pairs import Member, given_name, pair_members


def pair_file(model: Any, reader: KerasReader, stored: keras_names.Keras2Layers) -> Pairs:
    """Layers with weights are paired by the names that the user gave, and then in order."""
    *listed, (_, top_level) = stored
    layers = {str(n): one for n, one in enumerate(getattr(model, "layers", ())) if one.weights}
    keys = {name: own for name, own in listed if own}
    partners = pair_members(
        {place: Member(given_name(one.name, kind_of(one)), "") for place, one in layers.items()},
        {name: Member(name, "") for name in keys},
    )
    groups = [(layers[p], _saved_order(layers[p]), keys[name]) for p, name in partners.items()]
    pairs = Pairs()
    for layer, weights, own in [*groups, (model, own_weights(model), top_level)]:
        if len(weights) == len(own):
            names = {key: reader.tensors[key].label.name for key in own}
            for key, weight in _pair_weights(layer, weights, names).items():
                pairs.add(key, weight)
    taken = set(map(id, pairs.variables.values()))
    pairs.missing = [info_of(w.path, w) for w in model.weights if id(w) not in taken]
    pairs.unused = [key for _, own in stored for key in own if key not in pairs.wanted]
    return pairs


def _saved_order(layer: Any) -> list[Any]:
    return sorted(layer.weights, key=lambda weight: not weight.trainable)


def _pair_weights(layer: Any, weights: list[Any], names: dict[str, str]) -> dict[str, Any]:
    """The order of the list depends on what was frozen, so it decides only what names do not."""
    paths = {str(number): weight.path for number, weight in enumerate(weights)}
    defaults = set(map(kind_of, all_layers(layer)))
    names = name_pairs.renumbered(names, paths.values(), defaults)
    places = name_pairs.pair_by_ending(names, paths)
    for mark in (lambda name: name.rpartition("/")[2], lambda name: ""):
        taken = set(places.values())
        places |= pair_members(
            {key: Member("", mark(name)) for key, name in names.items() if key not in places},
            {place: Member("", mark(path)) for place, path in paths.items() if place not in taken},
        )
    return {key: weights[int(place)] for key, place in places.items()}
