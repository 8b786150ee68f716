"""Keeps an object graph true to keys that have been dropped or renamed."""

from __future__ import annotations

import collections
import functools
import itertools
import re
from collections.abc import Mapping
from typing import Any

from checkpoint_io.bundle import graphs
from checkpoint_io.bundle.entries import OBJECT_GRAPH_KEY
from checkpoint_io.errors import MismatchError
from checkpoint_io.formats.keras_graph import KERAS_STATE, retired
from checkpoint_io.pairing.name_pairs import common_start
from checkpoint_io.restore.matching import Matcher
from checkpoint_io.restore.object_graph import VALUE, VALUE_SUFFIX, ObjectGraph
from sharding_policies.errors import printable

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


Path = tuple[str, ...]
_ENDING = re.compile(rf"/\.ATTRIBUTES/.*|{re.escape(KERAS_STATE)}.*", re.DOTALL)


def keeps_endings(new_keys: Mapping[str, str]) -> bool:
    """Whether the new keys still name places in an object graph."""
    return all(_ENDING.findall(old) == _ENDING.findall(new) for old, new in new_keys.items())


def move_nodes(graph: Any, new_keys: Mapping[str, str]) -> None:
    """Moves the largest parts that move as a whole, so that layers keep what is inside them."""
    paths = {_path(old): _path(new) for old, new in new_keys.items()}
    leaving: dict[Path, list[Path]] = {}
    arriving: collections.Counter[Path] = collections.Counter()
    for old, new in paths.items():
        for depth in range(1, len(old) + 1):
            leaving.setdefault(old[:depth], []).append(old)
        arriving.update(new[:depth] for depth in range(1, len(new) + 1))

    @functools.cache
    def is_whole(start: Path, end: Path) -> bool:
        inside = leaving.get(start, ())
        moved = all(paths[old] == end + old[len(start) :] for old in inside)
        return moved and 0 < len(inside) == arriving[end]

    moves: dict[Path, Path] = {}
    for old, new in paths.items():
        shared = len(common_start([old[::-1], new[::-1]])) if old != new else -1
        cuts = ((old[: len(old) - n], new[: len(new) - n]) for n in range(shared, -1, -1))
        moves.update(itertools.islice((cut for cut in cuts if is_whole(*cut)), 1))
    edges = graphs.edges_of(graph)
    routes = {start: route for start in moves if (route := graphs.route(edges, start))}
    for start, route in routes.items():
        edges[route[-2]].pop(start[-1]).local_name = retired(start[-1])
    for start, route in routes.items():
        at = 0
        for name in moves[start]:
            if name not in edges[at]:
                edges[at][name] = graph.nodes[at].children.add(local_name=name, node_id=len(edges))
                graph.nodes.add()
                edges.append({})
            edge, at = edges[at][name], edges[at][name].node_id
        edge.node_id = route[-1]


def _path(key: str) -> Path:
    return tuple(graphs.names_in(_ENDING.sub("", key)))


def graph_by_keys(graph: ObjectGraph, matcher: Matcher) -> tuple[Any, dict[str, str]]:
    """Makes the graph that the checkpoint would have if these objects had saved its keys.

    Objects whose values are not there are cut off, and keys that nothing takes are hung on the
    root, so that the status assertions work as usual. A variable whose own key is not there is
    looked for under its path and then its name, as TF1 saved it; those finds are returned too.
    """
    proto, aliases, absent, used = graph.proto, {}, set(), {OBJECT_GRAPH_KEY}
    for number, (obj, node) in enumerate(zip(graph.objects, proto.nodes, strict=True)):
        for attribute in node.attributes:
            key = attribute.checkpoint_key
            if key not in matcher.available and attribute.name == VALUE:
                names = (
                    key.removesuffix(VALUE_SUFFIX),
                    getattr(obj, "path", ""),
                    attribute.full_name,
                )
                key = next((name for name in names if name and name in matcher.available), key)
                aliases[attribute.checkpoint_key] = key
            if key in matcher.available:
                used.add(key)
            else:
                absent.add(number)
    graphs.cut_off(proto, absent)
    for key in matcher.available:
        if key not in used and KERAS_STATE not in key:
            proto.nodes[0].children.add(node_id=len(proto.nodes), local_name=f"<{printable(key)}>")
            proto.nodes.add().attributes.add(name=VALUE, checkpoint_key=printable(key))
    return proto, aliases
