"""Keras state that TensorFlow's object graph does not track: a save adds it, or refuses.

The graph has no seed generators, no vocabularies, and no Keras 3 layers or weights that only a
list holds. Those go under keys outside the graph, where stock TensorFlow's status assertions do not
see them. A weight that the graph reaches only through an optimizer gets an edge from its layer.
"""

from __future__ import annotations

import sys
from collections.abc import Callable

from checkpoint_io.formats.keras_graph import KERAS_STATE, annotate, is_seed
from checkpoint_io.keras.private.derived import adapted_state_of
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
    Root,
    is_keras_state,
    leaves_in,
    members_of,
)
from checkpoint_io.keras.private.variables import backend_name
from checkpoint_io.keras.types import AnyCheckpoint, Variable
from checkpoint_io.pairing import routes
from checkpoint_io.restore.object_graph import Item, ObjectGraph, Trackable
from sharding_policies.errors import listing


def add_untracked(
    graph: ObjectGraph,
    variable_items: Callable[[str, Variable], list[Item]],
    with_adapted: bool = True,
) -> None:
    """Adds untracked state to a graph, and the annotations that pair layers and slots later."""
    layers = [node_id for node_id, obj in enumerate(graph.objects) if is_any_keras_layer(obj)]
    # tf_keras's optimizers do not hold their weights, so each slot's weight must be annotated.
    optimizers = [obj for obj in graph.objects if has_listed_slots(obj) and not trained_by(obj)]
    if not layers and not optimizers:
        return
    nodes = {id(obj): node_id for node_id, obj in enumerate(graph.objects)}
    graph.has_names = graph.has_names or bool(layers)
    added: set[int] = set()
    for node_id in layers:
        node, paths = graph.proto.nodes[node_id], {}
        direct = {child.node_id for child in node.children}
        key_prefix = graph.paths[node_id] + KERAS_STATE
        for place, layer in layers_within(graph.objects[node_id], nodes):
            if place:
                paths[place] = layer.name
            paths |= routes.as_annotation(place, routes_in(layer))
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
                    graph.items += variable_items(key_prefix + place + name, variable)
                    paths[place + name] = f"{layer.name}/seed" if is_seed(name) else variable.path
            for name, values in adapted_state_of(layer).items() if with_adapted else ():
                graph.items.append(Item(key_prefix + place + name, "", values, layer))
                paths[place + name] = f"{layer.name}/{name}"
        annotate(node, graph.objects[node_id].name, paths)
    for obj, node in zip(graph.objects, graph.proto.nodes, strict=True):
        if is_keras_variable(obj) or hasattr(obj, "is_sharded_variable"):
            for attribute in node.attributes:
                attribute.full_name = path_of(obj)
    for optimizer in optimizers:
        owners = owners_in(optimizer, graph.objects).items()
        paths = {str(nodes[slot]): str(nodes[id(w)]) for slot, w in owners if slot in nodes}
        annotate(graph.proto.nodes[nodes[id(optimizer)]], "", paths)


def require_reachable(
    checkpoint: AnyCheckpoint,
    is_node: Callable[[object], bool],
    is_state: Callable[[object], bool] = is_keras_state,
) -> None:
    """Refuses a checkpoint that holds state outside its graph, whose nodes pass `is_node`."""
    if "keras" not in sys.modules and is_state is is_keras_state:
        return
    # On another backend, not even a `tf.Module` can reach a Keras layer.
    enters_all = backend_name() not in (None, "tensorflow")
    holders, seen, unreachable = [("", checkpoint)], {id(checkpoint)}, []
    for path, holder in holders:
        for name, member in members_of(holder):
            if not (is_node(member) and isinstance(name, str)):
                if any(is_state(leaf) or isinstance(leaf, Root) for leaf in leaves_in(member)):
                    unreachable.append(f"{path}{name}")
            elif id(member) not in seen and _may_hold_user_objects(member, enters_all):
                seen.add(id(member))
                holders.append((f"{path}{name}/", member))
    if unreachable:
        names = listing(list(map(repr, unreachable)))
        raise ValueError(
            f"A checkpoint cannot reach the state in {names}. It takes "
            "layers, optimizers and variables of one framework, in plain lists, tuples and dicts "
            "with text for keys. For a metric, pass list(metric.variables). For arrays, use a "
            "TreeManager. Two frameworks need two checkpoints."
        )


def _may_hold_user_objects(node: Trackable, enters_all: bool) -> bool:
    """Whether a node may hold objects that the user passed to the checkpoint."""
    if hasattr(node, "assign"):  # The common case, and the quickest test.
        return False
    if isinstance(node, ANY_CONTAINER) or inherits_from(node, "Checkpoint", any_package=True):
        return True
    return enters_all and not is_keras_state(node)
