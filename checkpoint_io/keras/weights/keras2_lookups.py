"""Pairs the lookup layers in a Keras 2 checkpoint with those of a Keras 3 model."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

import keras

from checkpoint_io.formats.keras_graph import is_optimizer, key_of, keys_by_node, note_of
from checkpoint_io.keras.private import derived
from checkpoint_io.keras.private.file_layout import wraps_lookup
from checkpoint_io.keras.private.layers import all_layers, has_branches, inner_layers
from checkpoint_io.keras.weights import vocabularies
from checkpoint_io.keras.weights.assigning import Pairs
from checkpoint_io.pairing.alignment import Aligner, Member
from checkpoint_io.restore.reader import Reader

# A model has a second edge to each layer with weights, out of step with the others.
_DETOURS = re.compile(r"layer_with_weights-\d+|keras_api")
_OF_LOOKUP = re.compile(r"lookup_table|input_vocabulary|(input_)?idf_weights|keras_api|[_/]")


def is_lookup(node: Any) -> bool:
    """Whether a node is a lookup layer. Its tables hold only the counts of an `adapt`."""
    names = _edges(node).keys()
    return "lookup_table" in names and (
        "token_counts" in names or all(map(_OF_LOOKUP.match, names))
    )


def _edges(node: Any) -> dict[str, int]:
    return {child.local_name: child.node_id for child in node.children}


def offer_vocabularies(pairs: Pairs, model: Any, reader: Reader, graph: Any, root: int) -> None:
    """Only our checkpoints have the tokens. Stock TensorFlow's may have idf weights."""
    own, stored = dict(_own_lookups(model, "", set())), dict(_stored_lookups(graph, root, set()))
    layers, numbers = list(own), list(stored)
    kinds = {type(layer).__name__ for layer in all_layers(model)}
    sides = ([Member(name, (), ()) for name in side.values()] for side in (stored, own))
    aligner = Aligner(next(sides), next(sides), kinds, has_branches(model), same_places=True)
    saved = keys_by_node(graph, reader.tensors)
    states = [_state_of(graph, number, saved.get(number, {}), reader) for number in numbers]
    for at, layer in enumerate(layers):
        if at in aligner.pairs:
            keys = states[aligner.pairs[at]]
            extras = {k: vocabularies.read_whole(reader, key) for k, key in keys.items()}
            vocabularies.offer(pairs, layer, own[layer], extras)
        elif at in aligner.ambiguous and any(states):
            pairs.misfits[own[layer]] = f"it could be any of {len(stored)} saved lookup layers"


def _state_of(graph: Any, number: int, saved: Mapping[str, str], reader: Reader) -> dict[str, str]:
    keys = {name: key for name, key in saved.items() if name in derived.EXTRAS}
    idf = _edges(graph.nodes[number]).get("idf_weights")
    if idf is not None and key_of(graph, idf) in reader.tensors:
        keys.setdefault(derived.IDF, key_of(graph, idf))
    return keys


def _own_lookups(layer: Any, outer: str, met: set[int]) -> Iterator[tuple[Any, str]]:
    """Each lookup layer in order, with its name or that of the `TextVectorization` around it."""
    met.add(id(layer))
    if derived.is_lookup(layer):
        yield layer, outer or layer.name
    for inner in layer.layers if isinstance(layer, keras.Model) else inner_layers(layer).values():
        if id(inner) not in met:
            yield from _own_lookups(inner, layer.name if wraps_lookup(layer) else "", met)


def _stored_lookups(graph: Any, number: int, met: set[int]) -> Iterator[tuple[int, str]]:
    met.add(number)
    node = graph.nodes[number]
    name = note_of(node).get("name", "")
    if is_lookup(node):
        yield number, name
    for edge, inner in _edges(node).items():
        if (
            inner not in met
            and not _DETOURS.fullmatch(edge)
            and not is_optimizer(graph.nodes[inner])
        ):
            for found, own in _stored_lookups(graph, inner, met):
                yield found, name if edge == "_lookup_layer" else own
