"""What a stored object graph shows of Keras. It needs neither Keras nor TensorFlow."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from checkpoint_io.bundle import graphs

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

    def follow(child: Any) -> bool:
        return child.local_name != "optimizer" and not is_optimizer(graph.nodes[child.node_id])

    others = set(range(len(graph.nodes))) - set(graphs.reachable(graph, 0, follow))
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
    """Whether a name from `own_state`, or a key made of one, is a seed generator's."""
    return name.rpartition("/")[2].startswith("seed_")


# These keys are outside the object graph, so stock TensorFlow restores the model as if alone.
TRAINING_STATE = "_TRAINING_STATE"
