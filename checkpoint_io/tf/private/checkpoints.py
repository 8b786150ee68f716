"""The private side of TensorFlow's two checkpoint classes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeAlias

import tensorflow as tf

from checkpoint_io.tf.private import internals

StockCheckpoint: TypeAlias = Any  # A `tf.train.Checkpoint` or a `tf.compat.v1.train.Checkpoint`.
StockStatus: TypeAlias = Any  # A `CheckpointLoadStatus`, or another status of a stock restore.


def stock_class(checkpoint: StockCheckpoint) -> type:
    """Which of TensorFlow's two classes a checkpoint derives from."""
    is_newer = isinstance(checkpoint, tf.train.Checkpoint)
    cls: type = tf.train.Checkpoint if is_newer else tf.compat.v1.train.Checkpoint
    return cls


def graph_view(checkpoint: StockCheckpoint) -> internals.ObjectGraphView:
    """The `ObjectGraphView` of all that a checkpoint reaches."""
    return checkpoint._saver._graph_view


def stock_write(
    checkpoint: StockCheckpoint, prefix: str | tf.Tensor, options: tf.train.CheckpointOptions | None
) -> str:
    """Saves with TensorFlow's own ops. Inside a `tf.function`, the result is a tensor."""
    cls: Any = stock_class(checkpoint)
    written: str = cls._write(checkpoint, prefix, options=options)
    return written


def stock_read(
    checkpoint: StockCheckpoint, prefix: str | None, options: tf.train.CheckpointOptions | None
) -> StockStatus:
    """Restores with TensorFlow's own ops."""
    return checkpoint._saver.restore(save_path=prefix, options=options)


def count_save_in_session(checkpoint: StockCheckpoint) -> int:
    """Adds one to `save_counter` in graph mode, with the op that TensorFlow's `save` would use."""
    session = tf.compat.v1.get_default_session()
    if checkpoint._save_assign_op is None:
        counter = checkpoint.save_counter
        if not session.run(counter.is_initialized()):
            session.run(counter.initializer)
        checkpoint.__dict__["_save_assign_op"] = counter.assign_add(1)
    return int(session.run(checkpoint._save_assign_op))


def coordinator_of(status: StockStatus) -> internals.RestoreCoordinator:
    """TensorFlow's record of the restore that gave a status."""
    return status._checkpoint


def are_all_restored(status: StockStatus, objects: Iterable[internals.Trackable]) -> bool:
    """Whether every object with values was restored, among `objects` and those the restore met."""
    coordinator = coordinator_of(status)
    bound = {id(obj): obj for obj in coordinator.object_by_proto_id.values()}
    others = (obj for obj in (*objects, *coordinator.all_python_objects) if id(obj) not in bound)
    return all(obj._update_uid >= coordinator.restore_uid for obj in bound.values()) and not any(
        map(internals.saveable_objects_from_trackable, others)
    )
