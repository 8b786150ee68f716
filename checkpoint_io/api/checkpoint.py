"""The checkpoint object, for TensorFlow's objects and for Keras's on either backend."""

from __future__ import annotations

import os
import threading
from typing import TYPE_CHECKING, Any

from checkpoint_io.api import frameworks
from checkpoint_io.bundle import state_file
from checkpoint_io.errors import explained
from checkpoint_io.keras.objects import AnyCheckpoint, Status
from checkpoint_io.options import AnyOptions, copy_options
from checkpoint_io.runtime import background
from checkpoint_io.runtime.classes import with_base
from checkpoint_io.storage import Location, PathLike, locate

_counting = threading.RLock()  # Held while a checkpoint's `save_counter` moves.


class Checkpoint:
    """A drop-in `tf.train.Checkpoint`: faster, atomic, verified and in bounded memory.

    With TensorFlow's objects, an instance is a `tf.train.Checkpoint`. In graph mode, inside a
    `tf.function`, with a remote `experimental_io_device`, and on file systems that only
    `tf.io.gfile` knows, it runs TensorFlow's own ops with the same policy.

    With objects of Keras on JAX, it needs no TensorFlow and writes the same keys. It then takes
    layers, optimizers and variables, in plain lists, tuples and dicts. A layer must be built
    before it is restored.

    Args:
        root: An object whose attributes become the checkpoint's own.
        **kwargs: The objects to save, by name. With none, Keras's backend chooses the framework.

    Raises:
        ValueError: If an object cannot be saved, or the objects are of two frameworks.
    """

    # The methods use no state of their own and no `super`, so a manager can lend them to any
    # checkpoint object.

    def __init__(self, root: Any = None, **kwargs: Any) -> None:
        set_by_subclass = dict(vars(self))
        base = frameworks.objects_for([root, kwargs, set_by_subclass]).checkpoint_base
        vars(self).clear()
        self.__class__ = with_base(type(self), base)
        base.__init__(self, root, **kwargs)
        for name, value in set_by_subclass.items():
            setattr(self, name, value)  # Only now does the framework track it.

    if TYPE_CHECKING:  # The objects and `save_counter` are attributes.

        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...

    def save(self, file_prefix: PathLike, options: AnyOptions = None) -> str:
        """Saves to `file_prefix` with the next `save_counter` appended.

        The folder's state file then names this checkpoint alone, as with stock TensorFlow.

        Args:
            file_prefix: A path or URL.
            options: `CheckpointOptions`, ours or TensorFlow's.

        Returns:
            The prefix, with its number.

        Raises:
            CheckpointError: If the save fails, or the last background save has failed.
        """
        objects, own = frameworks.objects_of(self), copy_options(options)

        def save() -> Any:
            background.wait()  # Before the counter moves, since this may raise.
            if objects.why_stock_ops(os.fsdecode(file_prefix), own):
                return objects.checkpoint_base.save(self, file_prefix, own)
            prefix = f"{os.fsdecode(file_prefix)}-{count_save(self)}"
            location = locate(prefix, own.storage_options)
            own.experimental_write_callbacks = [
                *(own.experimental_write_callbacks or ()),
                lambda: _list_alone(location, own.durable),
            ]
            return self._write(prefix, own)

        with objects.errors():
            saved: str = objects.run_save(save)
        return saved

    def write(self, file_prefix: PathLike, options: AnyOptions = None) -> str:
        """Saves to the prefix as it is. It takes, returns and raises what `save` does."""
        return self._write(file_prefix, options)

    def _write(self, file_prefix: PathLike, options: AnyOptions = None) -> str:
        """The method that `write`, `save` and TensorFlow's own manager all call."""
        objects, own = frameworks.objects_of(self), copy_options(options)
        with objects.errors():
            return objects.run_save(lambda: objects.write(self, file_prefix, own))

    def read(self, save_path: PathLike | None, options: AnyOptions = None) -> Status:
        """Restores the objects that exist, and arranges for the others to be restored when made.

        Args:
            save_path: A prefix that `write` or `save` returned, or None to restore nothing.
            options: `CheckpointOptions`, ours or TensorFlow's.

        Returns:
            A status with TensorFlow's assertions, and a `report` unless TensorFlow's ops ran.

        Raises:
            MismatchError: If a shape or dtype differs. No variable has changed then.
            CorruptCheckpointError: If the checkpoint is damaged.
            CheckpointError: If there is no checkpoint, or it cannot be read.
        """
        objects, own = frameworks.objects_of(self), copy_options(options)
        with objects.errors():
            background.wait()
            if save_path is None:
                return objects.empty_status(self, own)
            return objects.read(self, save_path, own)

    def restore(self, save_path: PathLike | None, options: AnyOptions = None) -> Status:
        """Like `read`, but also restores `save_counter` and takes a SavedModel's folder."""
        objects = frameworks.objects_of(self)
        with objects.errors():
            return objects.restore(self, save_path, copy_options(options))

    def sync(self) -> None:
        """Waits for the background save, if there is one.

        Raises:
            CheckpointError: If that save has failed.
        """
        with frameworks.objects_of(self).errors():
            background.wait(raise_all=True)


def count_save(checkpoint: AnyCheckpoint) -> int:
    """Adds one to a checkpoint's `save_counter`, and returns a number that no other thread gets."""
    with _counting:
        return frameworks.objects_of(checkpoint).count_save(checkpoint)


def _list_alone(location: Location, durable: bool) -> None:
    folder, name = os.path.split(location.path)
    path, state = os.path.join(folder, state_file.NAME), state_file.State(name, {name: 0})
    with explained("write", path):
        location.storage.update(path, lambda: state_file.encode(state), durable)
