"""Pairs the lookup layers in a Keras 2 checkpoint with those of a Keras 3 model."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import keras

from checkpoint_io.keras.private import derived
from checkpoint_io.keras.private.file_layout import kind_of
from checkpoint_io.keras.private.layers import inner_layers
from checkpoint_io.keras.stored_graph import is_optimizer, key_of, keys_by_node, note_of
from checkpoint_io.keras.weights import vocabularies
from checkpoint_io.keras.weights.assigning import Pairs
from checkpoint_io.keras.weights.layer_pairs import Member, given_name, pair_members
from checkpoint_io.restore.reader import BundleReader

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


def offer_vocabularies(
    pairs: Pairs, model: Any, reader: BundleReader, graph: Any, root: int
) -> None:
    """Only our checkpoints have the tokens. Stock TensorFlow's may have idf weights."""
    own = dict(enumerate(_own_lookups(model, "", set())))
    stored = dict(_stored_lookups(graph, root, "", set()))
    members = {str(n): Member(name, "") for n, (_, name) in own.items()}
    partners = pair_members(members, {str(n): Member(name, "") for n, name in stored.items()})
    saved = keys_by_node(graph, reader.tensors)
    for place, (layer, name) in own.items():
        if str(place) not in partners:
            continue
        number, scope = int(partners[str(place)]), name or layer.name
        keys = {k: key for k, key in saved.get(number, {}).items() if k in derived.EXTRAS}
        idf = _edges(graph.nodes[number]).get("idf_weights")
        if idf is not None and key_of(graph, idf) in reader.tensors:
            keys.setdefault(derived.IDF, key_of(graph, idf))
        if keys and len(own) != len(stored) and (not name or name != stored[number]):
            pairs.misfits[scope] = (
                f"it is one of {len(own)} lookup layers, and {len(stored)} were saved"
            )
        else:
            extras = {k: vocabularies.read_whole(reader, key) for k, key in keys.items()}
            vocabularies.offer(pairs, layer, scope, extras)


def _own_lookups(layer: Any, name: str, met: set[int]) -> Iterator[tuple[Any, str]]:
    """Each lookup layer in order, with the name that the user gave it or the layer around it."""
    met.add(id(layer))
    if derived.is_lookup(layer):
        yield layer, given_name(layer.name, kind_of(layer)) or name
    for inner in layer.layers if isinstance(layer, keras.Model) else inner_layers(layer).values():
        if id(inner) not in met:
            yield from _own_lookups(inner, given_name(layer.name, kind_of(layer)), met)


def _stored_lookups(graph: Any, number: int, name: str, met: set[int]) -> Iterator[tuple[int, str]]:
    met.add(number)
    node = graph.nodes[number]
    own = note_of(node).get("name", "")
    if is_lookup(node):
        yield number, name if re.fullmatch(r"(string|integer)_lookup(_\d+)?|", own) else own
    for edge, inner in _edges(node).items():
        if (
            inner not in met
            and not _DETOURS.fullmatch(edge)
            and not is_optimizer(graph.nodes[inner])
        ):
            yield from _stored_lookups(graph, inner, own, met)
