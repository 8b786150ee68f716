"""Pairs what two Keras 3 layers hold in lists and dicts, by the routes that lead to it.

Keras lists those in the order of creation, and weights by whether they are frozen. A route,
such as `["heads", "price", 0]`, depends on neither.
"""

from __future__ import annotations

import collections
import json
import re
from collections.abc import Collection, Mapping

Routes = Mapping[str, list[str | int]]  # By place.
_ROUTE = "route:"
WIRING = "wiring:"  # In an annotation, the `wiring_of` a model, with one name on each line.
_DEFAULT_NAME = re.compile(r"variable(_[0-9]+)?")


def as_annotation(scope: str, routes: Routes) -> dict[str, str]:
    """The routes as entries of an annotation. A plain attribute is in the graph already."""
    return {_ROUTE + scope + place: text for place, text in as_text(routes).items()}


def stored(paths: Mapping[str, str], scope: str, places: Collection[str]) -> dict[str, str]:
    """The annotated route to each place that has one, as text."""
    prefix = _ROUTE + scope
    return {place: paths[prefix + place] for place in places if prefix + place in paths}


def as_text(routes: Routes) -> dict[str, str]:
    """Live routes, in the form that `stored` gives."""
    return {place: json.dumps(route) for place, route in routes.items() if len(route) > 1}


def pair_weights(
    saved: Mapping[str, str],
    live: Mapping[str, str],
    saved_routes: Mapping[str, str],
    routes: Mapping[str, str],
) -> dict[str, str]:
    """The live place for each saved one, from weights' paths: by name, route, then place."""
    pairs: dict[str, str] = {}
    for old, new in ((_custom_names(saved), _custom_names(live)), (saved_routes, routes)):
        taken = set(pairs.values())
        free = {mark: place for place, mark in new.items() if place not in taken}
        pairs |= {p: free[mark] for p, mark in old.items() if mark in free and p not in pairs}
    left = live.keys() - pairs.values()
    for place in saved.keys() & left - pairs.keys():
        if place not in saved_routes or _head(saved_routes[place]) != _head(routes.get(place, "")):
            pairs[place] = place
    return pairs


def groups(
    saved: Collection[str],
    live: Collection[str],
    saved_routes: Mapping[str, str],
    routes: Mapping[str, str],
) -> list[tuple[list[str], list[str]]]:
    """The saved and live layers of each list or dict entry. The others make one group."""
    heads = {*map(_head, saved_routes.values())} & {*map(_head, routes.values())}
    found: dict[str, tuple[list[str], list[str]]] = {}
    for side, (places, known) in enumerate([(saved, saved_routes), (live, routes)]):
        for place in places:
            route = known.get(place, "")
            holder = re.sub(r"(, [0-9]+)+\]$", "]", route) if _head(route) in heads else ""
            found.setdefault(holder, ([], []))[side].append(place)
    return [group for group in found.values() if group[0]]


def _head(route: str) -> str:
    return route.partition(",")[0]


def _custom_names(paths: Mapping[str, str]) -> dict[str, str]:
    """The weights' names that are custom and unique, by place."""
    names = {place: path.rpartition("/")[2] for place, path in paths.items()}
    counts = collections.Counter(names.values())
    unique = {place: name for place, name in names.items() if name and counts[name] == 1}
    return {place: name for place, name in unique.items() if not _DEFAULT_NAME.fullmatch(name)}
