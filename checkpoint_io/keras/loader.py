"""Restores an object graph into Keras objects, following its edges as TensorFlow would."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping
from typing import Any

from checkpoint_io.bundle import graphs, protos
from checkpoint_io.formats.keras_graph import KERAS_STATE, leads_to_optimizer
from checkpoint_io.jax.variables import VariableTarget, match_variable
from checkpoint_io.keras import walk
from checkpoint_io.keras.graph.completeness import warn_of_random_weights
from checkpoint_io.keras.graph.loader import Loader
from checkpoint_io.keras.graph.present import Item, ObjectGraph
from checkpoint_io.keras.private.layers import is_keras_variable, is_layer
from checkpoint_io.keras.private.patching import after_call
from checkpoint_io.keras.private.tracking import is_trackable
from checkpoint_io.keras.private.variables import take_back
from checkpoint_io.keras.status import LoadStatus
from checkpoint_io.options import CheckpointOptions
from checkpoint_io.restore.job import naming_changes, restore, verifies_first
from checkpoint_io.restore.reader import BundleReader


class KerasLoader(Loader):
    """An optimizer that is compiled in or built later is restored then. Layers must be built."""

    objects: dict[int, Any]

    def __init__(self, reader: BundleReader, options: CheckpointOptions) -> None:
        super().__init__(reader, options)
        self.objects = {}
        self._claimed: set[int] = set()  # A variable with several nodes takes the first.
        self._is_done = False  # Whether the first load has gone well.

    def restore(
        self,
        checkpoint: Any,
        weights_only: bool = False,
        approve: Callable[[Loader], None] | None = None,
    ) -> LoadStatus:
        """`weights_only` leaves out optimizers. `approve` sees all pairs before any change."""
        self.gather(checkpoint, weights_only)
        if approve is not None:
            approve(self)
        self.load()
        self._is_done = True
        warn_of_random_weights(self)
        return LoadStatus(self)

    def gather(self, checkpoint: Any, weights_only: bool = False) -> None:
        """Pairs objects with values, and changes no variable."""
        walk.require_all_reached(checkpoint)
        self._checkpoint = checkpoint
        self._open_graph(protos.Graph, weights_only)
        if "save_counter" in graphs.edges_of(self.graph)[0] and not weights_only:
            _ = checkpoint.save_counter  # It is made on first use.
        self.bind(0, walk.root_of(checkpoint))
        if self.keras is not None:
            self.keras.settle()

    def present(self) -> ObjectGraph:
        return walk.walk(self._checkpoint)

    def variable_items(self, key: str, variable: Any) -> list[Item]:
        return walk.variable_items(key, variable)

    def has_own_values(self, obj: Any) -> bool:
        return False

    def bind(self, number: int, obj: Any) -> None:
        if number not in self.objects:
            self._follow([self._pair(number, obj)])

    def _pair(self, number: int, obj: Any) -> int:
        self.objects[number] = obj
        keys = [attribute.checkpoint_key for attribute in self.graph.nodes[number].attributes]
        if is_keras_variable(obj):
            self.claim(dict.fromkeys(keys, obj))
        elif is_trackable(obj):
            # These are a lookup layer's tallies for `adapt`. Its vocabulary has a key of its own.
            for key in [key for key in self.matcher.available if key.startswith(tuple(keys))]:
                self.matcher.match(key)
        elif is_layer(obj):
            take_back(obj)
        return number

    def _follow(self, paired: list[int], again: bool = False) -> None:
        """Pairs what is under these nodes, breadth first."""
        queue, visited = collections.deque(paired), set(paired if again else ())
        while queue:
            number = queue.popleft()
            obj, edges = self.objects[number], self.graph.nodes[number].children
            if is_keras_variable(obj):
                continue
            if number not in visited:
                self.visit(number, obj)
            children = walk.edges_from(obj, self._checkpoint)
            for edge in edges:
                if edge.node_id in self.objects:
                    continue
                if edge.local_name in children:
                    queue.append(self._pair(edge.node_id, children[edge.local_name]))
                elif is_layer(obj) and not again:
                    self._note_absent(number, edge)

    def _note_absent(self, number: int, edge: Any) -> None:
        """Deals with what a saved layer had and the present one lacks, if it may yet get it."""
        layer = self.objects[number]
        if edge.local_name == "optimizer" and hasattr(layer, "compile"):
            after_call(layer, "compile", self.go_on)
        elif not layer.built and not edge.local_name.startswith((KERAS_STATE, "<")):
            graph, available = self.graph, self.matcher.available
            below = graphs.reachable(
                graph, edge.node_id, lambda c: not leads_to_optimizer(graph, c)
            )
            if not graphs.keys_of(graph, set(below)).isdisjoint(available):
                problem = f"build {layer.name} before restoring it, or this would stay random"
                self.matcher.refuse(layer.name, problem)

    def claim(self, variables: Mapping[str, Any]) -> None:
        for key, variable in variables.items():
            if id(variable) in self._claimed:
                continue
            self._claimed.add(id(variable))
            if match := match_variable(self.matcher, key, variable, self._aliases.get(key)):
                in_place, is_verified = self._options.in_place, verifies_first(self.reader)
                self._targets.append(VariableTarget(match, variable, in_place, is_verified))

    def go_on(self) -> None:
        if self._is_done:
            self._refresh()
            self._follow(list(self.objects), again=True)
            if self.keras is not None:
                self.keras.settle()
            self.load()

    def load(self) -> None:
        """Checks all that has been gathered, then reads it."""
        targets, self._targets, self._gathering = self._targets, [], False
        self.matcher.finish()
        with naming_changes() as changed:
            try:
                restore(self.reader, targets, verifies_first(self.reader), changed)
            finally:
                for target in targets:
                    if isinstance(target, VariableTarget) and target.is_empty:
                        changed.append(target)
                        target.fill_with_zeros()
        if self.keras is not None:
            self.keras.finish()
