"""Imports what Keras 2 (tf_keras) saved into the equivalent Keras 3 model."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import keras

from checkpoint_io.bundle import graphs
from checkpoint_io.errors import MismatchError
from checkpoint_io.formats.keras_graph import full_name, is_optimizer, key_of, note_of
from checkpoint_io.keras.private.layers import is_keras_variable, own_weights
from checkpoint_io.keras.weights import keras2_lookups
from checkpoint_io.keras.weights.assigning import Pairs
from checkpoint_io.keras.weights.layer_pairs import member_of, pair_listed
from checkpoint_io.pairing.alignment import Member
from checkpoint_io.pairing.rules import RestoreRules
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


def pair_checkpoint(model: Any, reader: Reader, root: str | None) -> Pairs:
    """Finds the stored tensors for a model's weights, below the path `root` of the checkpoint."""
    graph = read_graph(reader)
    if graph is None:
        raise MismatchError(f"{reader.prefix} is name-based, so Keras 2 did not save it.")
    pairing, pairs = _Pairing(graph, reader), Pairs()
    start = pairing.pair_model(model, root)
    if pairing.problems:
        lines = (f"  {problem}" for problem in pairing.problems)
        raise MismatchError([f"{reader.prefix} does not fit {model.name}:", *lines])
    for key, variable in pairing.variables.items():
        if key not in reader.tensors:
            raise MismatchError(f"{reader.prefix} lacks {key}, for {variable.path}.")
        pairs.add(key, variable)
    keras2_lookups.offer_vocabularies(pairs, model, reader, graph, start)
    return pairs


class _Pairing:
    """Walks the stored graph and the model together."""

    def __init__(self, graph: Any, reader: Reader) -> None:
        self._graph, self._reader = graph, reader
        self._paired: dict[int, Any] = {}
        self.variables: dict[str, Any] = {}
        self.problems: list[str] = []

    def pair_model(self, model: Any, root: str | None) -> int:
        """Returns the model's node."""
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

    def _follows(self, child: Any) -> bool:
        node = self._graph.nodes[child.node_id]
        is_metric = {"total", "count"} == {edge.local_name for edge in node.children}
        is_other = is_optimizer(node) or is_metric or keras2_lookups.is_lookup(node)
        return not (_NOT_WEIGHTS.fullmatch(child.local_name) or is_other)

    def _keys(self, number: int) -> set[str]:
        nodes = [self._graph.nodes[n] for n in graphs.reachable(self._graph, number, self._follows)]
        keys = (attribute.checkpoint_key for node in nodes for attribute in node.attributes)
        return {key for key in keys if not key.endswith("OBJECT_CONFIG_JSON")}

    def _children(self, number: int) -> dict[str, int]:
        edges = filter(self._follows, self._graph.nodes[number].children)
        return {edge.local_name: edge.node_id for edge in edges if self._keys(edge.node_id)}

    def _find_root(self, model: Any, root: str | None) -> int:
        def fits(number: int) -> bool:
            names = self._children(number)
            return any(_NUMBERED.fullmatch(n) or _member(model, n) is not None for n in names)

        if root is not None:
            number = 0
            for name in filter(None, root.split("/")):
                children = self._children(number)
                if name not in children:
                    raise MismatchError(f"root={root!r}: there is only {listing(list(children))}.")
                number = children[name]
            return number
        if fits(0):
            return 0
        candidates = {name: n for name, n in self._children(0).items() if fits(n)}
        if len(set(candidates.values())) > 1:
            names = listing(list(candidates))
            raise MismatchError(
                f"The checkpoint holds several models ({names}). Choose with root=."
            )
        return next(iter(candidates.values()), 0)

    def _pair(self, number: int, target: Any) -> None:
        if number in self._paired:
            if is_keras_variable(target) and self._paired[number] is not target:
                self.problems.append(
                    f"{target.path} was shared with another layer when it was saved"
                )
            return
        self._paired[number] = target
        if is_keras_variable(target):
            for attribute in self._graph.nodes[number].attributes:
                self.variables[attribute.checkpoint_key] = target
            return
        children = self._children(number)
        numbered = {
            int(m[1]): n for name, n in children.items() if (m := _NUMBERED.fullmatch(name))
        }
        if numbered:
            self._pair_in_order([numbered[position] for position in sorted(numbered)], target)
        for name, child in children.items():
            if (member := _member(target, name)) is not None:
                self._pair(child, member)

    def _pair_in_order(self, numbers: list[int], model: Any) -> None:
        layers = [layer for layer in getattr(model, "layers", ()) if layer.weights]
        if len(layers) != len(numbers):
            self.problems.append(
                f"it has {len(numbers)} layers with weights where {getattr(model, 'name', model)} "
                f"has {len(layers)}: {listing([layer.name for layer in layers], 20)}"
            )
            return
        rules = RestoreRules()
        saved = {number: self._member_at(number, rules) for number in numbers}
        for layer, number in pair_listed(self._reader, saved, model, rules):
            self._pair(number, layer)

    def _member_at(self, number: int, rules: RestoreRules) -> Member:
        graph, tensors = self._graph, self._reader.tensors
        inside = graphs.reachable(graph, number, self._follows)
        weights = [n for n in inside if key_of(graph, n) in tensors]
        name = note_of(graph.nodes[number]).get("name", "")
        member = member_of(name, [tensors[key_of(graph, n)].info() for n in weights], rules)
        return member._replace(paths=[path for n in weights if (path := full_name(graph, n))])


def _member(target: Any, name: str) -> Any | None:
    """What a Keras 3 layer or a container has under a Keras 2 name."""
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
