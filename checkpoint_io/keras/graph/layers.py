"""Gives each Keras weight the value of its own layer.

TensorFlow follows edges by name, and Keras names some of them by position. As TensorFlow reaches
each such list, its edges are renamed to lead to the layers that they now belong to.
"""

from __future__ import annotations

import re
import weakref
from collections.abc import Container, Iterable, Mapping

from checkpoint_io.formats.keras_graph import annotation_of, disabled_edge, full_name, is_seed
from checkpoint_io.keras.graph.binding import Binder
from checkpoint_io.keras.graph.outlines import Outline, SavedLayers, descendants, outline_of
from checkpoint_io.keras.private.derived import ADAPTED_NAMES, is_adaptable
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
from checkpoint_io.keras.types import Layer
from checkpoint_io.pairing import routes
from checkpoint_io.pairing.alignment import AMBIGUOUS, Aligner, LayerSummary, pair_layers
from checkpoint_io.restore.object_graph import GraphProto, Trackable
from sharding_policies.errors import listing

_INNER, _STEPS = "_functional", "_operations"
_NUMBERED = re.compile(r"(layer-|layer_with_weights-|)([0-9]{1,9})")
# The saved and the live order of a model's connections. One without branches has none.
_Wirings = tuple[list[str], list[str]]


class LayerMatcher:
    """Pairs the layers of one restore. `visit` queues them, and `pair_remaining` ends the job."""

    def __init__(self, graph: GraphProto, saved: SavedLayers, binder: Binder) -> None:
        self._graph, self._saved, self._binder = graph, saved, binder
        self._waiting: list[tuple[int, Layer]] = []
        self._wirings: dict[int, _Wirings] = {}  # For the lists of each model.
        self._kinds: set[str] = set()
        self.layers: list[weakref.ref[Layer]] = []  # All that have been paired.

    def visit(self, node_id: int, obj: Trackable) -> None:
        """Edits the edges of a node that has just been paired, before they are followed."""
        if is_any_keras_layer(obj):
            self._waiting.append((node_id, obj))
            _match_depth(self._graph, node_id, obj)
            node = self._graph.nodes[node_id]
            wirings = _wirings_of(obj, annotation_of(node).paths, "")
            if wirings[1]:
                self._wirings |= {child.node_id: wirings for child in node.children}
            if not is_keras3_layer(obj):
                children = children_of(obj)
                layers = {name: c for name, c in children.items() if _NUMBERED.fullmatch(name)}
                self._renumber(node_id, layers, wirings)
        elif (
            isinstance(obj, list | tuple)
            and any(map(is_any_keras_layer, obj))
            and all(is_step(item) or not _is_node(item) for item in obj)
        ):
            layers = {str(i): item for i, item in enumerate(obj) if is_any_keras_layer(item)}
            self._renumber(node_id, layers, self._wirings.get(node_id, ([], [])))

    def _renumber(self, node_id: int, layers: Mapping[str, Layer], wirings: _Wirings) -> None:
        """Renames a node's numbered edges, so that each live position leads to its saved layer."""
        node = self._graph.nodes[node_id]
        edges = [child for child in node.children if _NUMBERED.fullmatch(child.local_name)]
        edges.sort(key=lambda child: _position(child.local_name))
        names = sorted(layers, key=_position)
        # tf_keras has a second edge to each layer with weights.
        saved = _first_names((child.node_id, child.local_name) for child in edges)
        live = _first_names((id(layers[name]), name) for name in names)
        if not saved or not live:
            return
        outlines = {name: self._saved.of_node(n) for n, name in saved.items()}
        pairs = self._pair(outlines, {name: layers[name] for name in live.values()}, wirings)
        if pairs is None:
            return
        targets = {child.local_name: child.node_id for child in edges}
        for child in edges:
            child.local_name = disabled_edge(child.local_name)
        for name in names:
            if (partner := pairs.get(live[id(layers[name])])) is not None:
                node.children.add(local_name=name, node_id=targets[partner])

    def _pair(
        self,
        saved: Mapping[str, Outline],
        layers: Mapping[str, Layer],
        wirings: _Wirings,
        skip: Container[int] = (),
    ) -> dict[str, str] | None:
        """The saved place for each live one, or None to pair unbuilt layers by position."""
        live = {
            place: outline_of(layer, skip, self._binder.has_own_values)
            for place, layer in layers.items()
        }
        for layer in layers.values():
            self._kinds.update(type(inner).__name__ for inner in all_layers(layer))
        old, new = _with_weights(saved), _with_weights(live)
        unbuilt = [layer for layer in layers.values() if not _is_built(layer)]
        if unbuilt and len(new) <= len(old) and _shapes(saved, old) != _shapes(live, new):
            if list(saved) == list(live) and not self._has_moved(saved, live):
                return None
            if len(new) < len(old):
                self._refuse_unbuilt(*unbuilt)
                return {}
        pairs, ambiguous = pair_layers(
            self._summaries(saved, old),
            self._summaries(live, new),
            self._kinds,
            branching=bool(wirings[1]),
            same_places=old == new,
            wirings=wirings,
            skip_mismatch=self._binder.matcher.skip_mismatch,
        )
        if ambiguous:
            self._binder.matcher.refuse(listing(ambiguous), AMBIGUOUS)
        # Seeds are not weights, so their layers pair as well as they can and never refuse.
        old, new = _with_only_seeds(saved), _with_only_seeds(live)
        summaries = [saved[place].summary for place in old], [live[place].summary for place in new]
        aligner = Aligner(*summaries, self._kinds, bool(wirings[1]), same_places=old == new)
        named = {new[i]: old[other] for i, other in aligner.pairs.items()}
        rest = [place for place in old if place not in named.values()]
        unpaired = [place for place in new if place not in named]
        return pairs | named | dict(zip(unpaired, rest, strict=False))

    def _has_moved(self, saved: Mapping[str, Outline], live: Mapping[str, Outline]) -> bool:
        """Whether a layer with a custom name is in another place than it was saved in."""
        is_custom = Aligner([], [], self._kinds).is_custom
        saved_places = {outline.summary.name: place for place, outline in saved.items()}
        return any(
            is_custom(outline.summary.name)
            and saved_places.get(outline.summary.name, place) != place
            for place, outline in live.items()
        )

    def _summaries(
        self, outlines: Mapping[str, Outline], places: list[str]
    ) -> dict[str, LayerSummary]:
        summaries = {}
        for place in places:
            summary, infos, _ = outlines[place]
            unselected = bool(infos) and not any(map(self._binder.matcher.selects, infos))
            excluded = unselected and all(map(self._binder.matcher.excludes, infos))
            summaries[place] = summary._replace(unselected=unselected, excluded=excluded)
        return summaries

    def _refuse_unbuilt(self, *layers: Layer) -> None:
        self._binder.matcher.refuse(
            listing([layer.name for layer in layers]),
            "not built, and a deferred restore could not tell which saved values belong here. "
            "Build the model first: call it on a batch, or give it an Input",
        )

    def pair_remaining(self) -> None:
        """Pairs what is outside TensorFlow's graph, once TensorFlow has paired what is inside."""
        waiting, self._waiting = self._waiting, []
        in_graph: set[int] = set()
        for _, layer in waiting:
            if id(layer) not in in_graph:
                in_graph.update(map(id, descendants(layer, in_graph, with_untracked=False)))
        in_graph |= self._binder.bound_ids()
        for node_id, layer in waiting:
            names = annotation_of(self._graph.nodes[node_id]).paths
            self._bind_untracked(layer, self._saved.places(node_id), names, "", in_graph)

    def _bind_untracked(
        self,
        layer: Layer,
        places: Mapping[str, int | str],
        names: Mapping[str, str],
        scope: str,
        skip: set[int],
    ) -> None:
        """Binds the untracked state of a layer and its inner layers. `scope` is its own place."""
        self.layers.append(weakref.ref(layer))
        variables, adapted = own_variables(layer), {}
        inner: dict[str, dict[str, int | str]] = {}
        live_routes = routes.as_text(routes_in(layer))
        weights = {
            place: full_name(self._graph, ref)
            if isinstance(ref, int)
            else names.get(scope + place, "")
            for place, ref in places.items()
            if "/" not in place and place not in ADAPTED_NAMES
        }
        paths = {p: "" if is_seed(p) else v.path for p, v in variables.items()}
        partners = routes.pair_weights(
            weights, paths, routes.stored(names, scope, weights), live_routes
        )
        for place, ref in places.items():
            head, slash, rest = place.partition("/")
            if slash:
                inner.setdefault(head, {})[rest] = ref
            elif place in ADAPTED_NAMES and isinstance(ref, str):
                adapted[place] = ref
            elif place in partners:
                self._binder.bind(ref, variables[partners[place]])
            elif not layer.built and not is_seed(place):
                self._refuse_unbuilt(layer)
        if is_adaptable(layer):
            self._binder.bind_adapted_state(layer, adapted)
        untracked = {
            place: one for place, one in inner_layers(layer).items() if id(one) not in skip
        }
        # A layer that two others share is bound under the first.
        saved = {
            place: self._saved.of_state(names.get(f"{scope}{place}/", ""), inner[place].values())
            for place in sorted(inner, key=lambda place: (len(place), place))
            if not all(map(self._binder.is_taken, inner[place].values()))
        }
        if not saved:
            return
        if not untracked and not layer.built:
            self._refuse_unbuilt(layer)
        pairs: dict[str, str] = {}
        for old, new in routes.groups(
            saved, untracked, routes.stored(names, scope, saved), live_routes
        ):
            sides = {p: saved[p] for p in old}, {p: untracked[p] for p in new}
            found = self._pair(*sides, _wirings_of(layer, names, scope), skip)
            pairs |= {place: place for place in old} if found is None else found
        for place, partner in pairs.items():
            skip.add(id(untracked[place]))
            self._bind_untracked(
                untracked[place], inner[partner], names, f"{scope}{partner}/", skip
            )


