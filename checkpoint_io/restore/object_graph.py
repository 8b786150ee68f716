"""The live objects of a checkpoint, in the terms of TensorFlow's object graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

from checkpoint_io.bundle.entries import NO_LABEL, Label

# Protocol buffers, of TensorFlow's classes or of ours.
GraphProto: TypeAlias = Any  # A `TrackableObjectGraph`.
NodeProto: TypeAlias = Any  # One of its `nodes`, whose index is the node's id.
EdgeProto: TypeAlias = Any  # One of a node's `children`.
Trackable: TypeAlias = Any  # A live object that a node stands for, on any backend.
ItemValue: TypeAlias = Any  # A variable or its holding, a tensor, an array, or a `SaveSpec`.

VALUE = "VARIABLE_VALUE"
VALUE_SUFFIX = f"/.ATTRIBUTES/{VALUE}"


class Item(NamedTuple):
    """One value to save, with its key, its slice spec, and the object that it belongs to."""

    key: str
    spec: str
    value: ItemValue
    owner: Trackable
    label: Label = NO_LABEL


@dataclasses.dataclass
class ObjectGraph:
    """The objects in breadth-first order, their paths, and what they have to save."""

    objects: list[Trackable]
    paths: list[str]
    proto: GraphProto
    items: list[Item] = dataclasses.field(default_factory=list)
    # For each registered saver, the objects that it saves, by path.
    registered: Mapping[str, Mapping[str, Trackable]] = dataclasses.field(default_factory=dict)
    has_names: bool = False  # Whether any variable has a path for a name.

    @classmethod
    def walk(
        cls,
        root: Trackable,
        proto: GraphProto,
        children_of: Callable[[Trackable], Iterable[tuple[str, Trackable]]],
    ) -> ObjectGraph:
        """Numbers all that `root` reaches, and adds their nodes and edges to an empty `proto`."""
        graph, node_ids = cls([root], [""], proto), {id(root): 0}
        for node_id, obj in enumerate(graph.objects):  # The list grows as it is walked.
            node = proto.nodes.add()
            for name, child in children_of(obj):
                if id(child) not in node_ids:
                    node_ids[id(child)] = len(graph.objects)
                    graph.objects.append(child)
                    step = name.replace(".", "..").replace("/", ".S")  # See `graphs.names_in`.
                    graph.paths.append(f"{graph.paths[node_id]}/{step}" if node_id else step)
                node.children.add(node_id=node_ids[id(child)], local_name=name)
        return graph
