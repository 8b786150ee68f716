"""Pairs what two Keras 3 layers hold in lists and dicts, by the routes that lead to it.

Keras lists those in the order of their making, and weights by whether they are frozen. A route,
such as `["heads", "price", 0]`, depends on neither.
"""

from __future__ import annotations

import collections
import json
import re
from collections.abc import Collection, Mapping

Routes = Mapping[str, list[str | int]]  # By place.
_MARK = "route:"
WIRING = "wiring:"  # In a note, the `wiring_of` a model, with one name on each line.
_DEFAULT_NAME = re.compile(r"variable(_[0-9]+)?")


def noted(stem: str, routes: Routes) -> dict[str, str]:
    """The entries for a layer's note. A plain attribute is in the object graph already."""
    return {_MARK + stem + place: json.dumps(r) for place, r in routes.items() if len(r) > 1}


def stored(paths: Mapping[str, str], stem: str, places: Collection[str]) -> dict[str, str]:
    """The noted route to each place that has one, as text."""
    return {p: paths[_MARK + stem + p] for p in places if _MARK + stem + p in paths}


def as_text(routes: Routes) -> dict[str, str]:
    """Present routes, in the form that `stored` gives."""
    return {place: json.dumps(route) for place, route in routes.items() if len(route) > 1}


def pair_weights(
    saved: Mapping[str, str],
    present: Mapping[str, str],
    saved_routes: Mapping[str, str],
    routes: Mapping[str, str],
) -> dict[str, str]:
    """The present place for each saved one, from weights' paths: by name, route, then place."""
    pairs: dict[str, str] = {}
    for old, new in ((_given(saved), _given(present)), (saved_routes, routes)):
        taken = set(pairs.values())
        free = {mark: place for place, mark in new.items() if place not in taken}
        pairs |= {p: free[mark] for p, mark in old.items() if mark in free and p not in pairs}
    left = present.keys() - pairs.values()
    for place in saved.keys() & left - pairs.keys():
        if place not in saved_routes or _head(saved_routes[place]) != _head(routes.get(place, "")):
            pairs[place] = place
    return pairs


def groups(
    saved: Collection[str],
    present: Collection[str],
    saved_routes: Mapping[str, str],
    routes: Mapping[str, str],
) -> list[tuple[list[str], list[str]]]:
    """The saved and present layers of each list or dict entry. The others make one group."""
    heads = {*map(_head, saved_routes.values())} & {*map(_head, routes.values())}
    found: dict[str, tuple[list[str], list[str]]] = {}
    for side, (places, known) in enumerate([(saved, saved_routes), (present, routes)]):
        for place in places:
            route = known.get(place, "")
            holder = re.sub(r"(, [0-9]+)+\]$", "]", route) if _head(route) in heads else ""
            found.setdefault(holder, ([], []))[side].append(place)
    return [group for group in found.values() if group[0]]


def _head(route: str) -> str:
    return route.partition(",")[0]


def _given(paths: Mapping[str, str]) -> dict[str, str]:
    names = {place: path.rpartition("/")[2] for place, path in paths.items()}
    counts = collections.Counter(names.values())
    return {
        p: n for p, n in names.items() if n and counts[n] == 1 and not _DEFAULT_NAME.fullmatch(n)
    }
