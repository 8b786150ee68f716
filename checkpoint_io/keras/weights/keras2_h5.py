"""Pairs a Keras 3 model with Keras 2's own `.h5`, which has a flat list for each layer."""

from __future__ import annotations

from typing import Any

from checkpoint_io.formats import keras_names
from checkpoint_io.formats.keras_files import KerasReader
from checkpoint_io.keras.graph.outlines import info_of
from checkpoint_io.keras.private.file_layout import kind_of
from checkpoint_io.keras.private.layers import all_layers, own_weights
from checkpoint_io.keras.weights.assigning import Pairs
from checkpoint_io.keras.weights.layer_pairs import member_of, pair_listed
from checkpoint_io.pairing import name_pairs
from checkpoint_io.pairing.alignment import Aligner, Member
from checkpoint_io.pairing.rules import RestoreRules


def pair_file(
    model: Any, reader: KerasReader, stored: keras_names.Keras2Layers, rules: RestoreRules
) -> Pairs:
    """Finds the stored tensors for a model's weights."""
    *listed, (_, top_level) = stored
    keys = {name: own for name, own in listed if own}
    saved = {
        name: member_of(name, [reader.tensors[key].info() for key in own], rules)
        for name, own in keys.items()
    }
    partners = pair_listed(reader, saved, model, rules)
    groups = [(layer, _saved_order(layer), keys[name]) for layer, name in partners]
    pairs = Pairs()
    for layer, weights, own in [*groups, (model, own_weights(model), top_level)]:
        if len(weights) == len(own):
            names = {key: reader.tensors[key].label.name for key in own}
            for key, weight in _pair_weights(layer, weights, names).items():
                pairs.add(key, weight)
    taken = set(map(id, pairs.variables.values()))
    pairs.missing = [info_of(w) for w in model.weights if id(w) not in taken]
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
    taken = set(places.values())
    keys, free = [key for key in names if key not in places], [p for p in paths if p not in taken]
    words = (
        [Member("", (), (side[place].rpartition("/")[2],)) for place in left]
        for side, left in ((names, keys), (paths, free))
    )
    rest = Aligner(next(words), next(words), (), branching=True).pairs
    places |= {keys[old]: free[new] for new, old in rest.items()}
    return {key: weights[int(place)] for key, place in places.items()}
