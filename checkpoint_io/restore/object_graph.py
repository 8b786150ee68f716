"""The objects of a checkpoint as they are now, in the terms of TensorFlow's object graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from checkpoint_io.bundle.entries import NO_LABEL, Label

VALUE = "VARIABLE_VALUE"
VALUE_SUFFIX = f"/.ATTRIBUTES/{VALUE}"


class Item(NamedTuple):
    """One value to save: a variable or its holding, a tensor, or a `SaveSpec` that gives one."""

    key: str
    spec: str
    value: Any
    owner: Any
    label: Label = NO_LABEL


@dataclasses.dataclass
class ObjectGraph:
    """The objects in breadth-first order, their paths, and what they have to save."""

    objects: list[Any]
    paths: list[str]
    proto: Any
    items: list[Item] = dataclasses.field(default_factory=list)
    # For each registered saver, the objects that it saves, by path.
    registered: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)
    has_names: bool = False  # Whether any variable has a path for a name.

    @classmethod
    def walk(
        cls, root: Any, proto: Any, children_of: Callable[[Any], Iterable[tuple[str, Any]]]
    ) -> ObjectGraph:
        """Numbers all that `root` reaches, and adds their nodes and edges to an empty `proto`."""
        graph, numbers = cls([root], [""], proto), {id(root): 0}
        for number, obj in enumerate(graph.objects):  # The list grows as it is walked.
            node = proto.nodes.add()
            for name, child in children_of(obj):
                if id(child) not in numbers:
                    numbers[id(child)] = len(graph.objects)
                    graph.objects.append(child)
                    step = name.replace(".", "..").replace("/", ".S")  # See `graphs.names_in`.
                    graph.paths.append(f"{graph.paths[number]}/{step}" if number else step)
                node.children.add(node_id=numbers[id(child)], local_name=name)
        return graph
