"""Pairs the lookup layers in a Keras 2 checkpoint with those of a Keras 3 model."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

import keras

from checkpoint_io.formats.keras_graph import annotation_of, is_optimizer, key_of, keys_by_node
from checkpoint_io.keras.private import derived
from checkpoint_io.keras.private.file_layout import wraps_lookup
from checkpoint_io.keras.private.layers import all_layers, has_branches, inner_layers
from checkpoint_io.keras.types import Layer
from checkpoint_io.keras.weights import vocabularies
from checkpoint_io.keras.weights.assigning import WeightPairs
from checkpoint_io.pairing.alignment import Aligner, LayerSummary
from checkpoint_io.restore.object_graph import GraphProto, NodeProto
from checkpoint_io.restore.reader import Reader

# A model has a second edge to each layer with weights, out of step with the others.
_DUPLICATE_EDGES = re.compile(r"layer_with_weights-\d+|keras_api")
_LOOKUP_EDGES = re.compile(r"lookup_table|input_vocabulary|(input_)?idf_weights|keras_api|[_/]")


def is_lookup(node: NodeProto) -> bool:
    """Whether a node is a lookup layer. Its tables hold only the counts of an `adapt`."""
    names = _edges(node).keys()
    return "lookup_table" in names and (
        "token_counts" in names or all(map(_LOOKUP_EDGES.match, names))
    )


def _edges(node: NodeProto) -> dict[str, int]:
    return {child.local_name: child.node_id for child in node.children}


def add_vocabularies(
    pairs: WeightPairs, model: Layer, reader: Reader, graph: GraphProto, root: int
) -> None:
    """Adds each lookup layer's stored state. Stock TensorFlow saves idf weights, but no tokens."""
    own, stored = dict(_own_lookups(model, "", set())), dict(_stored_lookups(graph, root, set()))
    layers, node_ids = list(own), list(stored)
    kinds = {type(layer).__name__ for layer in all_layers(model)}
    saved_layers = [LayerSummary(name, (), ()) for name in stored.values()]
    live_layers = [LayerSummary(name, (), ()) for name in own.values()]
    aligner = Aligner(saved_layers, live_layers, kinds, has_branches(model), same_places=True)
    saved = keys_by_node(graph, reader.tensors)
    states = [_state_of(graph, node_id, saved.get(node_id, {}), reader) for node_id in node_ids]
    for index, layer in enumerate(layers):
        if index in aligner.pairs:
            keys = states[aligner.pairs[index]]
            adapted = {k: vocabularies.read_whole(reader, key) for k, key in keys.items()}
            vocabularies.add_vocabulary(pairs, layer, own[layer], adapted)
        elif index in aligner.ambiguous and any(states):
            pairs.mismatched[own[layer]] = f"it could be any of {len(stored)} saved lookup layers"


def _state_of(
    graph: GraphProto, node_id: int, saved: Mapping[str, str], reader: Reader
) -> dict[str, str]:
    keys = {name: key for name, key in saved.items() if name in derived.ADAPTED_NAMES}
    idf = _edges(graph.nodes[node_id]).get("idf_weights")
    if idf is not None and key_of(graph, idf) in reader.tensors:
        keys.setdefault(derived.IDF, key_of(graph, idf))
    return keys


def _own_lookups(layer: Layer, outer: str, seen: set[int]) -> Iterator[tuple[Layer, str]]:
    """Each lookup layer in order, with its name or that of the `TextVectorization` around it."""
    seen.add(id(layer))
    if derived.is_lookup(layer):
        yield layer, outer or layer.name
    for inner in layer.layers if isinstance(layer, keras.Model) else inner_layers(layer).values():
        if id(inner) not in seen:
            yield from _own_lookups(inner, layer.name if wraps_lookup(layer) else "", seen)


def _stored_lookups(graph: GraphProto, node_id: int, seen: set[int]) -> Iterator[tuple[int, str]]:
    seen.add(node_id)
    node = graph.nodes[node_id]
    name = annotation_of(node).name
    if is_lookup(node):
        yield node_id, name
    for edge, inner in _edges(node).items():
        if (
            inner not in seen
            and not _DUPLICATE_EDGES.fullmatch(edge)
            and not is_optimizer(graph.nodes[inner])
        ):
            for found, own in _stored_lookups(graph, inner, seen):
                yield found, name if edge == "_lookup_layer" else own
