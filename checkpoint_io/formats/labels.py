"""The names that users gave to weights, from an object graph. It imports no framework."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import Any

from checkpoint_io.bundle.entries import Label
from checkpoint_io.errors import CorruptCheckpointError
from checkpoint_io.formats.keras_graph import (
    KERAS_STATE,
    NO_ANNOTATION,
    annotation_of,
    is_optimizer,
    key_of,
    keys_by_node,
    optimizer_nodes,
    plain_paths,
    slot_kind,
    slot_owners,
    variables_of,
)
from checkpoint_io.restore.object_graph import VALUE_SUFFIX, GraphProto, ObjectGraph
from checkpoint_io.restore.reader import Reader
from checkpoint_io.restore.stored_graph import read_graph
from sharding_policies import log


def stored_labels(reader: Reader) -> dict[str, Label]:
    """The labels of a checkpoint's tensors. Empty if its object graph is missing or damaged."""
    try:
        graph = read_graph(reader)
    except CorruptCheckpointError as error:
        log.warning("Tensors go by their keys alone: %s", error)
        return {}
    if graph is None:
        return {}
    return _labels_of(graph, {key: tensor.shape for key, tensor in reader.tensors.items()})


def live_labels(graph: ObjectGraph) -> dict[str, Label]:
    """The labels that a checkpoint of live objects would have, once their graph is annotated."""
    if not graph.has_names:
        return {}
    shapes = {item.key: getattr(item.owner, "shape", None) for item in graph.items}
    return _labels_of(graph.proto, shapes)


def _labels_of(graph: GraphProto, shapes: Mapping[str, Any]) -> dict[str, Label]:
    """The label of each key that has a name of its own, or leads through an optimizer."""
    nodes = graph.nodes
    optimizers = [node_id for node_id, node in enumerate(nodes) if is_optimizer(node)]
    named = {
        node_id: node.attributes[0].full_name
        for node_id, node in enumerate(nodes)
        if len(node.attributes) == 1 and "/" in node.attributes[0].full_name
    }
    labels: dict[str, Label] = {}
    for node_id, keys in keys_by_node(graph, shapes).items():
        if (annotation := annotation_of(nodes[node_id])) is not NO_ANNOTATION:
            labels |= {key: Label(annotation.paths.get(place, "")) for place, key in keys.items()}
    if not named and not optimizers:
        return labels
    paths, optimizer_state = plain_paths(graph), optimizer_nodes(graph)
    # A model that Keras built while tracing gives many weights one name, such as "model/kernel".
    counts = collections.Counter(
        name for node_id, name in named.items() if node_id not in optimizer_state
    )
    parents = (nodes[node_id] for node_id in paths if nodes[node_id].children)
    is_annotated = any(annotation_of(node) is not NO_ANNOTATION for node in parents)
    names = {}
    for node_id, node in enumerate(nodes):
        if node_id in optimizer_state or len(node.attributes) != 1:
            continue
        key, path = node.attributes[0].checkpoint_key, paths.get(node_id)
        name = named.get(node_id, "")
        if counts[name] > 1 and path and not is_annotated:
            name = _readable(path)
        plain_key = ""
        if "/_trainable_variables/" in key:  # The key leads through an optimizer.
            plain_key = (path or name or "weights") + VALUE_SUFFIX
        names[node_id] = name or (plain_key or key).removesuffix(VALUE_SUFFIX)
        if name or plain_key:
            labels[key] = Label(names[node_id], plain_key)
    for optimizer in optimizers:
        owners = slot_owners(graph, optimizer)
        for node_id in optimizer_state.intersection(variables_of(graph, optimizer)):
            (attribute,), owner = nodes[node_id].attributes, owners.get(node_id)
            name = attribute.full_name.rpartition("/")[2] or attribute.checkpoint_key
            if owner is not None and owner in names:
                # A rule for "kernel" is for tensors of the kernel's shape.
                same_shape = shapes.get(attribute.checkpoint_key) == shapes.get(
                    key_of(graph, owner)
                )
                name = names[owner] + ("/" if same_shape else "_") + slot_kind(attribute.full_name)
            labels[attribute.checkpoint_key] = Label(f"optimizer/{name}")
    return labels


def _readable(path: str) -> str:
    """A path in the graph, without the parts that are Keras's own."""
    parts = path.replace(KERAS_STATE, "/").split("/")
    return "/".join(p.lstrip("_") for p in parts if p not in ("_functional", "_operations"))
