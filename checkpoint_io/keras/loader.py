"""Restores an object graph into Keras objects, following its edges as TensorFlow would."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping

from checkpoint_io.bundle import graphs, protos
from checkpoint_io.formats.keras_graph import (
    KERAS_STATE,
    full_name,
    is_seed,
    key_of,
    leads_to_optimizer,
)
from checkpoint_io.keras import walk
from checkpoint_io.keras.graph.completeness import report_of, unpaired_in
from checkpoint_io.keras.graph.loader import Loader
from checkpoint_io.keras.private.layers import is_keras3_layer, is_keras_variable
from checkpoint_io.keras.private.patching import after_call
from checkpoint_io.keras.private.tracking import is_trackable
from checkpoint_io.keras.private.variables import sync_jax_state, value_of
from checkpoint_io.keras.types import AnyCheckpoint, Variable
from checkpoint_io.options import CheckpointOptions
from checkpoint_io.pairing.report import RestoreReport
from checkpoint_io.restore.filling import verifies_first
from checkpoint_io.restore.matching import Matcher
from checkpoint_io.restore.object_graph import EdgeProto, Item, ObjectGraph, Trackable
from checkpoint_io.transfer.targets import Match, Target
from sharding_policies import dtypes
from sharding_policies.errors import listing

# Makes the target for a variable, given `in_place` and whether checksums are checked first.
VariableTarget = Callable[[Match, Variable, bool, bool], Target]


class KerasLoader(Loader):
    """A restore into Keras objects that TensorFlow does not track.

    Layers must be built. An optimizer that is compiled in or built later is restored then.
    """

    objects: dict[int, Trackable]

    def __init__(
        self, matcher: Matcher, options: CheckpointOptions, variable_target: VariableTarget
    ) -> None:
        super().__init__(matcher, options)
        self.objects = {}
        self._variable_target = variable_target
        self._bound_variables: set[int] = (
            set()
        )  # Ids. A variable with several nodes takes the first.
        self._is_cancelled = False

    def pair_objects(self, checkpoint: AnyCheckpoint, weights_only: bool) -> LoadStatus:
        walk.require_all_reachable(checkpoint)
        self._checkpoint = checkpoint
        self._open_graph(protos.Graph, weights_only)
        if "save_counter" in graphs.edges_of(self.graph)[0] and not weights_only:
            _ = checkpoint.save_counter  # It is made on first use.
        self.bind(0, walk.root_of(checkpoint))
        if self.keras is not None:
            self.keras.pair_remaining()
        return LoadStatus(self)

    def cancel_deferred(self) -> None:
        self._is_cancelled = True

    def live_graph(self) -> ObjectGraph:
        return walk.walk(self._checkpoint)

    def variable_items(self, key: str, variable: Variable) -> list[Item]:
        return walk.variable_items(key, variable)

    def has_own_values(self, obj: Trackable) -> bool:
        return False

    def bind(self, node_id: int, obj: Trackable) -> None:
        if node_id not in self.objects:
            self._follow([self._pair(node_id, obj)])

    def _pair(self, node_id: int, obj: Trackable) -> int:
        self.objects[node_id] = obj
        keys = [attribute.checkpoint_key for attribute in self.graph.nodes[node_id].attributes]
        if is_keras_variable(obj):
            self.bind_keys(dict.fromkeys(keys, obj))
        elif is_trackable(obj):
            # These are a lookup layer's counts for `adapt`. Its vocabulary has a key of its own.
            for key in [key for key in self.matcher.available if key.startswith(tuple(keys))]:
                self.matcher.match(key)
        elif is_keras3_layer(obj):
            sync_jax_state(obj)
        return node_id

    def _follow(self, paired: list[int], again: bool = False) -> None:
        """Pairs the descendants of some paired nodes, breadth first."""
        queue, visited = collections.deque(paired), set(paired if again else ())
        while queue:
            node_id = queue.popleft()
            obj, edges = self.objects[node_id], self.graph.nodes[node_id].children
            if is_keras_variable(obj):
                continue
            if node_id not in visited:
                self.visit(node_id, obj)
            children = walk.edges_from(obj, self._checkpoint)
            for edge in edges:
                if edge.node_id in self.objects:
                    continue
                if edge.local_name in children:
                    queue.append(self._pair(edge.node_id, children[edge.local_name]))
                elif is_keras3_layer(obj) and not again:
                    self._handle_absent_child(node_id, edge)

    def _handle_absent_child(self, node_id: int, edge: EdgeProto) -> None:
        """Handles a saved edge that a live layer lacks: waits for `compile`, or refuses."""
        layer = self.objects[node_id]
        if edge.local_name == "optimizer" and hasattr(layer, "compile"):
            after_call(layer, "compile", self.restore_new_objects)
        elif not layer.built and not edge.local_name.startswith((KERAS_STATE, "<")):
            graph = self.graph
            below = graphs.reachable(
                graph, edge.node_id, lambda e: not leads_to_optimizer(graph, e)
            )
            if not graphs.keys_of(graph, set(below)).isdisjoint(self.matcher.available):
                problem = f"build {layer.name} before restoring it, or this would stay random"
                self.matcher.refuse(layer.name, problem)

    def bind_keys(self, variables: Mapping[str, Variable]) -> None:
        for key, variable in variables.items():
            if id(variable) in self._bound_variables:
                continue
            self._bound_variables.add(id(variable))
            if match := self._match(key, variable):
                in_place, is_verified = self._options.in_place, verifies_first(self.reader)
                self._targets.append(self._variable_target(match, variable, in_place, is_verified))

    def _match(self, key: str, variable: Variable) -> Match | None:
        """Finds a variable's values, which may be stored as wide as TensorFlow has them."""
        array, alias = value_of(variable), self._aliases.get(key)
        stored, stored_dtypes = self.matcher.available.get(alias or key), {variable.dtype}
        if variable.dtype == "int32" and not array.shape:  # A counter.
            stored_dtypes.add("int64")
        may_cast = is_seed(key) or (stored is not None and stored.dtype.name in stored_dtypes)
        dtype = dtypes.lookup(array.dtype)
        return self.matcher.match(
            key, dtype, array.shape, has_values=True, alias=alias, may_cast=may_cast
        )

    def restore_new_objects(self) -> None:
        if not self._is_first_pass and not self._is_cancelled:
            self._reopen_if_replaced()
            self._follow(list(self.objects), again=True)
            if self.keras is not None:
                self.keras.pair_remaining()
            self._restore_deferred()


