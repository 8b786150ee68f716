"""Gives each Keras weight the value of its own layer.

TensorFlow follows edges by name, and Keras names some of them by position. As TensorFlow reaches
each such list, its edges are renamed to lead to the layers that they now belong to.
"""

from __future__ import annotations

import re
import weakref
from collections.abc import Container, Iterable, Mapping
from typing import Any

from checkpoint_io.formats.keras_graph import full_name, is_seed, note_of, retired
from checkpoint_io.keras.graph.binding import Binder
from checkpoint_io.keras.graph.outlines import Outline, SavedLayers, outline_of, reach
from checkpoint_io.keras.private.derived import EXTRAS, can_have_extras
from checkpoint_io.keras.private.layers import (
    all_layers,
    inherits_from,
    inner_layers,
    is_any_keras_layer,
    is_keras3_layer,
    is_step,
    own_variables,
    routes_in,
    wiring_of,
)
from checkpoint_io.keras.private.tracking import children_of, is_node_on_jax, is_trackable
from checkpoint_io.pairing import routes
from checkpoint_io.pairing.alignment import AMBIGUOUS, Aligner, Member, pair_layers
from sharding_policies.errors import listing

_NUMBERED = re.compile(r"(layer-|layer_with_weights-|)([0-9]{1,9})")
# The saved and the present order of a model's connections. One without branches has none.
_Wirings = tuple[list[str], list[str]]


class LayerMatcher:
    """The layers of one restore."""

    def __init__(self, graph: Any, saved: SavedLayers, binder: Binder) -> None:
        self._graph, self._saved, self._binder = graph, saved, binder
        self._waiting: list[tuple[int, Any]] = []
        self._wirings: dict[int, _Wirings] = {}  # For the lists of each model.
        self._kinds: set[str] = set()
        self.layers: list[weakref.ref[Any]] = []  # All that have been paired.

    def visit(self, number: int, obj: Any) -> None:
        """Takes an object that TensorFlow has just paired with a node, before it goes on."""
        if is_any_keras_layer(obj):
            self._waiting.append((number, obj))
            match_depth(self._graph, number, obj)
            node = self._graph.nodes[number]
            wirings = _wirings_of(obj, note_of(node).get("paths", {}), "")
            self._wirings |= {child.node_id: wirings for child in node.children if wirings[1]}
            if not is_keras3_layer(obj):
                children = children_of(obj)
                layers = {name: c for name, c in children.items() if _NUMBERED.fullmatch(name)}
                self._renumber(number, layers, wirings)
        elif (
            isinstance(obj, list | tuple)
            and any(map(is_any_keras_layer, obj))
            and all(is_step(item) or not _is_node(item) for item in obj)
        ):
            layers = {str(at): item for at, item in enumerate(obj) if is_any_keras_layer(item)}
            self._renumber(number, layers, self._wirings.get(number, ([], [])))

    def _renumber(self, number: int, layers: Mapping[str, Any], wirings: _Wirings) -> None:
        node = self._graph.nodes[number]
        edges = [child for child in node.children if _NUMBERED.fullmatch(child.local_name)]
        edges.sort(key=lambda child: _position(child.local_name))
        names = sorted(layers, key=_position)
        # tf_keras has a second edge to each layer with weights.
        saved = _first_names((child.node_id, child.local_name) for child in edges)
        present = _first_names((id(layers[name]), name) for name in names)
        if not saved or not present:
            return
        outlines = {name: self._saved.of_node(n) for n, name in saved.items()}
        pairs = self._pair(outlines, {name: layers[name] for name in present.values()}, wirings)
        if pairs is None:
            return
        targets = {child.local_name: child.node_id for child in edges}
        for child in edges:
            child.local_name = retired(child.local_name)
        for name in names:
            if (partner := pairs.get(present[id(layers[name])])) is not None:
                node.children.add(local_name=name, node_id=targets[partner])

    def _pair(
        self,
        saved: Mapping[str, Outline],
        layers: Mapping[str, Any],
        wirings: _Wirings,
        skip: Container[int] = (),
    ) -> dict[str, str] | None:
        """The saved place for each present one. None leaves unbuilt layers by position."""
        present = {
            place: outline_of(layer, skip, self._binder.has_own_values)
            for place, layer in layers.items()
        }
        for layer in layers.values():
            self._kinds.update(type(inner).__name__ for inner in all_layers(layer))
        old, new = ([p for p, o in side.items() if o.member.shapes] for side in (saved, present))
        unbuilt = [layer for layer in layers.values() if not _is_built(layer)]
        if unbuilt and len(new) <= len(old) and self._differ(saved, old, present, new):
            if list(saved) == list(present) and not self._has_moved(saved, present):
                return None
            if len(new) < len(old):
                self._refuse_unbuilt(*unbuilt)
                return {}
        pairs, ambiguous = pair_layers(
            self._members(saved, old),
            self._members(present, new),
            self._kinds,
            branching=bool(wirings[1]),
            same_places=old == new,
            wirings=wirings,
            skips=self._binder.skips,
        )
        if ambiguous:
            self._binder.refuse(listing(ambiguous), AMBIGUOUS)
        # Seeds are no weights, so their layers pair as well as they can and never refuse.
        old, new = (
            [p for p, o in side.items() if o.has_seeds and not o.member.shapes]
            for side in (saved, present)
        )
        members = [saved[place].member for place in old], [present[place].member for place in new]
        aligner = Aligner(*members, self._kinds, bool(wirings[1]), same_places=old == new)
        named = {new[at]: old[other] for at, other in aligner.pairs.items()}
        rest = [place for place in old if place not in named.values()]
        return pairs | named | dict(zip((p for p in new if p not in named), rest, strict=False))

    def _has_moved(self, saved: Mapping[str, Outline], present: Mapping[str, Outline]) -> bool:
        """Whether a name that the user gave is in another place than it was."""
        given = Aligner([], [], self._kinds).is_given
        was = {o.member.name: place for place, o in saved.items() if given(o.member.name)}
        return any(was.get(o.member.name, place) != place for place, o in present.items())

    @staticmethod
    def _differ(
        saved: Mapping[str, Outline], old: list[str], present: Mapping[str, Outline], new: list[str]
    ) -> bool:
        return [saved[p].member.shapes for p in old] != [present[p].member.shapes for p in new]

    def _members(self, outlines: Mapping[str, Outline], places: list[str]) -> dict[str, Member]:
        members = {}
        for place in places:
            member, infos, _ = outlines[place]
            excused = bool(infos) and not any(map(self._binder.selects, infos))
            excluded = excused and all(map(self._binder.excludes, infos))
            members[place] = member._replace(excused=excused, excluded=excluded)
        return members

    def _refuse_unbuilt(self, *layers: Any) -> None:
        self._binder.refuse(
            listing([layer.name for layer in layers]),
            "not built, and a deferred restore could not tell which saved values belong here. "
            "Build the model first: call it on a batch, or give it an Input",
        )

    def settle(self) -> None:
        """Pairs what is outside TensorFlow's graph, once TensorFlow has paired what is inside."""
        waiting, self._waiting = self._waiting, []
        in_graph: set[int] = set()
        for _, layer in waiting:
            if id(layer) not in in_graph:
                in_graph.update(map(id, reach(layer, in_graph, hidden=False)))
        in_graph |= self._binder.bound()
        for number, layer in waiting:
            names = note_of(self._graph.nodes[number]).get("paths", {})
            self._fill(layer, self._saved.places(number), names, "", in_graph)

    def _fill(
        self,
        layer: Any,
        places: Mapping[str, int | str],
        names: Mapping[str, str],
        stem: str,
        skip: set[int],
    ) -> None:
        self.layers.append(weakref.ref(layer))
        variables, inner, extras = own_variables(layer), dict[str, dict[str, int | str]](), {}
        held = routes.as_text(routes_in(layer))
        weights = {
            place: full_name(self._graph, ref)
            if isinstance(ref, int)
            else names.get(stem + place, "")
            for place, ref in places.items()
            if "/" not in place and place not in EXTRAS
        }
        paths = {p: "" if is_seed(p) else v.path for p, v in variables.items()}
        partners = routes.pair_weights(weights, paths, routes.stored(names, stem, weights), held)
        for place, ref in places.items():
            head, slash, rest = place.partition("/")
            if slash:
                inner.setdefault(head, {})[rest] = ref
            elif place in EXTRAS and isinstance(ref, str):
                extras[place] = ref
            elif place in partners:
                self._binder.bind(ref, variables[partners[place]])
            elif not layer.built and not is_seed(place):
                self._refuse_unbuilt(layer)
        if can_have_extras(layer):
            self._binder.bind_extras(layer, extras)
        hidden = {place: one for place, one in inner_layers(layer).items() if id(one) not in skip}
        # A layer that two others share is filled under the first.
        saved = {
            place: self._saved.of_state(names.get(f"{stem}{place}/", ""), inner[place].values())
            for place in sorted(inner, key=lambda place: (len(place), place))
            if not all(map(self._binder.is_taken, inner[place].values()))
        }
        if not saved:
            return
        if not hidden and not layer.built:
            self._refuse_unbuilt(layer)
        pairs: dict[str, str] = {}
        for old, new in routes.groups(saved, hidden, routes.stored(names, stem, saved), held):
            sides = {p: saved[p] for p in old}, {p: hidden[p] for p in new}
            found = self._pair(*sides, _wirings_of(layer, names, stem), skip)
            pairs |= {place: place for place in old} if found is None else found
        for place, partner in pairs.items():
            skip.add(id(hidden[place]))
            self._fill(hidden[place], inner[partner], names, f"{stem}{partner}/", skip)


