"""Queries and edits of a stored object graph, in our message class or in TensorFlow's."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

from google.protobuf.message import DecodeError

from checkpoint_io.errors import FormatError


def parse(message: Any, encoded: bytes) -> Any:
    """Parses a graph, and checks that its edges lead to nodes."""
    try:
        graph = message.FromString(encoded)
    except DecodeError:
        raise FormatError("its object graph does not parse") from None
    numbers = [0, *(child.node_id for node in graph.nodes for child in node.children)]
    for slot in (slot for node in graph.nodes for slot in node.slot_variables):
        numbers += [slot.original_variable_node_id, slot.slot_variable_node_id]
    if min(numbers) < 0 or max(numbers) >= len(graph.nodes):
        raise FormatError("its object graph has an edge to nowhere")
    return graph


def names_in(path: str) -> list[str]:
    """The edge names in a key's path, which escapes a dot as ".." and a slash as ".S"."""
    names = path.split("/") if path else []
    return [".".join(part.replace(".S", "/") for part in name.split("..")) for name in names]


def edges_of(graph: Any) -> list[dict[str, Any]]:
    """Each node's edges by name."""
    return [{child.local_name: child for child in node.children} for node in graph.nodes]


def route(edges: Sequence[Mapping[str, Any]], names: Sequence[str]) -> list[int] | None:
    """The root and each node along the path `names`, or None if an edge is missing."""
    nodes = [0]
    for name in names:
        if name not in edges[nodes[-1]]:
            return None
        nodes.append(edges[nodes[-1]][name].node_id)
    return nodes


def cut_off(graph: Any, numbers: Container[int]) -> None:
    """Empties some nodes and removes the edges to them. The others keep their numbers."""
    for number, node in enumerate(graph.nodes):
        if number in numbers:
            node.Clear()
        _remove(node.children, lambda child: child.node_id in numbers)
        _remove(
            node.slot_variables,
            lambda s: s.slot_variable_node_id in numbers or s.original_variable_node_id in numbers,
        )


def _remove(field: Any, unwanted: Callable[[Any], bool]) -> None:
    for position in reversed(range(len(field))):
        if unwanted(field[position]):
            del field[position]
