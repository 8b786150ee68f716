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
from checkpoint_io.keras.private.layers import all_layers, own_state
from checkpoint_io.keras.stored_graph import KERAS_STATE, keys_by_node
from checkpoint_io.restore.job import fill_new, naming_changes, restore, verifies_first
from checkpoint_io.restore.matching import Matcher
from checkpoint_io.restore.reader import BundleReader
from checkpoint_io.restore.report import RestoreReport
from checkpoint_io.restore.rules import RestoreRules
from checkpoint_io.restore.stored_graph import read_graph
from checkpoint_io.runtime import background
from checkpoint_io.tf.distribute.servers import servers_do_io
from checkpoint_io.tf.errors import as_stock_errors
from checkpoint_io.tf.graph import registered
from checkpoint_io.tf.graph.by_keys import graph_by_keys
from checkpoint_io.tf.graph.claims import Claims
from checkpoint_io.tf.graph.object_graph import walk
from checkpoint_io.tf.graph.status import LoadStatus, warn_of_random_weights
from checkpoint_io.tf.options import CheckpointOptions
from checkpoint_io.tf.private import internals
from checkpoint_io.tf.private.checkpoints import coordinator_of
from checkpoint_io.tf.private.positions import Coordinator, Position
from checkpoint_io.tf.variables import tensors
from checkpoint_io.tf.variables.targets import scratch_holding, stack_tiny, variable_target
from checkpoint_io.transfer.targets import Request, Target

# Two restores that filled one buffer would leave a mixture, and each fail its checksums.
_filling = threading.RLock()


