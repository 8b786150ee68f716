"""Restores an object graph through the engine.

TensorFlow matches the objects, so statuses and deferred restores work as they always do. What it
finds is gathered first, then checked as a whole, and only then read.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from checkpoint_io.bundle.entries import OBJECT_GRAPH_KEY
from checkpoint_io.keras.graph.completeness import warn_of_random_weights
from checkpoint_io.keras.graph.loader import Loader
from checkpoint_io.keras.graph.present import Item, ObjectGraph
from checkpoint_io.pairing.report import RestoreReport
from checkpoint_io.pairing.rules import RestoreRules
from checkpoint_io.restore.job import fill_new, naming_changes, restore, verifies_first
from checkpoint_io.restore.reader import BundleReader
from checkpoint_io.tf.distribute.servers import servers_do_io
from checkpoint_io.tf.errors import as_stock_errors
from checkpoint_io.tf.graph import registered
from checkpoint_io.tf.graph.claims import Claims
from checkpoint_io.tf.graph.object_graph import variable_items, walk
from checkpoint_io.tf.graph.status import LoadStatus
from checkpoint_io.tf.options import CheckpointOptions
from checkpoint_io.tf.private import internals
from checkpoint_io.tf.private.checkpoints import coordinator_of
from checkpoint_io.tf.private.positions import Coordinator, Position, keras_claims
from checkpoint_io.tf.variables import tensors
from checkpoint_io.tf.variables.targets import scratch_holding, stack_tiny, variable_target
from checkpoint_io.transfer.targets import Request

# Two restores that filled one buffer would leave a mixture, and each fail its checksums.
_filling = threading.RLock()


class GraphLoader(Loader):
    """A restore into TensorFlow's objects."""

    def __init__(
        self, reader: BundleReader, options: CheckpointOptions, dry_run: bool = False
    ) -> None:
        super().__init__(reader, options)
        self.dry_run = dry_run
        self._savers: dict[str, dict[str, Any]] = {}
        self.has_rules = options.rules is not None
        self._settling = False

    def gather(self, view: Any, weights_only: bool = False) -> LoadStatus:
        """Matches objects to values and changes nothing, apart from making optimizer slots."""
        self._view = view
        self._open_graph(internals.TrackableObjectGraph, weights_only)
        self._coordinator = coordinator = Coordinator(
            self, self.graph, self.matcher.available, self.reader.prefix, view, self._options
        )
        self.objects = coordinator.object_by_proto_id
        try:
            self._match_objects(coordinator, view)
        except BaseException:
            coordinator.withdraw()
            raise
        finally:
            coordinator.leaves = None  # Deferred restores may come from several threads at once.
        return LoadStatus(coordinator, None, view, self._options)

    def _match_objects(self, coordinator: Coordinator, view: Any) -> None:
        Position(coordinator, 0).restore(view.root)
        # With `root=`, the other keyword arguments count as children of the root.
        stored = {child.local_name: child.node_id for child in self.graph.nodes[0].children}
        for name, obj in view.attached_dependencies or ():
            number = None if name == "root" else stored.get(name)
            if number is not None and number not in coordinator.object_by_proto_id:
                Position(coordinator, number).restore(obj)

    def present(self) -> ObjectGraph:
        return walk(self._view)

    def variable_items(self, key: str, variable: Any) -> list[Item]:
        return variable_items(key, variable)

    def has_own_values(self, obj: Any) -> bool:
        return isinstance(obj, internals.Trackable) and internals.has_own_values(obj)

    def bind(self, number: int, obj: Any) -> None:
        Position(self._coordinator, number).restore(obj)

    def claim(self, variables: Mapping[str, Any]) -> None:
        self.restore(keras_claims(self, variables), (), {})

    def go_on(self) -> None:
        if not self._coordinator.withdrawn:
            with tf.init_scope():
                self.restore({}, (), {})

    def load(self) -> None:
        """Checks all that has been gathered, then reads it."""
        targets, savers, self._targets, self._savers = self._targets, self._savers, [], {}
        self._gathering = False
        self.matcher.finish()
        reader, verify = self.reader, verifies_first(self.reader)
        outside = self._outside_graph() if savers else []
        with registered.readable_prefix(reader, {request.key for request in outside}) as prefix:
            with _filling, naming_changes() as changed:
                if savers:
                    (reader.read if verify else reader.check)(outside)
                restore(reader, stack_tiny(targets), verify, changed)
            registered.run_restorers(savers, prefix)
        if self.keras is not None:
            self.keras.finish()

    def _outside_graph(self) -> list[Request]:
        """What registered savers will read."""
        known = {a.checkpoint_key for node in self.graph.nodes for a in node.attributes}
        known.add(OBJECT_GRAPH_KEY)
        others = (t for key, t in self.reader.tensors.items() if key not in known)
        return [Request(tensor.key, piece.box) for tensor in others for piece in tensor.pieces]

    def restore(
        self, saveables: Mapping[str, Any], python_states: Sequence[Any], savers: Mapping[str, Any]
    ) -> None:
        """Takes objects that TensorFlow has matched: now, or later as they are created."""
        with as_stock_errors(), tf.device(None):
            if saveables or python_states or savers:
                self._refresh()
                self._claim(saveables, python_states, savers)
            if self._settling:
                return
            self._settling = True
            try:
                if self.keras is not None:
                    self.keras.settle()
            finally:
                self._settling = False
            if not self._gathering and (self._targets or self._savers or self.matcher.has_problems):
                self.load()

    def _claim(
        self, saveables: Mapping[str, Any], python_states: Sequence[Any], savers: Mapping[str, Any]
    ) -> None:
        claims = self._claims()
        for position in python_states:
            key = position.object_proto.attributes[0].checkpoint_key
            self._targets += claims.of_python_state(key, position.trackable)
        for key, claimed in saveables.items():
            self._targets += claims.of(key, claimed)
        for name, trackables in savers.items():
            self._savers.setdefault(name, {}).update(trackables)

    def offers(self, key: str, shape: Any) -> bool:
        """Whether the rules let a key be restored into a shape."""
        stored, rules = self.matcher.available.get(key), self._options.rules
        skips = rules is not None and rules.skip_mismatch and rules.resize is None
        return stored is not None and not (skips and stored.shape != tuple(shape))

    def initial_value(self, key: str, spec: str, shape: Any) -> Any:
        """Reads the tensor that a variable is being created from."""
        with as_stock_errors(), tf.device(None):
            self._refresh()
            found = self._claims().match(key, None, shape, spec)
            if found is None:
                self.matcher.finish()
                raise AssertionError(f"{key!r} was neither matched nor refused.")
            holding = scratch_holding(*found, tensors.host_device())
            fill_new(self.reader, [variable_target(holding, *found)])
            return holding.read()

    def _claims(self) -> Claims:
        servers_read = servers_do_io(self.reader.location, self._options)
        return Claims(self.matcher, self._aliases, servers_read, self._options.in_place)


def restore_graph(
    view: Any,
    reader: BundleReader,
    options: CheckpointOptions,
    weights_only: bool = False,
    approve: Callable[[Loader], None] | None = None,
) -> LoadStatus:
    """Restores all objects that exist, and arranges for the others to be restored when made.

    `weights_only` leaves out optimizers. `approve` sees the matches before anything changes.
    """
    loader = GraphLoader(reader, options)
    with tf.device(None):
        status = loader.gather(view, weights_only)
        try:
            if approve is not None:
                status.expect_partial()
                approve(loader)
            loader.load()
        except BaseException:
            coordinator_of(status).withdraw()
            raise
    warn_of_random_weights(loader)
    return status


def restore_variables(
    reader: BundleReader,
    variables: Mapping[str, Any],
    rules: RestoreRules | None,
    in_place: bool = True,
) -> RestoreReport:
    """Restores each variable from the key that it is listed under."""
    loader = GraphLoader(reader, CheckpointOptions(rules=rules, in_place=in_place))
    loader.restore(variables, (), {})
    with tf.device(None):
        loader.load()
    return loader.matcher.report()
