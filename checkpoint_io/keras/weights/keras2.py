"""Imports what Keras 2 (tf_keras) saved into the equivalent Keras 3 model."""

from __future__ import annotations

import re
from collections.abc import Mapping

import keras

from checkpoint_io.bundle import graphs
from checkpoint_io.errors import MismatchError
from checkpoint_io.formats.keras_graph import annotation_of, full_name, is_optimizer, key_of
from checkpoint_io.keras.private.layers import is_keras_variable, own_weights
from checkpoint_io.keras.types import Layer, Variable
from checkpoint_io.keras.weights import keras2_lookups
from checkpoint_io.keras.weights.assigning import WeightPairs
from checkpoint_io.keras.weights.layer_pairs import pair_listed, summary_of
from checkpoint_io.pairing.alignment import LayerSummary
from checkpoint_io.pairing.rules import RestoreRules
from checkpoint_io.restore.object_graph import EdgeProto, GraphProto, Trackable
from checkpoint_io.restore.reader import Reader
from checkpoint_io.restore.stored_graph import read_graph
from sharding_policies.errors import listing

_NUMBERED = re.compile(r"layer_with_weights-(\d+)")
# Edges to what is not a weight, or to the same weights again.
_NOT_WEIGHTS = re.compile(
    r"layer-\d+|optimizer|keras_api|save_counter|signatures|metrics|states|_random_generator"
    r"|(non_)?trainable_variables|variables|regularization_losses|layer_regularization_losses"
)
_RENAMED = {"depthwise_kernel": "kernel"}


def pair_checkpoint(model: Layer, reader: Reader, root: str | None) -> WeightPairs:
    """Finds the stored tensors for a model's weights, below the path `root` of the checkpoint."""
    graph = read_graph(reader)
    if graph is None:
        raise MismatchError(f"{reader.prefix} is name-based, so Keras 2 did not save it.")
    pairing, pairs = _Pairing(graph, reader), WeightPairs()
    start = pairing.pair_model(model, root)
    if pairing.problems:
        lines = (f"  {problem}" for problem in pairing.problems)
        raise MismatchError([f"{reader.prefix} does not fit {model.name}:", *lines])
    for key, variable in pairing.variables.items():
        if key not in reader.tensors:
            raise MismatchError(f"{reader.prefix} lacks {key}, for {variable.path}.")
        pairs.add(key, variable)
    keras2_lookups.add_vocabularies(pairs, model, reader, graph, start)
    return pairs


