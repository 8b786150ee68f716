"""What a stored object graph shows of Keras. It needs neither Keras nor TensorFlow."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from checkpoint_io.bundle import graphs, protos
from checkpoint_io.errors import CorruptCheckpointError

# In a key or an edge's name, it marks Keras 3 state that TensorFlow's own graph misses.
KERAS_STATE = "/.KERAS_STATE/"


# Children that give a node away as a Keras optimizer, whatever its attribute is called.
_OPTIMIZER_MARKS = (
    {"_iterations", "_variables"},
    {"iterations", "_variables"},
    {"iter", "learning_rate"},
    {"iter", "decay"},
    {"inner_optimizer"},
    {"loss_scale", "base_optimizer"},
)


def is_optimizer(node: Any) -> bool:
    """Whether a node is an optimizer."""
    names = {child.local_name for child in node.children}
    return bool(node.slot_variables) or any(marks <= names for marks in _OPTIMIZER_MARKS)


def optimizer_nodes(graph: Any) -> set[int]:
    """The nodes that can be reached only through an optimizer: not the weights that it trains."""
    others = set(range(len(graph.nodes))) - plain_paths(graph).keys()
    # In files from stock TensorFlow, the optimizer may be the only way to a Keras 3 weight.
    edges = (child for number in others for child in graph.nodes[number].children)
    lists = [graph.nodes[c.node_id] for c in edges if c.local_name == "_trainable_variables"]
    return others - {child.node_id for node in lists for child in node.children}


def keys_by_node(proto: Any, keys: Iterable[str]) -> dict[int, dict[str, str]]:
    """The keys that `add_missed` made, by the node of their layer and then by name."""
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


def note_of(node: Any) -> dict[str, Any]:
    """What a save noted of a Keras layer: its `name`, and the names (`paths`) of what is in it.

    For an optimizer, `paths` has the node of each slot's weight, by the slot's node.
    """
    try:
        note = json.loads(protos.Node.FromString(node.SerializeToString()).note or "{}")
        found = note.get("paths") or note.get("slots", {})
        paths = {str(place): str(path) for place, path in found.items()}
    except (ValueError, AttributeError, RecursionError) as error:
        raise CorruptCheckpointError(
            f"A note in the object graph does not parse: {error}."
        ) from None
    return {"name": str(note.get("name", "")), "paths": paths} if note else {}


def add_note(node: Any, name: str, paths: Mapping[str, str], field: str = "paths") -> None:
    """Adds a note in a field that TensorFlow ignores."""
    note = json.dumps({"name": name, field: paths}, separators=(",", ":"))
    node.MergeFromString(protos.Node(note=note.encode()).SerializeToString())


def key_of(graph: Any, number: int) -> str:
    """The key of a variable's node."""
    return next((str(each.checkpoint_key) for each in graph.nodes[number].attributes), "")


def plain_paths(graph: Any) -> dict[int, str]:
    """The shortest path to each node that does not lead through an optimizer."""
    paths, found = {0: ""}, [0]
    for number in found:
        for child in graph.nodes[number].children:
            if child.node_id not in paths and not leads_to_optimizer(graph, child):
                name = child.local_name.removeprefix("/")
                paths[child.node_id] = f"{paths[number]}/{name}" if number else name
                found.append(child.node_id)
    return paths


def leads_to_optimizer(graph: Any, child: Any) -> bool:
    """Whether an edge does."""
    return child.local_name == "optimizer" or is_optimizer(graph.nodes[child.node_id])


def nodes_in_list(graph: Any, number: int, name: str) -> dict[int, int]:
    """The nodes in a node's list of that name, by their index."""
    lists = (graph.nodes[c.node_id] for c in graph.nodes[number].children if c.local_name == name)
    edges = (child for node in lists for child in node.children)
    return {
        int(c.local_name): c.node_id for c in edges if re.fullmatch(r"[0-9]{1,9}", c.local_name)
    }


def variables_of(graph: Any, optimizer: int) -> list[int]:
    """The nodes of an optimizer's variables."""
    node = graph.nodes[optimizer]
    found = [
        *nodes_in_list(graph, optimizer, "_variables").values(),
        *(slot.slot_variable_node_id for slot in node.slot_variables),
        *(child.node_id for child in node.children),
    ]
    return [number for number in dict.fromkeys(found) if len(graph.nodes[number].attributes) == 1]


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


def slot_owners(graph: Any, optimizer: int) -> dict[int, int]:
    """The weight that each of an optimizer's slots belongs to, where that can be told."""
    node = graph.nodes[optimizer]
    if node.slot_variables:
        return {s.slot_variable_node_id: s.original_variable_node_id for s in node.slot_variables}
    if noted := note_of(node).get("paths"):
        pairs = ((_node(graph, slot), _node(graph, weight)) for slot, weight in noted.items())
        return dict(pairs)
    slots = {n: full_name(graph, n) for n in nodes_in_list(graph, optimizer, "_variables").values()}
    trained = nodes_in_list(graph, optimizer, "_trainable_variables")
    weights = trained.values() or [n for n in range(len(graph.nodes)) if n not in slots]
    lists = [
        nodes_in_list(graph, optimizer, child.local_name)
        for child in node.children
        if child.local_name not in ("_variables", "_trainable_variables")
    ]
    in_step = {slot: trained[i] for one in lists for i, slot in one.items() if i in trained}
    return in_step | owners_by_name(slots, [(n, full_name(graph, n)) for n in weights])


def owners_by_name(slots: Mapping[int, str], weights: Iterable[tuple[int, str]]) -> dict[int, int]:
    """Keras 3 starts a slot's name with its weight's, and tf_keras ends it so."""
    by_name: dict[str, int | None] = {}
    for weight, name in weights:
        for spelling in filter(None, {name, name.replace("/", "_")}):
            by_name[spelling] = None if spelling in by_name else weight
    owners = {}
    for slot, name in slots.items():
        parts, words = name.split("/"), name.rpartition("/")[2].split("_")
        guesses = ["/".join(parts[2:]), *("_".join(words[:-cut]) for cut in range(1, len(words)))]
        owner = next((by_name[guess] for guess in guesses if guess in by_name), None)
        if owner is not None:
            owners[slot] = owner
    return owners


def full_name(graph: Any, number: int) -> str:
    """The name that a variable had when it was saved."""
    return next((str(each.full_name) for each in graph.nodes[number].attributes), "")


def retired(name: str) -> str:
    """A name for an edge that TensorFlow must not follow. Its messages still need the edge."""
    return f"<{name}>"


def _node(graph: Any, text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text) or int(text) >= len(graph.nodes):
        raise CorruptCheckpointError("A note in the object graph names a node that is not there.")
    return int(text)
