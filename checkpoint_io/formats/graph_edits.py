"""Edits an object graph to fit keys that have been dropped or renamed."""

from __future__ import annotations

import collections
import functools
import itertools
import re
from collections.abc import Iterable, Mapping

from checkpoint_io.bundle import graphs
from checkpoint_io.errors import MismatchError
from checkpoint_io.formats.keras_graph import KERAS_STATE
from checkpoint_io.pairing.name_pairs import common_start
from checkpoint_io.restore.object_graph import ATTRIBUTES, GraphProto

_Path = tuple[str, ...]
# What follows an object's path in its keys. An object may have several keys, as a table has.
_ENDING = re.compile(f"{re.escape(ATTRIBUTES)}.*|{re.escape(KERAS_STATE)}.*", re.DOTALL)


def follow_keys(graph: GraphProto, new_keys: Mapping[str, str], all_keys: Iterable[str]) -> None:
    """Edits the graph of a copy. `new_keys` maps each key that stays to its new name.

    A renamed variable can be reached by its old path and by its new one, so that stock TensorFlow
    restores it into the old code and the new.
    """
    if key := changed_ending(new_keys):
        ending = "".join(_ENDING.findall(key))
        problem = f"Renaming {key} to {new_keys[key]} must keep the ending {ending}"
        raise MismatchError(f"{problem}, which a restore needs.")
    kept = {_object_of(key) for key in new_keys if ATTRIBUTES in key}
    for key in all_keys:
        if key not in new_keys and ATTRIBUTES in key and _object_of(key) in kept:
            raise MismatchError(f"{key} can only be left out with all of its object.")
    dropped = {
        node_id
        for node_id, node in enumerate(graph.nodes)
        if any(_object_of(attribute.checkpoint_key) not in kept for attribute in node.attributes)
    }
    graphs.cut_off(graph, dropped)
    move_nodes(graph, new_keys, keeps_old_paths=True)
    rename_keys(graph, new_keys)


def changed_ending(new_keys: Mapping[str, str]) -> str | None:
    """A key whose new name is no place in an object graph, if there is any."""
    changed = (
        k for k, new in new_keys.items() if new != k and _ENDING.findall(k) != _ENDING.findall(new)
    )
    return next((key for key in changed if _ENDING.search(key)), None)


def rename_keys(graph: GraphProto, new_keys: Mapping[str, str]) -> None:
    """Gives the nodes their new keys, and cuts off each other node whose key is taken over."""
    paths: dict[str, str] = {}
    for key, new in new_keys.items():
        if ATTRIBUTES in key and paths.setdefault(_object_of(key), _object_of(new)) != _object_of(
            new
        ):
            raise MismatchError(f"{key} can only be renamed with all of its object.")
    taken, replaced = set(paths.values()), set()
    for node_id, node in enumerate(graph.nodes):
        for attribute in node.attributes:
            path = _object_of(attribute.checkpoint_key)
            if path in paths:
                attribute.checkpoint_key = paths[path] + attribute.checkpoint_key[len(path) :]
            elif path in taken:
                replaced.add(node_id)
    graphs.cut_off(graph, replaced)


def move_nodes(graph: GraphProto, new_keys: Mapping[str, str], keeps_old_paths: bool) -> None:
    """Moves the largest parts that move as a whole, so that objects keep what is inside them."""
    edges = graphs.edges_of(graph)
    moves = _whole_moves(new_keys)
    routes = {start: route for start in moves if (route := graphs.route(edges, start))}
    for start, route in () if keeps_old_paths else routes.items():
        if edge := edges[route[-2]].pop(start[-1], None):
            edge.local_name = _disabled(start[-1])
    for start, route in routes.items():
        parent, (*outer, last) = 0, moves[start]
        for name in outer:
            if name not in edges[parent]:
                children = graph.nodes[parent].children
                edges[parent][name] = children.add(local_name=name, node_id=len(edges))
                graph.nodes.add()
                edges.append({})
            parent = edges[parent][name].node_id
        if last in edges[parent]:
            edges[parent][last].local_name = _disabled(last)
        edges[parent][last] = graph.nodes[parent].children.add(local_name=last, node_id=route[-1])


def _whole_moves(new_keys: Mapping[str, str]) -> dict[_Path, _Path]:
    # A legacy slot has no path, and follows its variable and its optimizer.
    with_paths = (key for key in new_keys if _ENDING.search(key) and "/.OPTIMIZER_SLOT/" not in key)
    paths = {_node_path(key): _node_path(new_keys[key]) for key in with_paths}
    leaving: dict[_Path, list[_Path]] = {}
    arriving: collections.Counter[_Path] = collections.Counter()
    for old, new in paths.items():
        for depth in range(1, len(old) + 1):
            leaving.setdefault(old[:depth], []).append(old)
        arriving.update(new[:depth] for depth in range(1, len(new) + 1))

    @functools.cache
    def is_whole(start: _Path, end: _Path) -> bool:
        inside = leaving.get(start, ())
        moved = all(paths[old] == end + old[len(start) :] for old in inside)
        return moved and 0 < len(inside) == arriving[end]

    moves: dict[_Path, _Path] = {}
    for old, new in paths.items():
        shared = len(common_start([old[::-1], new[::-1]])) if old != new else -1
        cuts = ((old[: len(old) - n], new[: len(new) - n]) for n in range(shared, -1, -1))
        moves.update(itertools.islice((cut for cut in cuts if is_whole(*cut)), 1))
    return moves


def _object_of(key: str) -> str:
    return key.partition(ATTRIBUTES)[0]


def _node_path(key: str) -> _Path:
    return tuple(graphs.names_in(_ENDING.sub("", key)))


def _disabled(name: str) -> str:
    """The name for an edge that no object has. TensorFlow's messages need a path to each node."""
    return f"<{name}>"