class _Pairing:
    """Walks the stored graph and the model together."""

    def __init__(self, graph: GraphProto, reader: Reader) -> None:
        self._graph, self._reader = graph, reader
        self._paired: dict[int, Trackable] = {}
        self.variables: dict[str, Variable] = {}
        self.problems: list[str] = []

    def pair_model(self, model: Layer, root: str | None) -> int:
        """Pairs the model with its node, and returns the node's id."""
        start = self._find_root(model, root)
        self._pair(start, model)
        if self.problems:
            return start
        taken = [id(variable) for variable in self.variables.values()]
        if len(set(taken)) < len(taken):
            self.problems.append("the model shares a weight that the checkpoint has twice")
        if missing := [w.path for w in model.weights if id(w) not in set(taken)]:
            self.problems.append(f"nothing in the checkpoint is for {listing(missing, 20)}")
        if unused := sorted(self._keys(start) - self.variables.keys()):
            self.problems.append(f"the model has no place for {listing(unused, 20)}")
        return start

    def _follows(self, child: EdgeProto) -> bool:
        node = self._graph.nodes[child.node_id]
        is_metric = {"total", "count"} == {edge.local_name for edge in node.children}
        is_other = is_optimizer(node) or is_metric or keras2_lookups.is_lookup(node)
        return not (_NOT_WEIGHTS.fullmatch(child.local_name) or is_other)

    def _keys(self, node_id: int) -> set[str]:
        nodes = [
            self._graph.nodes[n] for n in graphs.reachable(self._graph, node_id, self._follows)
        ]
        keys = (attribute.checkpoint_key for node in nodes for attribute in node.attributes)
        return {key for key in keys if not key.endswith("OBJECT_CONFIG_JSON")}

    def _children(self, node_id: int) -> dict[str, int]:
        edges = filter(self._follows, self._graph.nodes[node_id].children)
        return {edge.local_name: edge.node_id for edge in edges if self._keys(edge.node_id)}

    def _find_root(self, model: Layer, root: str | None) -> int:
        def fits(node_id: int) -> bool:
            names = self._children(node_id)
            return any(_NUMBERED.fullmatch(n) or _child_named(model, n) is not None for n in names)

        if root is not None:
            node_id = 0
            for name in filter(None, root.split("/")):
                children = self._children(node_id)
                if name not in children:
                    raise MismatchError(f"root={root!r}: there is only {listing(list(children))}.")
                node_id = children[name]
            return node_id
        if fits(0):
            return 0
        candidates = {name: n for name, n in self._children(0).items() if fits(n)}
        if len(set(candidates.values())) > 1:
            names = listing(list(candidates))
            raise MismatchError(
                f"The checkpoint holds several models ({names}). Choose with root=."
            )
        return next(iter(candidates.values()), 0)

    def _pair(self, node_id: int, target: Trackable) -> None:
        if node_id in self._paired:
            if is_keras_variable(target) and self._paired[node_id] is not target:
                self.problems.append(
                    f"{target.path} was shared with another layer when it was saved"
                )
            return
        self._paired[node_id] = target
        if is_keras_variable(target):
            for attribute in self._graph.nodes[node_id].attributes:
                self.variables[attribute.checkpoint_key] = target
            return
        children = self._children(node_id)
        numbered = {
            int(m[1]): n for name, n in children.items() if (m := _NUMBERED.fullmatch(name))
        }
        if numbered:
            self._pair_in_order([numbered[position] for position in sorted(numbered)], target)
        for name, child in children.items():
            if (member := _child_named(target, name)) is not None:
                self._pair(child, member)

    def _pair_in_order(self, node_ids: list[int], model: Layer) -> None:
        layers = [layer for layer in getattr(model, "layers", ()) if layer.weights]
        if len(layers) != len(node_ids):
            self.problems.append(
                f"it has {len(node_ids)} layers with weights where {getattr(model, 'name', model)} "
                f"has {len(layers)}: {listing([layer.name for layer in layers], 20)}"
            )
            return
        rules = RestoreRules()
        saved = {node_id: self._summary_at(node_id, rules) for node_id in node_ids}
        for layer, node_id in pair_listed(self._reader, saved, model, rules):
            self._pair(node_id, layer)

    def _summary_at(self, node_id: int, rules: RestoreRules) -> LayerSummary:
        graph, tensors = self._graph, self._reader.tensors
        inside = graphs.reachable(graph, node_id, self._follows)
        weights = [n for n in inside if key_of(graph, n) in tensors]
        name = annotation_of(graph.nodes[node_id]).name
        member = summary_of(name, [tensors[key_of(graph, n)].info() for n in weights], rules)
        return member._replace(paths=[path for n in weights if (path := full_name(graph, n))])


def _child_named(target: Trackable, name: str) -> Trackable | None:
    """The child that a Keras 3 layer or a container has under a Keras 2 name, if any."""
    if isinstance(target, Mapping):
        return target.get(name)
    if isinstance(target, list | tuple):
        return target[int(name)] if name.isdecimal() and int(name) < len(target) else None
    if not isinstance(target, keras.Layer):
        return None
    own = own_weights(target)
    bare = name.lstrip("_")
    for candidate in (name, bare, f"_{bare}", _RENAMED.get(name, name)):
        member = vars(target).get(candidate)
        if is_keras_variable(member) or isinstance(member, keras.Layer | Mapping | list | tuple):
            return member
        if len(named := [variable for variable in own if variable.name == candidate]) == 1:
            return named[0]
    return None