class GraphLoader:
    """One restore of one checkpoint."""

    def __init__(
        self, reader: BundleReader, options: CheckpointOptions, dry_run: bool = False
    ) -> None:
        self.dry_run = dry_run
        self._reader = reader
        self._options = options
        self._aliases: Mapping[str, str] = {}
        self._gathering = True
        self._targets: list[Target] = []
        self._savers: dict[str, dict[str, Any]] = {}
        self.has_rules = options.rules is not None
        self.matcher = Matcher(reader, options.rules)
        self.keras_extras: set[int] = set()

    def gather(self, view: Any, proto: Any = None) -> LoadStatus:
        """Matches objects to values and changes nothing, apart from making optimizer slots."""
        rules = self._options.rules
        proto = proto or read_graph(self._reader, internals.TrackableObjectGraph)
        if proto is None or (rules is not None and rules.rename is not None):
            proto, self._aliases = graph_by_keys(walk(view), self.matcher)
        self._proto = proto
        self._keras_keys = keys_by_node(proto, self.matcher.available)
        coordinator = Coordinator(
            self, proto, self.matcher.available, self._reader.prefix, view, self._options
        )
        try:
            self._match_objects(coordinator, view)
        except BaseException:
            coordinator.withdraw()
            raise
        return LoadStatus(coordinator, None, view, self._options)

    def _match_objects(self, coordinator: Coordinator, view: Any) -> None:
        Position(coordinator, 0).restore(view.root)
        # With `root=`, the other keyword arguments count as children of the root.
        stored = {child.local_name: child.node_id for child in self._proto.nodes[0].children}
        for name, obj in view.attached_dependencies or ():
            number = None if name == "root" else stored.get(name)
            if number is not None and number not in coordinator.object_by_proto_id:
                Position(coordinator, number).restore(obj)

    def layer_state(self, position: Position, layer: Any) -> dict[str, Any]:
        """Binds the variables that `keras_state` gave edges, and returns those it gave keys."""
        keys = self._keras_keys.get(position.proto_id, {})
        nodes: dict[str, int | None] = dict.fromkeys(keys)
        for child in position.object_proto.children:
            if child.local_name.startswith(KERAS_STATE):
                nodes[child.local_name.removeprefix(KERAS_STATE)] = child.node_id
        variables = dict(own_state(layer)) if nodes else {}
        found = {}
        for name, node in nodes.items():
            key = keys.get(name, layer.name + KERAS_STATE + name)
            if name not in variables:
                if not all(inner.built for inner in all_layers(layer)):
                    problem = f"build {layer.name} before restoring it, or this would stay random"
                    self.matcher.refuse(key, problem)
            elif node is None:
                found[key] = variables[name]
                self.keras_extras.add(id(variables[name]))
            elif node not in position.checkpoint.object_by_proto_id:
                position.create_child_position(node).restore(variables[name])
        return found

    def load(self) -> None:
        """Checks all that has been gathered, then reads it."""
        targets, savers, self._targets, self._savers = self._targets, self._savers, [], {}
        self._gathering = False
        self.matcher.finish()
        reader, verify = self._reader, verifies_first(self._reader)
        registered.require_reachable(savers, reader.prefix)
        with _filling, naming_changes() as changed:
            if savers:
                (reader.read if verify else reader.check)(self._outside_graph())
            restore(reader, stack_tiny(targets), verify, changed)
        registered.run_restorers(savers, reader.prefix)

    def _outside_graph(self) -> list[Request]:
        """What registered savers will read."""
        known = {a.checkpoint_key for node in self._proto.nodes for a in node.attributes}
        known.add(OBJECT_GRAPH_KEY)
        others = (t for key, t in self._reader.tensors.items() if key not in known)
        return [Request(tensor.key, piece.box) for tensor in others for piece in tensor.pieces]

    def restore(
        self, saveables: Mapping[str, Any], python_states: Sequence[Any], savers: Mapping[str, Any]
    ) -> None:
        """Takes objects that TensorFlow has matched: now, or later as they are created."""
        if not (saveables or python_states or savers):
            return
        with as_stock_errors(), tf.device(None):
            self._refresh()
            claims = self._claims()
            for position in python_states:
                key = position.object_proto.attributes[0].checkpoint_key
                self._targets += claims.of_python_state(key, position.trackable)
            for key, claimed in saveables.items():
                self._targets += claims.of(key, claimed)
            for name, trackables in savers.items():
                self._savers.setdefault(name, {}).update(trackables)
            if not self._gathering:
                self.load()

    def offers(self, key: str) -> bool:
        """Whether the rules let a key be restored."""
        return key in self.matcher.available

    def initial_value(self, key: str, spec: str, shape: Any) -> Any:
        """Reads the tensor that a variable is being created from."""
        with as_stock_errors(), tf.device(None):
            self._refresh()
            found = self._claims().match(key, None, shape, spec)
            if found is None:
                self.matcher.finish()
                raise AssertionError(f"{key!r} was neither matched nor refused.")
            holding = scratch_holding(*found, tensors.host_device())
            fill_new(self._reader, [variable_target(holding, *found)])
            return holding.read()

    def _claims(self) -> Claims:
        servers_read = servers_do_io(self._reader.location, self._options)
        return Claims(self.matcher, self._aliases, servers_read, self._options.in_place)

    def _refresh(self) -> None:
        """Like stock TensorFlow, a deferred restore reads what is at the prefix by then."""
        if not self._gathering:
            background.wait()
            if not self._reader.is_current():
                self._reader = BundleReader(self._reader.location, self._reader.settings)
                self.matcher = Matcher(self._reader, self._options.rules)


def restore_graph(
    view: Any,
    reader: BundleReader,
    options: CheckpointOptions,
    proto: Any = None,
    approve: Callable[[LoadStatus], None] | None = None,
) -> LoadStatus:
    """Restores all objects that exist, and arranges for the others to be restored when made.

    `proto` replaces the stored object graph. `approve` sees the matches before anything changes.
    """
    loader = GraphLoader(reader, options)
    with tf.device(None):
        status = loader.gather(view, proto)
        try:
            if approve is not None:
                approve(status)
            loader.load()
        except BaseException:
            coordinator_of(status).withdraw()
            raise
    if options.rules is None:
        warn_of_random_weights(status)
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