def _wirings_of(model: Any, noted: Mapping[str, str], stem: str) -> _Wirings:
    return noted.get(routes.WIRING + stem, "").splitlines(), wiring_of(model)


def _is_node(obj: Any) -> bool:
    return is_trackable(obj) or is_node_on_jax(obj)


def _position(name: str) -> tuple[bool, int]:
    return name.startswith("layer_with_weights-"), int(name.rpartition("-")[2])


def _first_names(edges: Iterable[tuple[int, str]]) -> dict[int, str]:
    names: dict[int, str] = {}
    for target, name in edges:
        names.setdefault(target, name)
    return names


def _is_built(layer: Any) -> bool:
    return all(inner.built for inner in all_layers(layer))


_INNER, _STEPS = "_functional", "_operations"


def match_depth(graph: Any, number: int, model: Any) -> None:
    """Moves the list of a saved model's layers to the depth where the present model has its own."""
    if not is_keras3_layer(model):
        return
    node = graph.nodes[number]
    edges = {child.local_name: child for child in node.children}
    if _INNER in edges and _STEPS not in edges and inherits_from(model, "Functional"):
        inner = graph.nodes[edges[_INNER].node_id]
        node.children.extend(child for child in inner.children if child.local_name == _STEPS)
        edges[_INNER].local_name = retired(_INNER)
    elif _STEPS in edges and _INNER not in edges and inherits_from(model, "Sequential"):
        graph.nodes.add().children.append(edges[_STEPS])
        node.children.add(local_name=_INNER, node_id=len(graph.nodes) - 1)
        edges[_STEPS].local_name = retired(_STEPS)
