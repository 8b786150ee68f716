"""Keras state that TensorFlow's object graph misses.

The graph has no seed generators, no vocabularies, and no Keras 3 layers or weights that only a
list holds. Those go under keys outside the graph, where stock TensorFlow's status assertions do not
see them. A weight that the graph reaches only through an optimizer gets an edge from its layer.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from checkpoint_io.bundle.entries import Label
from checkpoint_io.formats.keras_graph import KERAS_STATE, add_note, is_seed
from checkpoint_io.formats.labels import labels_of
from checkpoint_io.keras.private.derived import extras_of
from checkpoint_io.keras.private.layers import (
    inherits_from,
    is_any_keras_layer,
    is_keras_variable,
    layers_within,
    own_variables,
    path_of,
    routes_in,
    wiring_of,
)
from checkpoint_io.keras.private.optimizers import has_listed_slots, owners_in, trained_by
from checkpoint_io.keras.private.tracking import (
    ANY_CONTAINER,
    is_keras_state,
    leaves_in,
    members_of,
)
from checkpoint_io.keras.private.variables import backend_name
from checkpoint_io.pairing import routes
from checkpoint_io.restore.object_graph import Item, ObjectGraph
from sharding_policies.errors import listing


def add_missed(
    graph: ObjectGraph, variable_items: Callable[[str, Any], list[Item]], with_extras: bool = True
) -> None:
    """Adds that state, and notes the names that a restore pairs layers and slots by."""
    layers = [number for number, obj in enumerate(graph.objects) if is_any_keras_layer(obj)]
    # tf_keras's optimizers do not hold their weights, so only a note tells whose each slot is.
    optimizers = [o for o in graph.objects if has_listed_slots(o) and not trained_by(o)]
    nodes = {id(obj): n for n, obj in enumerate(graph.objects)} if layers or optimizers else {}
    graph.has_names = graph.has_names or bool(layers)
    added: set[int] = set()
    for number in layers:
        node, paths = graph.proto.nodes[number], {}
        direct, stem = {child.node_id for child in node.children}, graph.paths[number] + KERAS_STATE
        for place, layer in layers_within(graph.objects[number], nodes):
            if place:
                paths[place] = layer.name
            paths |= routes.noted(place, routes_in(layer))
            if wiring := wiring_of(layer):
                paths[routes.WIRING + place] = "\n".join(wiring)
            for name, variable in own_variables(layer).items():
                if id(variable) in nodes:
                    if nodes[id(variable)] not in direct:
                        node.children.add(
                            node_id=nodes[id(variable)], local_name=KERAS_STATE + place + name
                        )
                elif id(variable) not in added:
                    added.add(id(variable))
                    graph.items += variable_items(stem + place + name, variable)
                    paths[place + name] = f"{layer.name}/seed" if is_seed(name) else variable.path
            for name, values in extras_of(layer).items() if with_extras else ():
                graph.items.append(Item(stem + place + name, "", values, layer))
                paths[place + name] = f"{layer.name}/{name}"
        add_note(node, graph.objects[number].name, paths)
    for obj, node in zip(graph.objects, graph.proto.nodes, strict=True) if nodes else ():
        if is_keras_variable(obj) or hasattr(obj, "is_sharded_variable"):
            for attribute in node.attributes:
                attribute.full_name = path_of(obj)
    for optimizer in optimizers:
        owners = owners_in(optimizer, graph.objects).items()
        paths = {str(nodes[slot]): str(nodes[id(w)]) for slot, w in owners if slot in nodes}
        # Earlier releases would misread `paths` for variables that no layer has named.
        add_note(graph.proto.nodes[nodes[id(optimizer)]], "", paths, "paths" if layers else "slots")


def labels_in(graph: ObjectGraph) -> dict[str, Label]:
    """The labels that a checkpoint of the graph would have, once `add_missed` has run."""
    if not graph.has_names:
        return {}
    shapes = {item.key: getattr(item.owner, "shape", None) for item in graph.items}
    return labels_of(graph.proto, shapes)


def require_reachable(
    checkpoint: Any,
    is_node: Callable[[Any], bool],
    is_state: Callable[[Any], bool] = is_keras_state,
) -> None:
    """Refuses a checkpoint that holds state where its graph, which has `is_node`, does not go."""
    if "keras" not in sys.modules and is_state is is_keras_state:
        return
    # On another backend, not even a `tf.Module` can reach a Keras layer.
    enters_all = backend_name() not in (None, "tensorflow")
    holders, seen, lost = [("", checkpoint)], {id(checkpoint)}, []
    for path, holder in holders:
        for name, member in members_of(holder):
            if not (is_node(member) and isinstance(name, str)):
                lost += [f"{path}{name}"] * any(map(is_state, leaves_in(member)))
            elif id(member) not in seen and _holds_what_was_given(member, enters_all):
                seen.add(id(member))
                holders.append((f"{path}{name}/", member))
    if lost:
        raise ValueError(
            f"A checkpoint cannot reach the state in {listing(list(map(repr, lost)))}. It takes "
            "layers, optimizers and variables of one framework, in plain lists, tuples and dicts "
            "with text for keys. For a metric, pass list(metric.variables). For arrays, use a "
            "TreeManager."
        )


def _holds_what_was_given(node: Any, enters_all: bool) -> bool:
    if hasattr(node, "assign"):  # The common case, and the quickest to tell.
        return False
    if isinstance(node, ANY_CONTAINER) or inherits_from(node, "Checkpoint", any_package=True):
        return True
    return enters_all and not is_keras_state(node)
