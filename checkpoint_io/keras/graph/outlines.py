"""Describes saved and present Keras layers in the same terms, so that they can be paired."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple

from checkpoint_io.formats.keras_graph import (
    KERAS_STATE,
    full_name,
    is_seed,
    key_of,
    keys_by_node,
    leads_to_optimizer,
    note_of,
)
from checkpoint_io.keras.private.derived import (
    BOUNDARIES,
    EXTRAS,
    VOCABULARY,
    can_have_extras,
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
from checkpoint_io.pairing.alignment import Member
from checkpoint_io.restore.object_graph import VALUE
from checkpoint_io.restore.reader import Reader
from sharding_policies.tensors import TensorInfo

# They stand for a shape, where state has none that says anything about its layer.
_ADAPTED, _OTHER = "adapted", "other"


class Outline(NamedTuple):
    """A layer, with what the rules need to tell whether they ask for any of its state."""

    member: Member
    infos: Sequence[TensorInfo]
    has_seeds: bool


class SavedLayers:
    """The layers of a stored object graph, and their state outside it."""

    def __init__(self, graph: Any, reader: Reader, rename: Callable[[str], str]) -> None:
        self._graph, self._reader, self._rename = graph, reader, rename
        self._keys = keys_by_node(graph, reader.tensors)
        # The keys as stored, since a rename changes those in the graph.
        self._values = {
            n: key_of(graph, n) for n, node in enumerate(graph.nodes) if node.attributes
        }

    def places(self, number: int) -> dict[str, int | str]:
        """The node or the key at each place in a layer that TensorFlow's own edges do not reach."""
        children = self._graph.nodes[number].children
        edges = {
            child.local_name.removeprefix(KERAS_STATE): child.node_id
            for child in children
            if child.local_name.startswith(KERAS_STATE)
        }
        return {**self._keys.get(number, {}), **edges}

    def of_node(self, number: int) -> Outline:
        """A layer of the graph."""
        nodes, state = self._graph.nodes, list[int | str]()
        found, seen = [number], {number}
        for at in found:
            outside = list(self._keys.get(at, {}).values())
            if any(child.local_name == "token_counts" for child in nodes[at].children):
                outside = outside or [KERAS_STATE + VOCABULARY]
            elif not nodes[at].attributes:
                fresh = {
                    c.node_id for c in nodes[at].children if not leads_to_optimizer(self._graph, c)
                }
                found += fresh - seen
                seen |= fresh
            state += outside
            state += [at] * (at in self._values)
        return self.of_state(note_of(nodes[number]).get("name", ""), state)

    def of_state(self, name: str, state: Iterable[int | str]) -> Outline:
        """A layer that has these nodes and keys."""
        self._reader.attach_names()
        paths, shapes, infos, has_seeds = [], [], [], False
        for ref in dict.fromkeys(state):
            key = ref if isinstance(ref, str) else self._values.get(ref, "")
            stored, ending = self._reader.tensors.get(key), key.rpartition("/")[2]
            if isinstance(ref, str) and (is_seed(key) or ending in EXTRAS):
                has_seeds = has_seeds or is_seed(key)
                shapes += [_ADAPTED] * (ending in (VOCABULARY, BOUNDARIES))
            elif stored is not None and (isinstance(ref, str) or ending == VALUE):
                shapes.append(str(stored.shape))
                path = stored.label.name if isinstance(ref, str) else full_name(self._graph, ref)
                paths += [self._rename(path)] * bool(path)
            else:
                shapes.append(_OTHER)
            infos += [stored.info()] if stored else []
        member = Member(name and self._rename(name), paths, tuple(sorted(shapes)))
        return Outline(member, infos, has_seeds)


def outline_of(layer: Any, skip: Container[int], has_own_values: Callable[[Any], bool]) -> Outline:
    """A present layer, without the objects whose id is in `skip`."""
    paths, shapes, infos, has_seeds = [], [], [], False
    for obj in reach(layer, skip):
        if is_any_keras_layer(obj):
            has_seeds = has_seeds or any(map(is_seed, own_variables(obj)))
            shapes += [_ADAPTED] * can_have_extras(obj)
        elif is_tf_variable(obj) or is_keras_variable(obj) or hasattr(obj, "is_sharded_variable"):
            paths.append(path_of(obj))
            shapes.append(str(tuple(obj.shape)) if _has_rank(obj) else _OTHER)
            infos.append(info_of(obj))
        elif has_own_values(obj):
            shapes.append(_OTHER)
    return Outline(Member(layer.name, paths, tuple(sorted(shapes))), infos, has_seeds)


def _has_rank(value: Any) -> bool:
    return getattr(value.shape, "rank", 0) is not None


def info_of(value: Any, name: str | None = None) -> TensorInfo:
    """A present variable as a rule sees it, or with a `name`, a tensor or an array."""
    shape = [length or 0 for length in value.shape] if _has_rank(value) else []
    return TensorInfo(name or path_of(value), value.dtype, shape, nbytes=0)


def reach(root: Any, skip: Container[int] = (), hidden: bool = True) -> list[Any]:
    """The objects under one, short of optimizers. Without `hidden`, only those in the graph."""
    found, seen = [root], {id(root)}
    for obj in found:
        is_leaf = is_tf_variable(obj) or hasattr(obj, "is_sharded_variable")
        if is_leaf or is_lookup(obj):
            continue
        inner = [*children_of(obj).values()]
        if hidden:
            inner += inner_layers(obj).values()
            inner += (v for place, v in own_variables(obj).items() if not is_seed(place))
        for child in inner:
            if (
                id(child) not in seen
                and id(child) not in skip
                and not hasattr(child, "apply_gradients")
            ):
                seen.add(id(child))
                found.append(child)
    return found
