"""Pairs a Keras 3 model with Keras 2's own `.h5`, which has a flat list for each layer."""

from __future__ import annotations

from checkpoint_io.formats import keras_names
from checkpoint_io.formats.keras_files import KerasReader
from checkpoint_io.keras.graph.outlines import info_of
from checkpoint_io.keras.private.file_layout import kind_of
from checkpoint_io.keras.private.layers import all_layers, own_weights
from checkpoint_io.keras.types import Layer, Variable
from checkpoint_io.keras.weights.assigning import WeightPairs
from checkpoint_io.keras.weights.layer_pairs import pair_listed, summary_of
from checkpoint_io.pairing import name_pairs
from checkpoint_io.pairing.alignment import Aligner, LayerSummary
from checkpoint_io.pairing.rules import RestoreRules


def pair_file(
    model: Layer, reader: KerasReader, stored: keras_names.Keras2Layers, rules: RestoreRules
) -> WeightPairs:
    """Finds the stored tensors for a model's weights."""
    *listed, (_, top_level) = stored
    keys = {name: own for name, own in listed if own}
    saved = {
        name: summary_of(name, [reader.tensors[key].info() for key in own], rules)
        for name, own in keys.items()
    }
    partners = pair_listed(reader, saved, model, rules)
    groups = [(layer, _saved_order(layer), keys[name]) for layer, name in partners]
    pairs = WeightPairs()
    for layer, weights, own in [*groups, (model, own_weights(model), top_level)]:
        if len(weights) == len(own):
            names = {key: reader.tensors[key].label.name for key in own}
            for key, weight in _pair_weights(layer, weights, names).items():
                pairs.add(key, weight)
    taken = set(map(id, pairs.variables.values()))
    pairs.missing = [info_of(w) for w in model.weights if id(w) not in taken]
    pairs.unused = [key for _, own in stored for key in own if key not in pairs.live]
    return pairs


def _saved_order(layer: Layer) -> list[Variable]:
    return sorted(layer.weights, key=lambda weight: not weight.trainable)


def _pair_weights(
    layer: Layer, weights: list[Variable], names: dict[str, str]
) -> dict[str, Variable]:
    """Pairs keys with weights by name, then by order, which depends on what was frozen."""
    paths = {str(number): weight.path for number, weight in enumerate(weights)}
    defaults = set(map(kind_of, all_layers(layer)))
    names = name_pairs.renumbered(names, paths.values(), defaults)
    places = name_pairs.pair_by_ending(names, paths)
    taken = set(places.values())
    keys = [key for key in names if key not in places]
    free = [place for place in paths if place not in taken]
    saved = [LayerSummary("", (), (names[key].rpartition("/")[2],)) for key in keys]
    live = [LayerSummary("", (), (paths[place].rpartition("/")[2],)) for place in free]
    rest = Aligner(saved, live, (), branching=True).pairs
    places |= {keys[old]: free[new] for new, old in rest.items()}
    return {key: weights[int(place)] for key, place in places.items()}
