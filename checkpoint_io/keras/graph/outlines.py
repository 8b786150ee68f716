"""Describes saved and live Keras layers in the same terms, so that they can be paired."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from typing import NamedTuple

from checkpoint_io.arrays import Array
from checkpoint_io.formats.keras_graph import (
    KERAS_STATE,
    annotation_of,
    full_name,
    is_seed,
    key_of,
    keys_by_node,
    leads_to_optimizer,
)
from checkpoint_io.keras.private.derived import (
    ADAPTED_NAMES,
    BOUNDARIES,
    VOCABULARY,
    is_adaptable,
    is_lookup,
)
from checkpoint_io.keras.private.layers import (
    inner_layers,
    is_any_keras_layer,
    is_keras_variable,
    own_variables,
    path_of,
)
from checkpoint_io.keras.private.tracking import children_of, is_tf_variable
from checkpoint_io.keras.types import Layer, Variable
from checkpoint_io.pairing.alignment import LayerSummary
from checkpoint_io.restore.object_graph import VALUE, GraphProto, Trackable
from checkpoint_io.restore.reader import Reader
from sharding_policies.tensors import TensorInfo

# Placeholders for the shape of state whose shape does not identify its layer.
_ADAPTED, _OTHER = "adapted", "other"


class Outline(NamedTuple):
    """A layer's summary, its tensors as the rules see them, and whether it has seeds."""

    summary: LayerSummary
    infos: Sequence[TensorInfo]
    has_seeds: bool


class SavedLayers:
    """The layers of a stored object graph, and their state outside it."""

    def __init__(self, graph: GraphProto, reader: Reader, rename: Callable[[str], str]) -> None:
        self._graph, self._reader, self._rename = graph, reader, rename
        self._keys = keys_by_node(graph, reader.tensors)
        # The keys as stored, since a rename changes those in the graph.
        self._stored_keys = {
            n: key_of(graph, n) for n, node in enumerate(graph.nodes) if node.attributes
        }

    def places(self, node_id: int) -> dict[str, int | str]:
        """The node or key at each place in a layer that TensorFlow's own edges do not reach."""
        children = self._graph.nodes[node_id].children
        edges = {
            child.local_name.removeprefix(KERAS_STATE): child.node_id
            for child in children
            if child.local_name.startswith(KERAS_STATE)
        }
        return {**self._keys.get(node_id, {}), **edges}

    def of_node(self, node_id: int) -> Outline:
        """The outline of the layer at a node."""
        nodes, state = self._graph.nodes, list[int | str]()
        found, seen = [node_id], {node_id}
        for current in found:
            untracked = list(self._keys.get(current, {}).values())
            if any(child.local_name == "token_counts" for child in nodes[current].children):
                untracked = untracked or [KERAS_STATE + VOCABULARY]
            elif not nodes[current].attributes:
                children = {
                    c.node_id
                    for c in nodes[current].children
                    if not leads_to_optimizer(self._graph, c)
                }
                found += children - seen
                seen |= children
            state += untracked
            if current in self._stored_keys:
                state.append(current)
        return self.of_state(annotation_of(nodes[node_id]).name, state)

    def of_state(self, name: str, state: Iterable[int | str]) -> Outline:
        """The outline of a layer whose state is some nodes and keys."""
        self._reader.attach_names()
        paths, shapes, infos, has_seeds = [], [], [], False
        for ref in dict.fromkeys(state):
            key = ref if isinstance(ref, str) else self._stored_keys.get(ref, "")
            stored, ending = self._reader.tensors.get(key), key.rpartition("/")[2]
            if isinstance(ref, str) and (is_seed(key) or ending in ADAPTED_NAMES):
                has_seeds = has_seeds or is_seed(key)
                if ending in (VOCABULARY, BOUNDARIES):
                    shapes.append(_ADAPTED)
            elif stored is not None and (isinstance(ref, str) or ending == VALUE):
                shapes.append(str(stored.shape))
                path = stored.label.name if isinstance(ref, str) else full_name(self._graph, ref)
                if path:
                    paths.append(self._rename(path))
            else:
                shapes.append(_OTHER)
            if stored:
                infos.append(stored.info())
        summary = LayerSummary(name and self._rename(name), paths, tuple(sorted(shapes)))
        return Outline(summary, infos, has_seeds)


def outline_of(
    layer: Layer, skip: Container[int], has_own_values: Callable[[Trackable], bool]
) -> Outline:
    """The outline of a live layer, without the objects whose id is in `skip`."""
    paths, shapes, infos, has_seeds = [], [], [], False
    for obj in descendants(layer, skip):
        if is_any_keras_layer(obj):
            has_seeds = has_seeds or any(map(is_seed, own_variables(obj)))
            if is_adaptable(obj):
                shapes.append(_ADAPTED)
        elif is_tf_variable(obj) or is_keras_variable(obj) or hasattr(obj, "is_sharded_variable"):
            paths.append(path_of(obj))
            shapes.append(str(tuple(obj.shape)) if _has_rank(obj) else _OTHER)
            infos.append(info_of(obj))
        elif has_own_values(obj):
            shapes.append(_OTHER)
    return Outline(LayerSummary(layer.name, paths, tuple(sorted(shapes))), infos, has_seeds)


def _has_rank(value: Variable) -> bool:
    return getattr(value.shape, "rank", 0) is not None


def info_of(value: Variable | Array, name: str | None = None) -> TensorInfo:
    """Describes a live variable for the rules. A tensor or an array needs a `name`."""
    shape = [length or 0 for length in value.shape] if _has_rank(value) else []
    return TensorInfo(name or path_of(value), value.dtype, shape, nbytes=0)


def descendants(
    root: Trackable, skip: Container[int] = (), with_untracked: bool = True
) -> list[Trackable]:
    """An object and its descendants, except optimizers and the objects whose id is in `skip`."""
    found, seen = [root], {id(root)}
    for obj in found:
        is_leaf = is_tf_variable(obj) or hasattr(obj, "is_sharded_variable")
        if is_leaf or is_lookup(obj):
            continue
        inner = [*children_of(obj).values()]
        if with_untracked:
            inner += inner_layers(obj).values()
            inner += (v for place, v in own_variables(obj).items() if not is_seed(place))
        for child in inner:
            is_new = id(child) not in seen and id(child) not in skip
            if is_new and not hasattr(child, "apply_gradients"):
                seen.add(id(child))
                found.append(child)
    return found
