"""Walks a checkpoint's objects once, giving the graph and the keys that stock TensorFlow gives."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from checkpoint_io.restore.object_graph import VALUE, VALUE_SUFFIX, Item, ObjectGraph
from checkpoint_io.tf.private import holdings, internals


def walk(view: Any) -> ObjectGraph:
    """Describes all that an `ObjectGraphView` reaches.

    TensorFlow's own walk costs over 0.1 ms a variable, which would be most of the pause of a
    background save. So plain variables are handled here, and TensorFlow handles the rest.
    """
    graph = _structure(view)
    special: list[int] = []
    registered: dict[str, list[Any]] = {}
    for number, obj in enumerate(graph.objects):
        if isinstance(obj, tf.train.experimental.PythonState):
            special.append(number)
        elif saver := internals.get_registered_saver_name(obj):
            registered.setdefault(saver, []).append(_data(graph, number))
        elif (held := holdings.of_trackable(obj)) is not None:
            key = graph.paths[number] + VALUE_SUFFIX
            name = internals.get_full_name(obj)
            graph.proto.nodes[number].attributes.add(name=VALUE, full_name=name, checkpoint_key=key)
            graph.items.append(Item(key, "", held, obj))
            graph.has_names = graph.has_names or "/" in name
        elif internals.has_own_values(obj):
            special.append(number)
    ids = internals.ObjectIdentityDictionary()
    for number in special:
        ids[graph.objects[number]] = number
    data = [_data(graph, number) for number in special]
    for owner, tensors in internals.serialize_trackables(
        data, ids, None, None, graph.proto
    ).items():
        graph.items += _items(owner, tensors)
    graph.registered = internals.record_registered_savers(registered, graph.proto)
    internals.add_checkpoint_values_check(graph.proto)
    return graph


def objects_of(view: Any) -> list[Any]:
    """All that an `ObjectGraphView` reaches, slots included."""
    return _structure(view).objects


def variable_items(key: str, variable: Any) -> list[Item]:
    """What to save for any kind of variable under a key of our choosing."""
    items = []
    for part in holdings.parts_of(variable, key):
        if isinstance(part, holdings.Holding | tf.Variable):
            items.append(Item(key, "", part, variable))
        else:
            held = holdings.of_saveable(part)
            for spec in part.specs:
                value = spec if held is None else held
                items.append(Item(key, spec.slice_spec.strip(), value, variable))
    return items


def _structure(view: Any) -> ObjectGraph:
    has_slots = False

    def children_of(obj: Any) -> Iterable[tuple[str, Any]]:
        nonlocal has_slots
        if holdings.is_leaf_variable(obj) and obj is not view.root:
            return ()
        has_slots = has_slots or hasattr(obj, "get_slot_names")
        children: Iterable[tuple[str, Any]] = view.list_children(obj)
        return children

    graph = ObjectGraph.walk(view.root, internals.TrackableObjectGraph(), children_of)
    if has_slots:
        _add_slots(graph)
    return graph


def _add_slots(graph: ObjectGraph) -> None:
    ids, paths = internals.ObjectIdentityDictionary(), internals.ObjectIdentityDictionary()
    for number, obj in enumerate(graph.objects):
        ids[obj], paths[obj] = number, graph.paths[number]
    slots = internals.serialize_slot_variables(graph.objects, ids, paths)  # Extends all three.
    for slot in graph.objects[len(graph.paths) :]:
        graph.paths.append(paths[slot])
        graph.proto.nodes.add()
    for optimizer, references in slots.items():
        graph.proto.nodes[ids[optimizer]].slot_variables.extend(references)


def _data(graph: ObjectGraph, number: int) -> Any:
    obj = graph.objects[number]
    return internals.TrackableData(obj, number, graph.paths[number], [], [], obj)


def _items(owner: Any, tensors: Mapping[str, Any]) -> Iterator[Item]:
    direct = {}
    if isinstance(owner, internals.SaveableCompatibilityConverter):
        for saveable in owner.saveables:
            if (held := holdings.of_saveable(saveable)) is not None:
                direct[id(saveable.specs[0])] = held
    for key, slices in tensors.items():
        for spec, value in (slices if isinstance(slices, dict) else {"": slices}).items():
            yield Item(key, spec.strip(), direct.get(id(value), value), owner)