def _with_weights(outlines: Mapping[str, Outline]) -> list[str]:
    return [place for place, outline in outlines.items() if outline.summary.shapes]


def _with_only_seeds(outlines: Mapping[str, Outline]) -> list[str]:
    return [place for place, one in outlines.items() if one.has_seeds and not one.summary.shapes]


def _shapes(outlines: Mapping[str, Outline], places: list[str]) -> list[tuple[str, ...]]:
    return [outlines[place].summary.shapes for place in places]


def _wirings_of(model: Layer, names: Mapping[str, str], scope: str) -> _Wirings:
    return names.get(routes.WIRING + scope, "").splitlines(), wiring_of(model)


def _is_node(obj: object) -> bool:
    return is_trackable(obj) or is_node_on_jax(obj)


def _position(name: str) -> tuple[bool, int]:
    return name.startswith("layer_with_weights-"), int(name.rpartition("-")[2])


def _first_names(edges: Iterable[tuple[int, str]]) -> dict[int, str]:
    names: dict[int, str] = {}
    for target, name in edges:
        names.setdefault(target, name)
    return names


def _is_built(layer: Layer) -> bool:
    return all(inner.built for inner in all_layers(layer))


def _match_depth(graph: GraphProto, node_id: int, model: Layer) -> None:
    """Moves a saved model's list of layers to the depth where the live model has its own.

    A sequential model of Keras 3 holds its layers in an inner functional model, one edge deeper.
    """
    if not is_keras3_layer(model):
        return
    node = graph.nodes[node_id]
    edges = {child.local_name: child for child in node.children}
    if _INNER in edges and _STEPS not in edges and inherits_from(model, "Functional"):
        inner = graph.nodes[edges[_INNER].node_id]
        node.children.extend(child for child in inner.children if child.local_name == _STEPS)
        edges[_INNER].local_name = disabled_edge(_INNER)
    elif _STEPS in edges and _INNER not in edges and inherits_from(model, "Sequential"):
        graph.nodes.add().children.append(edges[_STEPS])
        node.children.add(local_name=_INNER, node_id=len(graph.nodes) - 1)
        edges[_STEPS].local_name = disabled_edge(_STEPS)
