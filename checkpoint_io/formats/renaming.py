"""Moves the parts of an object graph as a rename moves their keys."""

from __future__ import annotations

import collections
import functools
import itertools
import re
from collections.abc import Mapping
from typing import Any

from checkpoint_io.bundle import graphs
from checkpoint_io.formats.keras_graph import KERAS_STATE, retired
from checkpoint_io.pairing.name_pairs import common_start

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
