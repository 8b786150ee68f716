"""Keras 3 state that TensorFlow's object graph misses, or cannot restore when it is created.

The graph has no seed generators, and no layers or weights that only a list holds. Those go under
keys outside the graph, where stock TensorFlow's status assertions do not see them. A weight that
the graph reaches only through an optimizer gets an edge from its layer instead.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

from checkpoint_io.bundle import graphs
from checkpoint_io.bundle.graphs import KERAS_STATE
from checkpoint_io.tf import holdings
from checkpoint_io.tf.object_graph import ObjectGraph, variable_items

_LISTS = {
    "seed": "_seed_generators",
    "weight": "_trainable_variables",
    "state": "_non_trainable_variables",
}


def is_layer(obj: Any) -> bool:
    """Whether `obj` is a Keras 3 layer. It does not import Keras."""
    return isinstance(obj, getattr(sys.modules.get("keras"), "Layer", ()))


def own_state(layer: Any, skip: Container[int] = ()) -> Iterator[tuple[str, Any]]:
    """A name for each variable in a layer, leaving out inner layers with an id in `skip`."""
    for kind, attribute in _LISTS.items():
        for number, member in enumerate(getattr(layer, attribute)):
            yield f"{kind}_{number}", member.state if kind == "seed" else member
    for number, inner in enumerate(layer._layers):
        if id(inner) not in skip:
            yield from ((f"layer_{number}/{name}", v) for name, v in own_state(inner, skip))


def add_missed(graph: ObjectGraph) -> None:
    """Adds an item or an edge for each variable that is not a child of its layer."""
    layers = [number for number, obj in enumerate(graph.objects) if is_layer(obj)]
    nodes = {id(obj): number for number, obj in enumerate(graph.objects)} if layers else {}
    added = set()
    for number in layers:
        children = graph.proto.nodes[number].children
        direct = {child.node_id for child in children}
        for name, variable in own_state(graph.objects[number], nodes):
            if id(variable) in nodes:
                if nodes[id(variable)] not in direct:
                    children.add(node_id=nodes[id(variable)], local_name=KERAS_STATE + name)
            elif id(variable) not in added:
                added.add(id(variable))
                key = graph.paths[number] + KERAS_STATE + name
                graph.items += variable_items(key, variable)


def keys_by_node(proto: Any, keys: Iterable[str]) -> dict[int, dict[str, str]]:
    """The keys that `add_missed` made, by the node of their layer and then by name."""
    found: dict[int, dict[str, str]] = {}
    marked = [key for key in keys if KERAS_STATE in key]
    edges = graphs.edges_of(proto) if marked else []
    for key in marked:
        path, _, name = key.partition(KERAS_STATE)
        if route := graphs.route(edges, graphs.names_in(path)):
            found.setdefault(route[-1], {})[name] = key
    return found


def when_initialized(variable: Any, action: Callable[[], object]) -> None:
    """Runs `action` once Keras gives a buffer to a variable that it made while tracing.

    Restoring any sooner fails, and Keras hides the failure and builds the layer anew, at random.
    """
    initialize = variable._deferred_initialize

    def initialize_then_act() -> None:
        vars(variable).pop("_deferred_initialize", None)
        initialize()
        action()

    variable._deferred_initialize = initialize_then_act


def is_uninitialized(obj: Any) -> bool:
    """Whether `obj` is a Keras 3 variable with no buffer yet."""
    return holdings.is_keras_variable(obj) and obj._value is None


def is_seed(name: str) -> bool:
    """Whether a name from `own_state`, or a key made of one, is a seed generator's."""
    return name.rpartition("/")[2].startswith("seed_")
