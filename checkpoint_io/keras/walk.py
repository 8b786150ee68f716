"""Walks a checkpoint's objects, giving the graph and the keys that they have on TensorFlow."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from checkpoint_io.bundle import protos
from checkpoint_io.keras.graph.given import require_reached
from checkpoint_io.keras.graph.present import VALUE, VALUE_SUFFIX, Item, ObjectGraph
from checkpoint_io.keras.private.layers import is_keras_variable, is_layer
from checkpoint_io.keras.private.tracking import (
    children_of,
    is_keras_state,
    is_node_on_jax,
    is_trackable,
)
from checkpoint_io.keras.private.variables import take_back


def require_all_reached(checkpoint: Any) -> None:
    """Refuses a checkpoint with state that its graph would leave out, of whatever framework."""

    def is_state(obj: Any) -> bool:
        return is_keras_state(obj) or is_trackable(obj) or hasattr(obj, "__array__")

    require_reached(checkpoint, is_node_on_jax, is_state)


def root_of(checkpoint: Any) -> Any:
    """The object at the top of a checkpoint's graph."""
    return vars(checkpoint).get("root", checkpoint)


def edges_from(obj: Any, checkpoint: Any) -> Mapping[str, Any]:
    """With `root=`, the other keyword arguments count as children of the root."""
    is_given_root = obj is not checkpoint and obj is root_of(checkpoint)
    return {**children_of(obj), **children_of(checkpoint)} if is_given_root else children_of(obj)


def variable_items(key: str, variable: Any) -> list[Item]:
    """What to save for a variable."""
    return [Item(key, "", variable, variable)]


def walk(checkpoint: Any) -> ObjectGraph:
    """Describes all that a checkpoint reaches, and has running models put their state back."""
    graph = ObjectGraph([root_of(checkpoint)], [""], protos.Graph())
    numbers = {id(graph.objects[0]): 0}
    for number, obj in enumerate(graph.objects):  # The list grows as it is walked.
        node, path = graph.proto.nodes.add(), graph.paths[number]
        if is_keras_variable(obj):
            key = path + VALUE_SUFFIX
            node.attributes.add(name=VALUE, full_name=obj.path, checkpoint_key=key)
            graph.items += variable_items(key, obj)
            graph.has_names = graph.has_names or "/" in obj.path
        elif is_layer(obj):
            take_back(obj)
        for name, child in edges_from(obj, checkpoint).items():
            if id(child) not in numbers:
                numbers[id(child)] = len(graph.objects)
                graph.objects.append(child)
                step = name.replace(".", "..").replace("/", ".S")  # See `graphs.names_in`.
                graph.paths.append(f"{path}/{step}" if number else step)
            node.children.add(node_id=numbers[id(child)], local_name=name)
    return graph
