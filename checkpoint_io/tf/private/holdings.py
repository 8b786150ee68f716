"""Finds the device buffers behind the classes of variable that `internals` lists.

Any other class, and any subclass, has no holding, and goes through its own save and restore code.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Sequence

import tensorflow as tf
from tensorflow.experimental import dtensor

from checkpoint_io.keras.private.layers import is_keras_variable, variable_classes
from checkpoint_io.keras.types import Variable
from checkpoint_io.tf.private import internals
from sharding_policies.mesh import Sharding

_READS_PER_OP = 16
# A copy of so few elements costs less than the op that would prevent it.
_HARMLESS_COPY = 1024


@dataclasses.dataclass(slots=True)
class Holding:
    """A variable, or one partition of one, that can be read and written by its handles."""

    handles: Sequence[internals.Handle]  # One for each replica.
    device: str  # Of the first replica.
    dtype: tf.DType
    shape: tf.TensorShape
    spec: str = ""  # Its place in the full tensor, if it is a partition.
    sharding: Sharding | None = None  # The sharding that it is a block of, to be recorded.
    on_every_worker: bool = False  # Whether the other workers of a cluster mirror it too.

    def read(self) -> tf.Tensor | None:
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


def read_together(held: Sequence[Holding]) -> list[tf.Tensor | None]:
    """What `read` gives for each holding, with fewer ops."""
    groups: dict[tuple[str, int], list[int]] = {}
    for number, holding in enumerate(held):
        groups.setdefault((holding.device, holding.dtype.as_datatype_enum), []).append(number)
    values: list[tf.Tensor | None] = [None] * len(held)
    for numbers in groups.values():
        last = max(len(numbers) - _READS_PER_OP, 0)  # It overlaps, and so needs no other kernel.
        for start in [*range(0, last, _READS_PER_OP), last]:
            batch = numbers[start : start + _READS_PER_OP]
            for number, value in zip(batch, _read_batch([held[n] for n in batch]), strict=True):
                values[number] = value
    return values


def _read_batch(held: Sequence[Holding]) -> Sequence[tf.Tensor | None]:
    if len(held) < _READS_PER_OP:  # TensorFlow takes milliseconds to build a kernel for each count.
        return [holding.read() for holding in held]
    try:
        for holding in held:
            count = holding.shape.num_elements()
            if count is None or count > _HARMLESS_COPY:
                internals.disable_copy_on_read(holding.handles[0])
        values = internals.read_variables([holding.handles[0] for holding in held], held[0].dtype)
    except (tf.errors.FailedPreconditionError, tf.errors.NotFoundError):
        return [holding.read() for holding in held]  # Finds the variable with no buffer.
    pairs = zip(held, values, strict=True)
    return [holding.read() if value._shape_tuple() == (0,) else value for holding, value in pairs]


# What a subclass, or one object, replaces to be saved in another way.
_HOOKS = ("_serialize_to_tensors", "_restore_from_tensors", "_gather_saveables_for_checkpoint")


def _is_one_of(obj: object, classes: Container[type]) -> bool:
    """Whether an object is of exactly one of `classes`. A subclass may behave in any way."""
    return type(obj) in classes and obj.__dict__.keys().isdisjoint(_HOOKS)


def of_trackable(obj: internals.Trackable) -> Holding | dtensor.DVariable | None:
    """The holding or `DVariable` behind a plain or Keras variable, or None for other objects."""
    if _is_one_of(obj, internals.PLAIN_VARIABLES):
        return _of_replicas([obj], False)
    return of_variable(obj.value) if _is_one_of(obj, variable_classes()) else None


def of_saveable(saveable: internals.SaveableObject) -> Holding | dtensor.DVariable | None:
    """The holding or `DVariable` behind a partitioned or distributed variable's saveable."""
    kind = type(saveable)
    if kind is internals.ResourceVariableSaveable:
        held = of_variable(saveable.op)
        spec = saveable.specs[0].slice_spec
        return dataclasses.replace(held, spec=spec) if isinstance(held, Holding) else None
    if kind is internals.MirroredSaveable:
        return of_variable(saveable._mirrored_variable)
    if kind is internals.DistributedSaveable:
        return of_variable(saveable._distributed_variable)
    if kind is internals.DVariableSaveable:
        return of_variable(saveable._dvariable)
    if kind is internals.TrackableSaveable:
        return of_trackable(saveable._trackable)
    own = getattr(saveable, "holding", None)
    return own if isinstance(own, Holding) else None


