"""Restores an object graph through the engine.

TensorFlow matches the objects, so statuses and deferred restores work as they always do. What it
finds is gathered first, then checked as a whole, and only then read.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import tensorflow as tf

from checkpoint_io.bundle.entries import OBJECT_GRAPH_KEY
from checkpoint_io.keras.graph.completeness import report_of
from checkpoint_io.keras.graph.loader import Loader
from checkpoint_io.keras.types import AnyCheckpoint, Status, Variable
from checkpoint_io.options import CheckpointOptions
from checkpoint_io.pairing.report import RestoreReport
from checkpoint_io.restore.filling import fill_new, verifies_first
from checkpoint_io.restore.matching import Matcher
from checkpoint_io.restore.object_graph import Item, ObjectGraph, Trackable
from checkpoint_io.tf.distribute.servers import servers_do_io
from checkpoint_io.tf.errors import as_stock_errors
from checkpoint_io.tf.graph import registered
from checkpoint_io.tf.graph.object_graph import GraphView, objects_of, variable_items, walk
from checkpoint_io.tf.graph.targets import Saveable, ShapeLike, TargetBuilder
from checkpoint_io.tf.private import internals
from checkpoint_io.tf.private.checkpoints import (
    are_all_restored,
    coordinator_of,
    graph_view,
    view_of,
)
from checkpoint_io.tf.private.positions import Coordinator, Position, keras_claims
from checkpoint_io.tf.variables import tensors
from checkpoint_io.tf.variables.targets import scratch_holding, stack_tiny, variable_target
from checkpoint_io.transfer.targets import Request, Target


class GraphLoader(Loader):
    """A restore into TensorFlow's objects."""

    def __init__(self, matcher: Matcher, options: CheckpointOptions, dry_run: bool) -> None:
        super().__init__(matcher, options)
        self._coordinator: Coordinator | None = None
        self.dry_run = dry_run
        self._savers: dict[str, dict[str, Trackable]] = {}
        self.has_rules = options.rules is not None
        self._is_pairing = False

    def pair_objects(self, checkpoint: AnyCheckpoint, weights_only: bool) -> LoadStatus:
        """Pairs the objects with nodes, which may create optimizer slots."""
        self._view = view = graph_view(checkpoint)
        with tf.device(None):
            self._open_graph(internals.TrackableObjectGraph, weights_only)
            self._coordinator = coordinator = Coordinator(
                self, self.graph, self.matcher.available, self.reader.prefix, view, self._options
            )
            self.objects = coordinator.object_by_proto_id
            try:
                self._match_objects(coordinator, view)
            finally:
                coordinator.leaves = None  # Deferred restores may come from several threads.
        return LoadStatus(coordinator, None, view, self._options)

    def cancel_deferred(self) -> None:
        if self._coordinator is not None:
            self._coordinator.withdraw()

    def _match_objects(self, coordinator: Coordinator, view: GraphView) -> None:
        Position(coordinator, 0).restore(view.root)
        # With `root=`, the other keyword arguments count as children of the root.
        stored = {child.local_name: child.node_id for child in self.graph.nodes[0].children}
        for name, obj in view.attached_dependencies or ():
            node_id = None if name == "root" else stored.get(name)
            if node_id is not None and node_id not in coordinator.object_by_proto_id:
                Position(coordinator, node_id).restore(obj)

    def live_graph(self) -> ObjectGraph:
        return walk(self._view)

    def variable_items(self, key: str, variable: Variable) -> list[Item]:
        return variable_items(key, variable)

    def has_own_values(self, obj: Trackable) -> bool:
        return isinstance(obj, internals.Trackable) and internals.has_own_values(obj)

    def bind(self, node_id: int, obj: Trackable) -> None:
        Position(self._coordinator, node_id).restore(obj)

    def bind_keys(self, variables: Mapping[str, Variable]) -> None:
        self.restore(keras_claims(self, variables), (), {})

    def restore_new_objects(self) -> None:
        if self._coordinator is not None and not self._coordinator.withdrawn:
            with tf.init_scope():
                self.restore({}, (), {})

    def take_targets(self) -> Sequence[Target]:
        return stack_tiny(super().take_targets())

    @contextlib.contextmanager
    def filling(self) -> Iterator[None]:
        """Checks what registered savers read before the targets change, and runs them after."""
        savers, self._savers = self._savers, {}
        reader, outside = self.reader, self._outside_graph() if savers else []
        keys = {request.key for request in outside}
        with tf.device(None), registered.readable_prefix(reader, keys) as prefix:
            if savers:
                (reader.read if verifies_first(reader) else reader.check)(outside)
            yield
            registered.run_restorers(savers, prefix)

    def finish(self) -> None:
        with tf.device(None):
            super().finish()

    def _outside_graph(self) -> list[Request]:
        """Requests for the tensors that registered savers will read."""
        known = {a.checkpoint_key for node in self.graph.nodes for a in node.attributes}
        known.add(OBJECT_GRAPH_KEY)
        others = (t for key, t in self.reader.tensors.items() if key not in known)
        return [Request(tensor.key, piece.box) for tensor in others for piece in tensor.pieces]

    def restore(
        self,
        saveables: Mapping[str, Saveable],
        python_states: Sequence[Position],
        savers: registered.Registered,
    ) -> None:
        """Takes objects that TensorFlow has matched: now, or later as they are created."""
        with as_stock_errors(), tf.device(None):
            if saveables or python_states or savers:
                self._reopen_if_replaced()
                self._add_matched(saveables, python_states, savers)
            if self._is_pairing:
                return
            self._is_pairing = True
            try:
                if self.keras is not None:
                    self.keras.pair_remaining()
            finally:
                self._is_pairing = False
            if not self._is_first_pass and (
                self._targets or self._savers or self.matcher.has_problems
            ):
                self._restore_deferred()

    def _add_matched(
        self,
        saveables: Mapping[str, Saveable],
        python_states: Sequence[Position],
        savers: registered.Registered,
    ) -> None:
        builder = self._target_builder()
        for position in python_states:
            key = position.object_proto.attributes[0].checkpoint_key
            self._targets += builder.of_python_state(key, position.trackable)
        for key, matched in saveables.items():
            self._targets += builder.of(key, matched)
        for name, trackables in savers.items():
            self._savers.setdefault(name, {}).update(trackables)

    def offers(self, key: str, shape: tf.TensorShape) -> bool:
        """Whether the rules let a key be restored into a shape."""
        stored, rules = self.matcher.available.get(key), self._options.rules
        skip_mismatch = rules is not None and rules.skip_mismatch and rules.resize is None
        return stored is not None and not (skip_mismatch and stored.shape != tuple(shape))

    def initial_value(self, key: str, spec: str, shape: ShapeLike) -> tf.Tensor:
        """Reads the tensor that a variable is being created from."""
        with as_stock_errors(), tf.device(None):
            self._reopen_if_replaced()
            found = self._target_builder().match(key, None, shape, spec)
            if found is None:
                self.matcher.finish()
                raise AssertionError(f"{key!r} was neither matched nor refused.")
            holding = scratch_holding(*found, tensors.host_device())
            fill_new(self.reader, [variable_target(holding, *found)])
            return holding.read()

    def _target_builder(self) -> TargetBuilder:
        reader = self.reader
        servers_read = reader.stock_readable and servers_do_io(reader.location, self._options)
        return TargetBuilder(self.matcher, self._aliases, servers_read, self._options.in_place)


class LoadStatus(internals.CheckpointLoadStatus):  # type: ignore[misc]
    """TensorFlow's status object, with a report."""

    @property
    def report(self) -> RestoreReport:
        """What has been loaded, renamed, cast and resized so far, and what is missing or unused."""
        return report_of(coordinator_of(self).loader)

    def assert_existing_objects_matched(self) -> Status:
        """Runs TensorFlow's own check only to word a failure, since it is as slow as a restore."""
        if are_all_restored(self, objects_of(view_of(self))):
            return self
        return super().assert_existing_objects_matched()
