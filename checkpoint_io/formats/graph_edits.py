"""Edits an object graph to fit keys that have been dropped, renamed, or saved by name."""

from __future__ import annotations

import collections
import functools
import itertools
import re
from collections.abc import Mapping

from checkpoint_io.bundle import graphs
from checkpoint_io.bundle.entries import OBJECT_GRAPH_KEY
from checkpoint_io.errors import MismatchError
from checkpoint_io.formats.keras_graph import KERAS_STATE, disabled_edge
from checkpoint_io.pairing.name_pairs import common_start
from checkpoint_io.pairing.rules import RestoreRules
from checkpoint_io.restore.matching import Matcher
from checkpoint_io.restore.object_graph import (
    VALUE,
    VALUE_SUFFIX,
    EdgeProto,
    GraphProto,
    ObjectGraph,
)
from checkpoint_io.restore.reader import Reader
from sharding_policies.errors import printable

_Path = tuple[str, ...]
_ENDING = re.compile(rf"/\.ATTRIBUTES/.*|{re.escape(KERAS_STATE)}.*", re.DOTALL)
_ATTRIBUTES = "/.ATTRIBUTES/"


def follow_keys(graph: GraphProto, new_keys: Mapping[str, str]) -> None:
    """Edits the graph for `new_keys`, which maps each key that stays to its new name.

    A renamed variable can be reached by its old path and by its new one, so that stock TensorFlow
    restores it into the old code and the new.
    """
    dropped, moves = set(), []
    for node_id, node in enumerate(graph.nodes):
        keys = [attribute.checkpoint_key for attribute in node.attributes]
        if dropped_keys := [key for key in keys if key not in new_keys]:
            if len(dropped_keys) < len(keys):
                raise MismatchError(
                    f"{dropped_keys[0]} can only be left out with all of its object."
                )
            dropped.add(node_id)
            continue
        for attribute, key in zip(node.attributes, keys, strict=True):
            attribute.checkpoint_key = new = new_keys[key]
            if new != key:
                moves.append((node_id, *_edge_names(key, new, _ATTRIBUTES)))
    graphs.cut_off(graph, dropped)
    edges = graphs.edges_of(graph)
    for key, new in new_keys.items():
        if new != key and KERAS_STATE in key:  # No node has it; its path names its layer.
            old_names, new_names = _edge_names(key, new, KERAS_STATE)
            if to_layer := graphs.route(edges, old_names):
                moves.append((to_layer[-1], old_names, new_names))
    routes = [(node_id, graphs.route(edges, old), new) for node_id, old, new in moves]
    for node_id, route, names in routes:
        if route is not None:  # A slot belongs to its variable, and has no path.
            _add_path(graph, edges, route[1:], names, node_id)


def _edge_names(old: str, new: str, mark: str) -> tuple[list[str], list[str]]:
    (old_path, _, ending), (new_path, _, new_ending) = (key.partition(mark) for key in (old, new))
    if new_ending != ending:
        problem = f"Renaming {old} to {new} must keep the ending {mark}{ending}"
        raise MismatchError(f"{problem}, which a restore needs.")
    return graphs.names_in(old_path), graphs.names_in(new_path)


def _add_path(
    graph: GraphProto,
    edges: list[dict[str, EdgeProto]],
    route: list[int],
    names: list[str],
    end: int,
) -> None:
    parent = 0
    for depth, name in enumerate(names, start=1):
        remaining = len(names) - depth
        if name not in edges[parent]:
            # Join the old path as far from its end, so that optimizers and their slots come along.
            joins = remaining < len(route) and route[-1 - remaining] != parent
            target = route[-1 - remaining] if joins else len(graph.nodes)
            if not joins:
                graph.nodes.add()
                edges.append({})
            edges[parent][name] = graph.nodes[parent].children.add(local_name=name, node_id=target)
        if not remaining:
            edges[parent][name].node_id = end
        parent = edges[parent][name].node_id


def _keeps_endings(new_keys: Mapping[str, str]) -> bool:
    """Whether the new keys still name places in an object graph."""
    return all(_ENDING.findall(old) == _ENDING.findall(new) for old, new in new_keys.items())


def _move_nodes(graph: GraphProto, new_keys: Mapping[str, str]) -> None:
    """Moves the largest parts that move as a whole, so that layers keep what is inside them."""
    paths = {_node_path(old): _node_path(new) for old, new in new_keys.items()}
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
    edges = graphs.edges_of(graph)
    routes = {start: route for start in moves if (route := graphs.route(edges, start))}
    for start, route in routes.items():
        edges[route[-2]].pop(start[-1]).local_name = disabled_edge(start[-1])
    for start, route in routes.items():
        parent = 0
        for name in moves[start]:
            if name not in edges[parent]:
                edges[parent][name] = graph.nodes[parent].children.add(
                    local_name=name, node_id=len(edges)
                )
                graph.nodes.add()
                edges.append({})
            edge, parent = edges[parent][name], edges[parent][name].node_id
        edge.node_id = route[-1]


def _node_path(key: str) -> _Path:
    return tuple(graphs.names_in(_ENDING.sub("", key)))


def graph_by_keys(graph: ObjectGraph, matcher: Matcher) -> tuple[GraphProto, dict[str, str]]:
    """Builds the graph that the checkpoint would have if the live objects had saved its keys.

    Objects with no stored values are cut off, and unused keys become children of the root, so that
    the status assertions work as usual. A variable whose own key is absent is looked up by its path
    and then its name, as TF1 saved it. The keys found that way are returned too, as aliases.
    """
    proto, aliases, absent, used = graph.proto, {}, set(), {OBJECT_GRAPH_KEY}
    for node_id, (obj, node) in enumerate(zip(graph.objects, proto.nodes, strict=True)):
        for attribute in node.attributes:
            key = attribute.checkpoint_key
            if key not in matcher.available and attribute.name == VALUE:
                path = key.removesuffix(VALUE_SUFFIX)
                names = path, getattr(obj, "path", ""), attribute.full_name
                key = next((name for name in names if name and name in matcher.available), key)
                aliases[attribute.checkpoint_key] = key
            if key in matcher.available:
                used.add(key)
            else:
                absent.add(node_id)
    graphs.cut_off(proto, absent)
    for key in matcher.available:
        if key not in used and KERAS_STATE not in key:
            proto.nodes[0].children.add(node_id=len(proto.nodes), local_name=f"<{printable(key)}>")
            proto.nodes.add().attributes.add(name=VALUE, checkpoint_key=printable(key))
    return proto, aliases


def follow_renames(graph: GraphProto, reader: Reader, rules: RestoreRules) -> dict[str, str] | None:
    """Edits a graph for the rules' renames, and returns the new keys; None if that cannot be."""
    reader.attach_names()
    tensors = {key: t for key, t in reader.tensors.items() if key != OBJECT_GRAPH_KEY}
    new_keys = {key: rules._rename(key) for key, t in tensors.items() if rules._selects(t.info())}
    if not _keeps_endings(new_keys):
        return None
    places = dict(new_keys)
    if isinstance(rules.rename, Mapping):  # A function may expect nothing but real keys.
        plain = (tensors[key].label.plain_key for key in new_keys)
        places |= {key: rules._rename(key) for key in plain if key}
    _move_nodes(graph, places)
    for node in graph.nodes:
        for attribute in node.attributes:
            key = attribute.checkpoint_key
            attribute.checkpoint_key = new_keys.get(key, key)
    return new_keys
