"""What a stored object graph shows of Keras. It needs neither Keras nor TensorFlow."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping

import msgspec

from checkpoint_io.bundle import graphs, protos
from checkpoint_io.errors import CorruptCheckpointError
from checkpoint_io.restore.object_graph import EdgeProto, GraphProto, NodeProto

# In a key or an edge's name, it marks Keras 3 state that TensorFlow's own graph misses.
KERAS_STATE = "/.KERAS_STATE/"


# Children that identify a node as a Keras optimizer, whatever its attribute is called.
_OPTIMIZER_MARKS = (
    {"_iterations", "_variables"},
    {"iterations", "_variables"},
    {"iter", "learning_rate"},
    {"iter", "decay"},
    {"inner_optimizer"},
    {"loss_scale", "base_optimizer"},
)


def is_optimizer(node: NodeProto) -> bool:
    """Whether a node is an optimizer."""
    names = {child.local_name for child in node.children}
    return bool(node.slot_variables) or any(marks <= names for marks in _OPTIMIZER_MARKS)


def optimizer_nodes(graph: GraphProto) -> set[int]:
    """The nodes that can be reached only through an optimizer: not the weights that it trains."""
    others = set(range(len(graph.nodes))) - plain_paths(graph).keys()
    # In files from stock TensorFlow, the optimizer may be the only way to a Keras 3 weight.
    edges = (child for node_id in others for child in graph.nodes[node_id].children)
    lists = [graph.nodes[c.node_id] for c in edges if c.local_name == "_trainable_variables"]
    return others - {child.node_id for node in lists for child in node.children}


def keys_by_node(proto: GraphProto, keys: Iterable[str]) -> dict[int, dict[str, str]]:
    """The keys of untracked Keras state, by the node of their layer and then by place."""
    found: dict[int, dict[str, str]] = {}
    marked = [key for key in keys if KERAS_STATE in key]
    edges = graphs.edges_of(proto) if marked else []
    for key in marked:
        path, _, name = key.partition(KERAS_STATE)
        if route := graphs.route(edges, graphs.names_in(path)):
            found.setdefault(route[-1], {})[name] = key
    return found


def is_seed(name: str) -> bool:
    """Whether a place in a layer, or a key made of one, is a seed generator's."""
    return name.rpartition("/")[2].startswith("seed_")


# These keys are outside the object graph, so stock TensorFlow restores the model as if alone.
TRAINING_STATE = "_TRAINING_STATE"


class Annotation(msgspec.Struct, frozen=True):
    """What a save records of a Keras object, as JSON in a field that TensorFlow ignores.

    Attributes:
        name: A layer's name.
        paths: For a layer, the name of each thing in it by place, with its routes and wiring.
            For an optimizer, the node of each slot's weight, by the slot's node.
        slots: An optimizer's `paths`, in earlier releases' checkpoints that have no layers.
    """

    name: str = ""
    paths: dict[str, str] = {}
    slots: dict[str, str] = {}


NO_ANNOTATION = Annotation()


def annotation_of(node: NodeProto) -> Annotation:
    """A node's annotation, or `NO_ANNOTATION` itself if it has none."""
    encoded = protos.Node.FromString(node.SerializeToString()).note
    try:
        return msgspec.convert(json.loads(encoded), Annotation) if encoded else NO_ANNOTATION
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        message = f"An annotation in the object graph does not parse: {error}."
        raise CorruptCheckpointError(message) from None


def annotate(node: NodeProto, name: str, paths: Mapping[str, str]) -> None:
    """Adds an `Annotation` to a node."""
    text = json.dumps({"name": name, "paths": paths}, separators=(",", ":"))
    node.MergeFromString(protos.Node(note=text.encode()).SerializeToString())


def key_of(graph: GraphProto, node_id: int) -> str:
    """The key of a variable's node."""
    return next((str(each.checkpoint_key) for each in graph.nodes[node_id].attributes), "")


def plain_paths(graph: GraphProto) -> dict[int, str]:
    """The shortest path to each node that avoids optimizers."""
    paths, found = {0: ""}, [0]
    for node_id in found:
        for child in graph.nodes[node_id].children:
            if child.node_id not in paths and not leads_to_optimizer(graph, child):
                name = child.local_name.removeprefix("/")
                paths[child.node_id] = f"{paths[node_id]}/{name}" if node_id else name
                found.append(child.node_id)
    return paths


