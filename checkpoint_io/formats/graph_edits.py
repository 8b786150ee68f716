"""Keeps an object graph true to keys that have been dropped or renamed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from checkpoint_io.bundle import graphs
from checkpoint_io.errors import MismatchError
from checkpoint_io.formats.keras_graph import KERAS_STATE

_ATTRIBUTES = "/.ATTRIBUTES/"


def follow_keys(graph: Any, new_keys: Mapping[str, str]) -> None:
    """Edits the graph for `new_keys`, which maps each key that stays to its new name.

    A renamed variable can be reached by its old path and by its new one, so that stock TensorFlow
    restores it into the old code and the new.
    """
    gone, moves = set(), []
    for number, node in enumerate(graph.nodes):
        keys = [attribute.checkpoint_key for attribute in node.attributes]
        if lost := [key for key in keys if key not in new_keys]:
            if len(lost) < len(keys):
                raise MismatchError(f"{lost[0]} can only be left out with all of its object.")
            gone.add(number)
            continue
        for attribute, key in zip(node.attributes, keys, strict=True):
            attribute.checkpoint_key = new = new_keys[key]
            if new != key:
                moves.append((number, *_paths(key, new, _ATTRIBUTES)))
    graphs.cut_off(graph, gone)
    edges = graphs.edges_of(graph)
    for key, new in new_keys.items():
        if new != key and KERAS_STATE in key:  # No node has it; its path names its layer.
            old_names, new_names = _paths(key, new, KERAS_STATE)
            if to_layer := graphs.route(edges, old_names):
                moves.append((to_layer[-1], old_names, new_names))
    routes = [(number, graphs.route(edges, old), new) for number, old, new in moves]
    for number, route, names in routes:
        if route is not None:  # Slots hang on their variables, not on a path.
            _add_path(graph, edges, route[1:], names, number)


def _paths(old: str, new: str, mark: str) -> tuple[list[str], list[str]]:
    (old_path, _, ending), (new_path, _, new_ending) = (key.partition(mark) for key in (old, new))
    if new_ending != ending:
        raise MismatchError(
            f"Renaming {old} to {new} must keep the ending {mark}{ending}, "
            + "which a restore needs."
        )
    return graphs.names_in(old_path), graphs.names_in(new_path)


def _add_path(
    graph: Any, edges: list[dict[str, Any]], route: list[int], names: list[str], end: int
) -> None:
    at = 0
    for depth, name in enumerate(names, start=1):
        left = len(names) - depth
        if name not in edges[at]:
            # Join the old path as far from its end, so that optimizers and their slots come along.
            joins = left < len(route) and route[-1 - left] != at
            target = route[-1 - left] if joins else len(graph.nodes)
            if not joins:
                graph.nodes.add()
                edges.append({})
            edges[at][name] = graph.nodes[at].children.add(local_name=name, node_id=target)
        if not left:
            edges[at][name].node_id = end
        at = edges[at][name].node_id
