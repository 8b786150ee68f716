"""Keras 3 state that TensorFlow's object graph misses, or cannot restore when it is created.

The graph has no seed generators, and no layers or weights that only a list holds. Those go under
keys outside the graph, where stock TensorFlow's status assertions do not see them. A weight that
the graph reaches only through an optimizer gets an edge from its layer instead.
"""

from __future__ import annotations

from checkpoint_io.keras.private.layers import is_layer, own_state
from checkpoint_io.keras.stored_graph import KERAS_STATE
from checkpoint_io.tf.graph.object_graph import ObjectGraph, variable_items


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
