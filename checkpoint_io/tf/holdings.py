"""Finds the device buffers behind TensorFlow's many kinds of variable."""

from __future__ import annotations

import dataclasses
import enum
import sys
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.experimental import dtensor

from checkpoint_io.tf import internals
from sharding_policies.mesh import Sharding

_READS_PER_OP = 16
# A copy of so few elements costs less than the op that would prevent it.
_HARMLESS_COPY = 1024


@dataclasses.dataclass(slots=True)
class Holding:
    """A variable, or one partition of one, that can be read and written by its handles."""

    handles: Sequence[Any]  # One for each replica.
    device: str  # Of the first replica.
    dtype: Any
    shape: Any
    spec: str = ""  # Its place in the full tensor, if it is a partition.
    sharding: Sharding | None = None  # What cut it, for the checkpoint to record.
    on_every_worker: bool = False  # Whether the other workers of a cluster mirror it too.

    def read(self) -> Any | None:
        """The first replica's own buffer, which an update will leave alone. None if it has none."""
        handle = self.handles[0]
        try:
            # After a sparse update, a read would otherwise copy the whole variable.
            internals.disable_copy_on_read(handle)
            value = internals.read_variable_op(handle, self.dtype)
        except (tf.errors.FailedPreconditionError, tf.errors.NotFoundError):
            if internals.var_is_initialized_op(handle):
                raise
            return None
        # An anonymous variable that was never assigned reads as an empty vector.
        unassigned = value._shape_tuple() == (0,) and not internals.var_is_initialized_op(handle)
        return None if unassigned else value


def read_together(held: Sequence[Holding]) -> list[Any | None]:
    """What `read` gives for each holding, with fewer ops."""
    groups: dict[tuple[str, int], list[int]] = {}
    for number, holding in enumerate(held):
        groups.setdefault((holding.device, holding.dtype.as_datatype_enum), []).append(number)
    values: list[Any] = [None] * len(held)
    for numbers in groups.values():
        last = max(len(numbers) - _READS_PER_OP, 0)  # It overlaps, and so needs no other kernel.
        for start in [*range(0, last, _READS_PER_OP), last]:
            batch = numbers[start : start + _READS_PER_OP]
            for number, value in zip(batch, _read_batch([held[n] for n in batch]), strict=True):
                values[number] = value
    return values


def _read_batch(held: Sequence[Holding]) -> Sequence[Any | None]:
    if len(held) < _READS_PER_OP:  # TensorFlow takes milliseconds to build a kernel for each count.
        return [holding.read() for holding in held]
    try:
        for holding in held:
            count = holding.shape.num_elements()
            if count is None or count > _HARMLESS_COPY:
                internals.disable_copy_on_read(holding.handles[0])
        values = internals.read_variables([holding.handles[0] for holding in held], held[0].dtype)
    except (tf.errors.FailedPreconditionError, tf.errors.NotFoundError):
        return [holding.read() for holding in held]  # One has no buffer, and this tells which.
    pairs = zip(held, values, strict=True)
    return [holding.read() if value._shape_tuple() == (0,) else value for holding, value in pairs]


class _Kind(enum.Enum):
    PLAIN = enum.auto()
    KERAS = enum.auto()
    OTHER = enum.auto()


_kinds: dict[type, _Kind] = {}


def _kind(obj: Any) -> _Kind:
    """Whether an object saves itself exactly as a plain or a Keras 3 variable does."""
    kind = _kinds.get(type(obj))
    if kind is None:
        keras = getattr(sys.modules.get("keras"), "Variable", None)
        kind = _Kind.OTHER
        for base, name in ((internals.BaseResourceVariable, _Kind.PLAIN), (keras, _Kind.KERAS)):
            if isinstance(base, type) and isinstance(obj, base) and _saves_like(obj, base):
                kind = _kinds[type(obj)] = name
    return kind


def _saves_like(obj: Any, base: type) -> bool:
    hooks = ("_serialize_to_tensors", "_restore_from_tensors")
    same = all(getattr(type(obj), hook) is getattr(base, hook) for hook in hooks)
    return same and internals.trackable_has_serialize_to_tensor(obj)


def of_trackable(obj: Any) -> Holding | Any | None:
    """The holding or `DVariable` behind a plain or Keras variable, or None for other objects."""
    kind = _kind(obj)
    if kind is _Kind.OTHER or "_serialize_to_tensors" in obj.__dict__:
        return None
    return of_variable(obj.value) if kind is _Kind.KERAS else of_variable(obj)


def of_saveable(saveable: Any) -> Holding | Any | None:
    """The same for the `SaveableObject`s that partitioned and distributed variables give."""
    kind = type(saveable)
    if kind is internals.ResourceVariableSaveable:
        (spec,) = saveable.specs
        return Holding(
            [saveable.handle_op], spec.device, spec.dtype, saveable._var_shape, spec.slice_spec
        )
    if kind is internals.MirroredSaveable:
        return of_variable(saveable._mirrored_variable)
    if kind is internals.DistributedSaveable:
        return of_variable(saveable._distributed_variable)
    if kind is internals.DVariableSaveable:
        return saveable._dvariable
    if kind is internals.TrackableSaveable:
        return of_trackable(saveable._trackable)
    own = getattr(saveable, "holding", None)
    return own if isinstance(own, Holding) else None


def of_variable(variable: Any) -> Holding | Any | None:
    """The same for a TensorFlow variable, which may be mirrored."""
    while isinstance(variable, internals.SERVER_WRAPPERS):
        variable = variable._v
    replicas, everywhere = [variable], False
    if _kind(variable) is not _Kind.PLAIN:
        if isinstance(variable, dtensor.DVariable):
            return variable
        # Sync-on-read variables are reduced, and lazy TPU variables set up, by TensorFlow's code.
        if (
            not isinstance(variable, internals.DistributedVariable)
            or variable.synchronization == tf.VariableSynchronization.ON_READ
            or hasattr(variable, "_lazy_tracker")
            or any(_kind(replica) is not _Kind.PLAIN for replica in variable._values)
        ):
            return None
        replicas = list(variable._values)
        everywhere = getattr(variable.distribute_strategy.extended, "_num_workers", 1) > 1
    first = replicas[0]
    if "CUSTOM" in first.device:
        return None
    handles = [replica.handle for replica in replicas]
    return Holding(handles, first.device, first.dtype, first.shape, on_every_worker=everywhere)


def is_keras_variable(obj: Any) -> bool:
    """Whether `obj` is a Keras 3 variable."""
    return _kind(obj) is _Kind.KERAS


def of_any_variable(variable: Any) -> Any:
    """The holding or `DVariable` behind a TensorFlow or Keras variable, or else that variable."""
    variable = variable.value if is_keras_variable(variable) else variable
    held = of_variable(variable)
    return variable if held is None else held


def is_leaf_variable(obj: Any) -> bool:
    """Whether `obj` is an ordinary variable with nothing attached, so that it has no children."""
    return type(obj) is internals.ResourceVariable and not obj.__dict__.get(
        "_self_unconditional_checkpoint_dependencies"
    )
