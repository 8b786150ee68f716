"""The names that people gave to weights, from an object graph. It imports no framework."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import Any

from checkpoint_io.bundle.entries import Label
from checkpoint_io.errors import CorruptCheckpointError
from checkpoint_io.formats.keras_graph import (
    KERAS_STATE,
    is_optimizer,
    key_of,
    keys_by_node,
    note_of,
    optimizer_nodes,
    plain_paths,
    slot_kind,
    slot_owners,
    variables_of,
)
from checkpoint_io.restore.reader import Reader
from checkpoint_io.restore.stored_graph import read_graph
from sharding_policies import log

_VALUE_SUFFIX = "/.ATTRIBUTES/VARIABLE_VALUE"


def stored_labels(reader: Reader) -> dict[str, Label]:
    """The labels of a checkpoint's tensors. Without its object graph, keys must do."""
    try:
        graph = read_graph(reader)
    except CorruptCheckpointError as error:
        log.warning("Tensors go by their keys alone: %s", error)
        return {}
    return (
        {} if graph is None else labels_of(graph, {k: t.shape for k, t in reader.tensors.items()})
    )


def labels_of(graph: Any, shapes: Mapping[str, Any]) -> dict[str, Label]:
    """The label of each key that has a name of its own, or leads through an optimizer."""
    nodes = graph.nodes
    optimizers = [number for number, node in enumerate(nodes) if is_optimizer(node)]
    named = {
        number: node.attributes[0].full_name
        for number, node in enumerate(nodes)
        if len(node.attributes) == 1 and "/" in node.attributes[0].full_name
    }
    labels = {
        key: Label(note["paths"].get(name, ""))
        for number, keys in keys_by_node(graph, shapes).items()
        if "paths" in (note := note_of(nodes[number]))
        for name, key in keys.items()
    }
    if not named and not optimizers:
        return labels
    paths, state = plain_paths(graph), optimizer_nodes(graph)
    # A model that Keras built while tracing gives many weights one name, such as "model/kernel".
    counts = collections.Counter(name for number, name in named.items() if number not in state)
    is_noted = any(note_of(nodes[number]) for number in paths if nodes[number].children)
    names = {}
    for number, node in enumerate(nodes):
        if number in state or len(node.attributes) != 1:
            continue
        key, path = node.attributes[0].checkpoint_key, paths.get(number)
        name = named.get(number, "")
        if counts[name] > 1 and path and not is_noted:
            name = _readable(path)
        plain = (
            (path or name or "weights") + _VALUE_SUFFIX if "/_trainable_variables/" in key else ""
        )
        names[number] = name or (plain or key).removesuffix(_VALUE_SUFFIX)
        if name or plain:
            labels[key] = Label(names[number], plain)
    for optimizer in optimizers:
        owners = slot_owners(graph, optimizer)
        for number in state.intersection(variables_of(graph, optimizer)):
            (attribute,), owner = nodes[number].attributes, owners.get(number)
            name = attribute.full_name.rpartition("/")[2] or attribute.checkpoint_key
            if owner is not None and owner in names:
                # A rule for "kernel" is for tensors of the kernel's shape.
                alike = shapes.get(attribute.checkpoint_key) == shapes.get(key_of(graph, owner))
                name = names[owner] + ("/" if alike else "_") + slot_kind(attribute.full_name)
            labels[attribute.checkpoint_key] = Label(f"optimizer/{name}")
    return labels


def _readable(path: str) -> str:
    """A path in the graph, without the parts that are Keras's own."""
    parts = path.replace(KERAS_STATE, "/").split("/")
    return "/".join(p.lstrip("_") for p in parts if p not in ("_functional", "_operations"))
