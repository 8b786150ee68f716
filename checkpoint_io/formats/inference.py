"""Infers what a graph from stock TensorFlow or from an earlier release does not record.

Where the graph leaves doubt, an object gets no role, so that no rule drops its values.
"""

from __future__ import annotations

import collections
import re
from collections.abc import Collection, Sequence

from checkpoint_io.pairing.name_pairs import common_start
from checkpoint_io.pairing.nodes import Node, Role

# Edges that together only a Keras optimizer has, whatever its attribute is called.
_OPTIMIZER_MARKS = (
    {"_iterations", "_variables"},
    {"iterations", "_variables"},
    {"iter", "decay", "learning_rate"},
    {"loss_scale", "base_optimizer"},
)
_LOOKUP_EDGES = re.compile(r"lookup_table|input_vocabulary|(input_)?idf_weights|keras_api|[_/]")
_MODEL_EDGES = {"_functional", "_operations", "layer-0", "layer_with_weights-0", "keras_api"}


def role_of(edges: Collection[str], is_annotated: bool) -> str:
    """The `Annotation.role` that a node would have, from the names of its edges."""
    names = set(edges)
    if any(marks <= names for marks in _OPTIMIZER_MARKS):
        return "optimizer"
    if "lookup_table" in names and (
        "token_counts" in names or all(map(_LOOKUP_EDGES.match, names))
    ):
        return "lookup"
    if names - {"keras_api"} == {"total", "count"}:
        return "metric"
    return "layer" if is_annotated or names & _MODEL_EDGES else ""


def find_layers(nodes: Sequence[Node]) -> None:
    """Finds layers by the scoped names of their weights, and names the listed ones."""
    for node in nodes[1:]:
        weights = (child for child in node.children.values() if child.role is Role.WEIGHT)
        if node.role is Role.OBJECT and not node.is_list and any("/" in w.name for w in weights):
            node.role = Role.LAYER
    for node in nodes:
        if node.role is not Role.OPTIMIZER and (node.is_list or node.listed):
            members = node.members if node.is_list else node.listed
            _name_layers([member for member in members if not member.is_value])


def _name_layers(layers: Sequence[Node]) -> None:
    """Names each layer after the first part of its weights' paths that differs from the others'."""
    scopes = {}
    for layer in layers:
        if paths := [n.name.split("/")[:-1] for n in layer.contents() if n.role is Role.WEIGHT]:
            scopes[layer] = common_start(paths)
    depth = len(common_start(scopes.values())) if all(scopes.values()) else 0
    guesses = {layer: scope[depth] for layer, scope in scopes.items() if len(scope) > depth}
    counts = collections.Counter(guesses.values())
    for layer, guess in guesses.items():
        # A model's own name need not be in the paths, which may then show its only layer's.
        inner = [n for n in layer.listed if any(each.tensors for each in n.contents())]
        if counts[guess] == 1 and len(inner) != 1 and not layer.name:
            layer.name, layer.role = guess, Role.LAYER