class LoadStatus:
    """The status of a restore. Like TensorFlow's, its assertions cover only the object graph."""

    def __init__(self, loader: Loader | None) -> None:
        self._loader_or_none = loader

    @property
    def _loader(self) -> Loader:
        if self._loader_or_none is None:
            raise AssertionError("The path was None, so nothing was restored.")
        return self._loader_or_none

    @property
    def report(self) -> RestoreReport:
        """What has been loaded, renamed, cast and resized so far, and what is missing or unused."""
        return report_of(self._loader)

    def expect_partial(self) -> LoadStatus:
        """Changes nothing, since unused values give no warning here."""
        return self

    def assert_nontrivial_match(self) -> LoadStatus:
        """Raises an `AssertionError` unless something has been restored."""
        if not self._loader.matcher.report().loaded:
            raise AssertionError("Nothing in the checkpoint has matched a variable.")
        return self

    def assert_existing_objects_matched(self) -> LoadStatus:
        """Raises an `AssertionError` unless every variable has found a value."""
        unpaired = (info for _, info in unpaired_in(self._loader))
        if names := [info.name for info in unpaired if KERAS_STATE not in info.key]:
            raise AssertionError(
                f"The checkpoint has no values for {listing(list(map(repr, names)))}."
            )
        return self

    def assert_consumed(self) -> LoadStatus:
        """Raises an `AssertionError` unless every variable and every value has been paired."""
        self.assert_existing_objects_matched()
        graph, paired = self._loader.graph, self._loader.objects
        unpaired = [n for n, node in enumerate(graph.nodes) if node.attributes and n not in paired]
        if names := [full_name(graph, node_id) or key_of(graph, node_id) for node_id in unpaired]:
            raise AssertionError(f"Nothing has taken the saved {listing(list(map(repr, names)))}.")
        return self
