"""The hooks through which TensorFlow's object matching passes matched objects to our loader."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import tensorflow as tf

from checkpoint_io.bundle.entries import StoredTensor
from checkpoint_io.keras.private.layers import is_uninitialized, when_initialized
from checkpoint_io.keras.types import Variable
from checkpoint_io.restore.object_graph import VALUE
from checkpoint_io.tf.private import holdings, internals

# On a variable: the last restore that met it, and the last that did not leave it out.
_FILLED = "_self_shardwright_filled"

# What a stored key is restored into: a `Holding`, a variable, or a `SaveableObject`.
Claim: TypeAlias = Any
# By the name of each registered saver, its objects by their paths.
RegisteredSavers: TypeAlias = Mapping[str, Mapping[str, Any]]
Optimizer: TypeAlias = Any  # A TensorFlow or legacy Keras optimizer, which has slot variables.


class Loader(Protocol):
    """The part of a restore that the hooks call."""

    has_rules: bool
    dry_run: bool

    def restore(
        self,
        saveables: Mapping[str, Claim],
        python_states: Sequence[Position],
        savers: RegisteredSavers,
    ) -> None:
        """Restores objects that have been matched."""

    def initial_value(self, key: str, spec: str, shape: tf.TensorShape | None) -> tf.Tensor:
        """The tensor that a variable is created from."""

    def takes(self, number: int, obj: internals.Trackable) -> bool:
        """Whether the loader pairs an object that TensorFlow has reached, and all inside it."""

    def offers(self, key: str, shape: tf.TensorShape) -> bool:
        """Whether the rules let a key be restored into a shape."""


class _Metadata:
    """The part of TensorFlow's checkpoint reader that its coordinator asks for."""

    def __init__(self, tensors: Mapping[str, StoredTensor]) -> None:
        self._tensors = tensors

    def get_variable_to_dtype_map(self) -> dict[str, tf.DType]:
        used = {t.dtype.code for t in self._tensors.values()}
        dtypes = {code: tf.as_dtype(code) for code in used}
        return {key: dtypes[tensor.dtype.code] for key, tensor in self._tensors.items()}

    def get_variable_to_shape_map(self) -> dict[str, tuple[int, ...]]:
        return {key: tensor.shape for key, tensor in self._tensors.items()}


class Coordinator(internals.RestoreCoordinator):  # type: ignore[misc]
    """TensorFlow's record of one restore, which lives on for deferred restores."""

    def __init__(
        self,
        loader: Loader,
        proto: internals.TrackableObjectGraph,
        tensors: Mapping[str, StoredTensor],
        prefix: str,
        view: internals.ObjectGraphView,
        options: tf.train.CheckpointOptions,
    ) -> None:
        with tf.device("/device:CPU:0"):
            prefix_tensor = tf.constant(prefix.encode(errors="surrogateescape"))
        super().__init__(proto, prefix, prefix_tensor, _Metadata(tensors), {}, view, options, None)
        self.loader = loader
        self.withdrawn = False
        self.slot_shapes: dict[int, tf.TensorShape] = {}  # The shape of each slot's own variable.
        # The variables that `_Child` has claimed, by key. None if it may claim no variable.
        is_plain = not (self.slot_restorations or loader.has_rules)
        self.leaves: dict[str, Claim] | None = {} if is_plain else None
        self._batch: list[tuple[Any, Any, Any]] | None = None  # What `bind_all` has found.

    def restore_saveables(
        self,
        tensor_saveables: Mapping[str, Claim],
        python_positions: Sequence[Position],
        registered_savers: RegisteredSavers | None = None,
        reader: object = None,
    ) -> list[tf.Operation]:
        if self._batch is not None:
            self._batch.append((tensor_saveables, python_positions, registered_savers))
            return []
        if self.leaves:
            tensor_saveables, self.leaves = {**self.leaves, **tensor_saveables}, {}
        self.loader.restore(tensor_saveables, python_positions, registered_savers or {})
        return []

    def bind_all(self, objects: Mapping[int, internals.Trackable]) -> None:
        """Binds objects to nodes, and restores them together.

        TensorFlow follows the edges of those that the loader does not take, where any are left.
        """
        positions = (Position(self, number) for number in objects)
        bind = internals.CheckpointPosition.bind_object
        bound = [position for position in positions if bind(position, objects[position.proto_id])]
        self._batch = batch = []
        try:
            for position in bound:
                node, has_slots = position.object_proto, position.proto_id in self.slot_restorations
                is_leaf = not (node.children or node.slot_variables or has_slots)
                if is_leaf or self.loader.takes(position.proto_id, position.trackable):
                    batch.append(position._single_restore()[1:])
                else:
                    position._restore_descendants()
        finally:
            self._batch = None
        savers: dict[str, dict[str, Any]] = {}
        for name, trackables in (item for *_, found in batch for item in (found or {}).items()):
            savers.setdefault(name, {}).update(trackables)
        saveables = {key: claim for found, _, _ in batch for key, claim in found.items()}
        self.restore_saveables(saveables, [p for _, found, _ in batch for p in found], savers)

    def defer(self, obj: internals.Trackable, name: str, number: int) -> None:
        """Has TensorFlow restore a node into an object's attribute, once that is set."""
        obj._maybe_initialize_trackable()
        obj._deferred_dependencies.setdefault(name, []).append(Position(self, number))

    def follows_its_variable(self, slot: int) -> bool:
        """Whether a slot was saved with the shape of its variable, and so is resized with it."""
        own, other = (
            [
                self.shape_map.get(a.checkpoint_key)
                for a in self.object_graph_proto.nodes[n].attributes
            ]
            for n in (slot, self.slot_owners[slot])
        )
        return own == other

    @functools.cached_property
    def slot_owners(self) -> dict[int, int]:
        """The node of the variable that each slot of a legacy optimizer belongs to."""
        slots = (slot for node in self.object_graph_proto.nodes for slot in node.slot_variables)
        return {slot.slot_variable_node_id: slot.original_variable_node_id for slot in slots}

    def withdraw(self) -> None:
        """Cancels the deferred restores of a checkpoint that turned out to be unusable."""
        self.expect_partial = self.withdrawn = True
        for obj in list(self.object_by_proto_id.values()):
            waiting = [*obj._deferred_dependencies.values()]
            for by_variable in getattr(obj, "_deferred_slot_restorations", {}).values():
                waiting += by_variable.values()
            for positions in waiting:
                positions[:] = [p for p in positions if p.checkpoint is not self]