def of_variable(variable: Variable) -> Holding | dtensor.DVariable | None:
    """The holding or `DVariable` behind a TensorFlow variable, which may be mirrored."""
    while _is_one_of(variable, internals.SERVER_WRAPPERS):
        variable = variable._v
    replicas, everywhere = [variable], False
    if not _is_one_of(variable, internals.PLAIN_VARIABLES):
        if type(variable) is dtensor.DVariable:
            return variable
        # Sync-on-read variables are reduced by TensorFlow's code.
        if (
            not _is_one_of(variable, internals.MIRRORED_VARIABLES)
            or variable.synchronization == tf.VariableSynchronization.ON_READ
            or not all(_is_one_of(each, internals.PLAIN_VARIABLES) for each in variable._values)
        ):
            return None
        replicas = list(variable._values)
        everywhere = getattr(variable.distribute_strategy.extended, "_num_workers", 1) > 1
    return _of_replicas(replicas, everywhere)


def _of_replicas(replicas: Sequence[tf.Variable], everywhere: bool) -> Holding | None:
    first = replicas[0]
    if "CUSTOM" in (device := first.device):
        return None
    handles = [replica.handle for replica in replicas]
    return Holding(handles, device, first.dtype, first.shape, on_every_worker=everywhere)


def parts_of(
    variable: Variable, key: str
) -> Sequence[Holding | dtensor.DVariable | internals.SaveableObject]:
    """A variable's holding or `DVariable`, or else the `SaveableObject`s that it makes itself."""
    inner = variable.value if _is_one_of(variable, variable_classes()) else variable
    if (held := of_variable(inner)) is not None:
        return [held]
    factories = internals.saveable_objects_from_trackable(inner).values()
    made = (factory(name=key) if callable(factory) else factory for factory in factories)
    saveables = [one for some in made for one in internals.saveable_objects_for_op(some, key)]
    specs = [spec for saveable in saveables for spec in saveable.specs]
    if len({spec.name for spec in specs}) != 1:
        raise TypeError(
            f"{key!r} is a {type(inner).__name__}, which does not save itself as one "
            "tensor. Give it to a checkpoint_io.Checkpoint."
        )
    for spec in specs:
        spec.name = key
    return saveables


def is_leaf_variable(obj: object) -> bool:
    """Whether `obj` is an ordinary variable with nothing attached, so that it has no children."""
    return type(obj) is internals.ResourceVariable and not obj.__dict__.get(
        "_self_unconditional_checkpoint_dependencies"
    )


def needed_shape(saveable: internals.SaveableObject) -> tf.TensorShape | None:
    """The shape that a saveable needs, if it is known to restore a variable as it is."""
    for name in ("_sync_on_read_variable", "_distributed_variable", "_mirrored_variable"):
        if hasattr(saveable, name):
            return getattr(saveable, name).shape
    owner: internals.Trackable = getattr(saveable, "_trackable", None)
    if isinstance(owner, tf.Variable) or is_keras_variable(owner):
        # Restore code from elsewhere may expect any shape, such as that of packed values.
        home = getattr(owner._restore_from_tensors, "__module__", "")
        return owner.shape if home.startswith(("tensorflow.", "keras.")) else None
    return saveable._var_shape if type(saveable) is internals.ResourceVariableSaveable else None