def leads_to_optimizer(graph: GraphProto, child: EdgeProto) -> bool:
    """Whether an edge leads to an optimizer."""
    return child.local_name == "optimizer" or is_optimizer(graph.nodes[child.node_id])


def nodes_in_list(graph: GraphProto, node_id: int, name: str) -> dict[int, int]:
    """The nodes in a node's list `name`, by index."""
    lists = (graph.nodes[c.node_id] for c in graph.nodes[node_id].children if c.local_name == name)
    edges = (child for node in lists for child in node.children)
    return {
        int(c.local_name): c.node_id for c in edges if re.fullmatch(r"[0-9]{1,9}", c.local_name)
    }


def variables_of(graph: GraphProto, optimizer: int) -> list[int]:
    """The nodes of an optimizer's variables."""
    node = graph.nodes[optimizer]
    found = [
        *nodes_in_list(graph, optimizer, "_variables").values(),
        *(slot.slot_variable_node_id for slot in node.slot_variables),
        *(child.node_id for child in node.children),
    ]
    return [
        node_id for node_id in dict.fromkeys(found) if len(graph.nodes[node_id].attributes) == 1
    ]


def slot_kind(name: str, weight: str = "") -> str:
    """The "momentum" of "adam/dense_kernel_momentum", or the "m" of "Adam/m/dense/kernel"."""
    parts = name.partition(":")[0].split("/")
    if weight and name.endswith(f"/{weight}"):
        return re.sub(r"_[0-9]+$", "", name.removesuffix(f"/{weight}").rpartition("/")[2])
    # Keras 3 joins a weight's path into the last part, and scopes a wrapped optimizer twice.
    if len(parts) > 2 and parts[-1].count("_") < 2:
        if len(parts[0]) == 1:  # tf_keras leaves out its own name when it is built directly.
            return parts[0]
        return parts[-1] if len(parts[-1]) <= 2 else re.sub(r"_[0-9]+$", "", parts[1])
    return parts[-1].rpartition("_")[2]


def slot_owners(graph: GraphProto, optimizer: int) -> dict[int, int]:
    """The weight that each of an optimizer's slots belongs to, where that is known."""
    node = graph.nodes[optimizer]
    if node.slot_variables:
        return {s.slot_variable_node_id: s.original_variable_node_id for s in node.slot_variables}
    annotation = annotation_of(node)
    if owners := annotation.paths or annotation.slots:
        return {
            _parse_node_id(graph, slot): _parse_node_id(graph, weight)
            for slot, weight in owners.items()
        }
    slots = {n: full_name(graph, n) for n in nodes_in_list(graph, optimizer, "_variables").values()}
    trained = nodes_in_list(graph, optimizer, "_trainable_variables")
    weights = trained.values() or [n for n in range(len(graph.nodes)) if n not in slots]
    lists = [
        nodes_in_list(graph, optimizer, child.local_name)
        for child in node.children
        if child.local_name not in ("_variables", "_trainable_variables")
    ]
    by_index = {slot: trained[i] for nodes in lists for i, slot in nodes.items() if i in trained}
    return by_index | owners_by_name(slots, [(n, full_name(graph, n)) for n in weights])


def owners_by_name(slots: Mapping[int, str], weights: Iterable[tuple[int, str]]) -> dict[int, int]:
    """Each slot's weight, by name: it starts a slot's name in Keras 3, and ends it in tf_keras."""
    by_name: dict[str, int | None] = {}
    for weight, name in weights:
        for variant in filter(None, {name, name.replace("/", "_")}):
            by_name[variant] = None if variant in by_name else weight
    owners = {}
    for slot, name in slots.items():
        parts, words = name.split("/"), name.rpartition("/")[2].split("_")
        guesses = ["/".join(parts[2:]), *("_".join(words[:-cut]) for cut in range(1, len(words)))]
        owner = next((by_name[guess] for guess in guesses if guess in by_name), None)
        if owner is not None:
            owners[slot] = owner
    return owners


def full_name(graph: GraphProto, node_id: int) -> str:
    """The name that a variable had when it was saved."""
    return next((str(each.full_name) for each in graph.nodes[node_id].attributes), "")


def disabled_edge(name: str) -> str:
    """The name for an edge that TensorFlow must not follow, but still needs for its messages."""
    return f"<{name}>"


def _parse_node_id(graph: GraphProto, text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text) or int(text) >= len(graph.nodes):
        raise CorruptCheckpointError("An annotation in the object graph names an unknown node.")
    return int(text)