class Position(internals.CheckpointPosition):  # type: ignore[misc]
    """A node of the stored object graph."""

    __slots__ = ()

    def create_child_position(self, node_id: int) -> Position:
        kind = Position if self._checkpoint.leaves is None else _Child
        return kind(self._checkpoint, node_id)

    def bind_object(self, trackable: internals.Trackable) -> bool:
        """Returns whether TensorFlow should visit the object."""
        is_taken = self._checkpoint.loader.takes(self._proto_id, trackable)
        return not is_taken and bool(super().bind_object(trackable))

    def restore(self, trackable: internals.Trackable, reader: object = None) -> None:
        if self._checkpoint.withdrawn:
            return
        with tf.init_scope():
            super().restore(trackable, reader)
            self._checkpoint.loader.restore({}, (), {})  # The loader may have taken the object.

    def _single_restore(self) -> Any:
        """Lets an earlier, deferred restore fill a variable that later ones have only left out.

        TensorFlow skips an object that a later restore has met, and its assertions need that mark.
        """
        coordinator, obj = self._checkpoint, self.trackable
        filled = getattr(obj, _FILLED, None)
        if filled is None and not coordinator.loader.has_rules:
            return super()._single_restore()
        obj._maybe_initialize_trackable()
        key, met, own = _variable_key(self.object_proto), obj._update_uid, coordinator.restore_uid
        if key is None or own == met:
            return super()._single_restore()
        obj._update_uid = last = filled[1] if filled and filled[0] == met else met
        found = super()._single_restore()
        obj._update_uid = max(met, own)
        last = max(last, own) if key in coordinator.shape_map else last
        obj.__dict__[_FILLED] = obj._update_uid, last
        return found

    def gather_ops_or_named_saveables(self) -> Any:
        key, obj = _variable_key(self.object_proto), self.trackable
        if key is not None:
            if (held := _holding(obj)) is not None:
                return (), {key: held}, (), {}
            if is_uninitialized(obj):
                return (), keras_claims(self._checkpoint.loader, {key: obj}), (), {}
        return super().gather_ops_or_named_saveables()

    def is_simple_variable(self) -> bool:
        """Whether the variable may be created from the stored value, skipping its initializer."""
        loader = self._checkpoint.loader
        if loader.dry_run or self._checkpoint.withdrawn or not super().is_simple_variable():
            return False
        if not loader.has_rules:
            return True
        # Rules need the target's shape and dtype, which only a slot has before it exists.
        key = self.object_proto.attributes[0].checkpoint_key
        shape = self._checkpoint.slot_shapes.get(self._proto_id)
        return shape is not None and loader.offers(key, shape)

    def value_shape(self) -> Any:
        like = self._checkpoint.slot_shapes.get(self._proto_id)
        if like is None and (stored := super().value_shape()) is not None:
            return list(stored)
        return like

    def value_tensors(self, shape_and_slices: Mapping[str, str] | None = None) -> Any:
        if getattr(self, "has_non_trivial_reshard_callback", bool)():
            return super().value_tensors(shape_and_slices)  # TPU embeddings reshard themselves.
        shape = self._checkpoint.slot_shapes.get(self._proto_id)
        with tf.init_scope():
            return {
                attribute.name: self._checkpoint.loader.initial_value(
                    attribute.checkpoint_key,
                    (shape_and_slices or {}).get(attribute.name, ""),
                    shape,
                )
                for attribute in self.object_proto.attributes
            }

    def create_slot_variable_position(
        self, optimizer_object: Optimizer, variable: Variable, slot_variable_id: int, *args: Any
    ) -> Any:
        coordinator = self._checkpoint
        if coordinator.loader.has_rules and coordinator.follows_its_variable(slot_variable_id):
            coordinator.slot_shapes[slot_variable_id] = variable.shape
        optimizer = _SlotMaker(optimizer_object)
        return super().create_slot_variable_position(optimizer, variable, slot_variable_id, *args)


