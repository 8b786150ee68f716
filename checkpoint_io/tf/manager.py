"""The manager, with the arguments and the ways of `tf.train.CheckpointManager`."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from checkpoint_io.api import manager as counted
from checkpoint_io.errors import CheckpointError, CorruptCheckpointError
from checkpoint_io.keras.choosing import instead_of
from checkpoint_io.manager.manager import Manager, State
from checkpoint_io.manager.retention import Retention
from checkpoint_io.options import CheckpointOptions
from checkpoint_io.storage import PathLike
from checkpoint_io.tf.checkpoint import Checkpoint, count_save
from checkpoint_io.tf.distribute import cluster
from checkpoint_io.tf.errors import as_stock_errors
from checkpoint_io.tf.gfile_folders import GFileFolders, needs_gfile
from checkpoint_io.tf.options import own_copy
from checkpoint_io.tf.private import checkpoints
from checkpoint_io.tf.state import GraphState
from checkpoint_io.tf.traces import outside_traces

_UNREADABLE = (tf.errors.NotFoundError, tf.errors.DataLossError, tf.errors.OutOfRangeError)


class CheckpointManager(counted.CountedManager, tf.train.CheckpointManager):  # type: ignore[misc]
    __doc__ = counted.CountedManager.__doc__

    # It shares no state with TensorFlow's class, from which it derives only to pass for one.
    # Named here, the members are listed as the public class's own.
    __init__ = counted.CountedManager.__init__
    checkpoints = counted.CountedManager.checkpoints
    latest_checkpoint = counted.CountedManager.latest_checkpoint
    best_checkpoint = counted.CountedManager.best_checkpoint
    save = outside_traces(counted.CountedManager.save)
    restore_or_initialize = counted.CountedManager.restore_or_initialize
    sync = counted.CountedManager.sync
    _increment: Any = None  # In graph mode, the op that moves the counter on.

    def __new__(cls, checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        other = instead_of(cls, checkpoint)
        return other(checkpoint, *args, **kwargs) if other else object.__new__(cls)

    def _open(self, name: str, retention: Retention, mirror: PathLike | None) -> Manager:
        return open_manager(self._directory, name, retention, self._options, mirror)

    def _in_cluster(self) -> bool:
        return cluster.in_cluster()

    def _errors(self) -> contextlib.AbstractContextManager[object]:
        return as_stock_errors()

    def _evaluate(self, value: Any) -> Any:
        if tf.is_tensor(value) and not tf.executing_eagerly():
            value = tf.compat.v1.get_default_session().run(value)
        return super()._evaluate(value)

    def _write(self, number: int, options: Any, commit: Callable[[State], str]) -> str:
        prefix, base = self._core.prefix_for(number), _class_of(self._checkpoint)

        def write(asked: str, own: Any) -> str:
            if asked != prefix:
                raise ValueError(
                    f"The manager saves to {prefix!r}, which was changed to {asked!r}."
                )
            return commit(GraphState(self._checkpoint, own_copy(own)))

        return checkpoints.write_through(self._checkpoint, base, prefix, own_copy(options), write)

    def _count_save(self) -> int:
        _class_of(self._checkpoint)  # It refuses what is no checkpoint.
        if tf.executing_eagerly():
            return count_save(self._checkpoint)
        session = tf.compat.v1.get_default_session()
        if self._increment is None:
            counter = self._checkpoint.save_counter
            if not session.run(counter.is_initialized()):
                session.run(counter.initializer)
            self._increment = counter.assign_add(1)
        return int(session.run(self._increment))

    def _state_to_restore(self) -> State:
        options = own_copy(self._options)
        read = functools.partial(_restore, self._checkpoint, options)
        return GraphState(self._checkpoint, options, read=read)


def open_manager(
    directory: str,
    name: str,
    retention: Retention,
    options: CheckpointOptions,
    mirror: PathLike | None = None,
) -> Manager:
    """The manager of a folder on any file system that we or TensorFlow know."""
    with as_stock_errors():
        if needs_gfile(directory):
            return Manager(GFileFolders(), directory, directory, name, retention, mirror=mirror)
        return counted.open_manager(directory, name, retention, options, mirror)


def _restore(checkpoint: Any, options: CheckpointOptions, prefix: str) -> None:
    """Calls the checkpoint's own `restore`, with our loader and the manager's options beneath."""

    def beneath(method: Callable[..., Any], default: Any = options) -> Callable[..., Any]:
        return lambda this, save_path, options=None: method(this, save_path, options or default)

    twin = checkpoints.twin(
        checkpoint,
        _class_of(checkpoint),
        read=beneath(Checkpoint.read),
        restore=beneath(Checkpoint.restore),
        sync=Checkpoint.sync,
    )
    takes_options = "options" in inspect.signature(twin.restore).parameters
    try:
        twin.restore(prefix, **({"options": options} if takes_options else {}))
    except _UNREADABLE as error:
        if isinstance(error, CheckpointError):
            raise
        raise CorruptCheckpointError(error.message) from error  # From TensorFlow's ops.


def _class_of(checkpoint: Any) -> Any:
    return Checkpoint if isinstance(checkpoint, Checkpoint) else checkpoints.stock_class(checkpoint)