class _Child(Position):
    """Claims an ordinary variable as it is bound, where TensorFlow would queue it for a visit.

    With thousands of variables those visits, which find nothing more, are a third of a restore.
    """

    __slots__ = ()

    def bind_object(self, trackable: internals.Trackable) -> bool:
        """Returns whether TensorFlow should visit the object."""
        coordinator, number = self._checkpoint, self._proto_id
        node = coordinator.object_graph_proto.nodes[number]
        if (
            coordinator.leaves is None
            or number in coordinator.matched_proto_ids
            or node.children
            or (key := _variable_key(node)) is None
            or (held := _holding(trackable)) is None
        ):
            return bool(super().bind_object(trackable))
        coordinator.matched_proto_ids.add(number)
        coordinator.object_by_proto_id[number] = trackable
        trackable._maybe_initialize_trackable()
        if trackable._update_uid < coordinator.restore_uid:
            trackable._update_uid = coordinator.restore_uid
            coordinator.leaves[key] = held
        return False

    def restore(self, trackable: internals.Trackable, reader: object = None) -> None:
        """Restores an object that was missing at first, which no visit of its parent follows."""
        self.__class__ = Position
        self.restore(trackable, reader)


def _variable_key(node: internals.TrackableObjectGraph.TrackableObject) -> str | None:
    """The key of a node that holds one variable's value, and nothing else."""
    attributes = node.attributes
    if len(attributes) == 1 and (only := attributes[0]).name == VALUE:
        return str(only.checkpoint_key)
    return None


def _holding(obj: internals.Trackable) -> Claim | None:
    """The holding or `DVariable` of an initialized variable that has no registered saver."""
    if type(obj) is not internals.ResourceVariable and is_uninitialized(obj):
        return None
    held = holdings.of_trackable(obj)
    return None if held is None or internals.get_registered_saver_name(obj) else held


def keras_claims(loader: Loader, variables: Mapping[str, Variable]) -> dict[str, Claim]:
    """Claims for the Keras variables that have a buffer. The others are restored once they do."""

    def restore_late(key: str, variable: Variable) -> None:
        with tf.init_scope():
            loader.restore({key: variable}, (), {})

    for key, variable in variables.items():
        if is_uninitialized(variable):
            when_initialized(variable, functools.partial(restore_late, key, variable))
    return {key: variable for key, variable in variables.items() if not is_uninitialized(variable)}


class _SlotMaker:
    """Stands in for an optimizer, because TensorFlow makes a slot's position of its own class."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer

    def _create_or_restore_slot_variable(
        self, slot_variable_position: internals.CheckpointPosition, **kwargs: Any
    ) -> Any:
        slot_variable_position.__class__ = Position
        return self._optimizer._create_or_restore_slot_variable(
            slot_variable_position=slot_variable_position, **kwargs
        )
