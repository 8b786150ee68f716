"""`tf.train.Checkpoint` on Shardwright's saver and loader."""

from __future__ import annotations

import os
from typing import Any

import tensorflow as tf
from absl import logging

from checkpoint_io.bundle.entries import OBJECT_GRAPH_KEY
from checkpoint_io.errors import CheckpointError, Fault, explained
from checkpoint_io.manager import state_file
from checkpoint_io.restore.reader import BundleReader
from checkpoint_io.runtime import background
from checkpoint_io.storage import Location, can_locate, locate
from checkpoint_io.tf.errors import as_stock_errors
from checkpoint_io.tf.graph.restorer import restore_graph
from checkpoint_io.tf.options import CheckpointOptions, own_copy
from checkpoint_io.tf.private import internals
from checkpoint_io.tf.state import save_graph
from sharding_policies import ShardingPolicy
from sharding_policies.tf.stock_callback import CheckedCallback


class Checkpoint(tf.train.Checkpoint):  # type: ignore[misc]
    """A drop-in `tf.train.Checkpoint`: faster, atomic, verified and in bounded memory.

    Its methods take `checkpoint_io.CheckpointOptions` as well as TensorFlow's. In graph mode,
    inside a `tf.function`, with a remote `experimental_io_device`, and on file systems that only
    `tf.io.gfile` knows, it runs TensorFlow's own ops with the same policy.
    """

    # It has no state of its own, so that `adopt` can share a stock checkpoint's.

    def save(self, file_prefix: Any, options: Any = None) -> Any:
        """Saves to `file_prefix` with the next `save_counter` appended, and returns that prefix."""
        self.sync()  # Before the counter moves, since this may raise.
        own = _private(options)
        if why_stock_ops(os.fsdecode(file_prefix), own):
            return super().save(file_prefix, own)
        number = int(self.save_counter.assign_add(1).numpy())
        prefix = f"{os.fsdecode(file_prefix)}-{number}"
        with as_stock_errors():
            place = locate(prefix, own.storage_options)
        own.experimental_write_callbacks = [
            *(own.experimental_write_callbacks or ()),
            lambda: _list_alone(place, own.durable),
        ]
        return self._write(prefix, own)

    def _write(self, file_prefix: Any, options: Any = None) -> Any:
        options = _private(options)
        if tf.is_tensor(file_prefix) and tf.executing_eagerly():
            file_prefix = tf.convert_to_tensor(file_prefix).numpy()
        if not tf.is_tensor(file_prefix):
            file_prefix = os.fsdecode(file_prefix)
        if reason := why_stock_ops(file_prefix, options):
            self.sync()
            return super()._write(file_prefix, _for_stock_ops(options, reason))
        with as_stock_errors():
            save_graph(self._saver._graph_view, file_prefix, options)
        return file_prefix

    def read(self, save_path: Any, options: Any = None) -> Any:
        """Restores from a prefix that `write` or `save` returned, and returns a status."""
        options = _private(options)
        self.sync()
        if save_path is None:
            return super().read(None, options)
        save_path = os.fsdecode(save_path.numpy() if tf.is_tensor(save_path) else save_path)
        reason = why_stock_ops(save_path, options)
        if not reason:
            with as_stock_errors():
                reader = _open(save_path, options)
                if reader and (options.rules or OBJECT_GRAPH_KEY in reader.tensors):
                    status = restore_graph(self._saver._graph_view, reader, options)
                    internals.async_wait()
                    return status
            reason = "from a name-based checkpoint"
        if options.rules is not None:
            raise ValueError(f"RestoreRules do not apply {reason}, where TensorFlow's ops restore.")
        return super().read(save_path, _for_stock_ops(options, reason))

    def restore(self, save_path: Any, options: Any = None) -> Any:
        """Like `read`, but also restores `save_counter` and takes a SavedModel's folder."""
        options = _private(options)
        if save_path is None or why_stock_ops(os.fsdecode(save_path), options):
            return super().restore(save_path, options)
        with as_stock_errors():
            prefix = locate(save_path, options.storage_options).saved_model_variables() or save_path
        status = self.read(prefix, options)
        self._maybe_create_save_counter()
        if hasattr(status, "add_to_optionally_restored"):
            status.add_to_optionally_restored(self.save_counter)
        return status

    def sync(self) -> None:
        """Waits for the background save, if there is one, and raises its failure."""
        with as_stock_errors():
            background.wait()


def _list_alone(place: Location, durable: bool) -> None:
    """Makes the folder's state file name this checkpoint and no other, as stock TensorFlow does."""
    folder, name = os.path.split(place.path)
    path = os.path.join(folder, state_file.NAME)
    with as_stock_errors(), explained("write", path):
        place.storage.replace(path, state_file.encode(state_file.State([name], [], 0)), durable)


def adopt(checkpoint: Any) -> Any:
    """Lets a plain `tf.train.Checkpoint` use our saver and loader. Both share one state."""
    if type(checkpoint) is not tf.train.Checkpoint:
        return checkpoint
    twin = object.__new__(Checkpoint)
    object.__setattr__(twin, "__dict__", vars(checkpoint))
    return twin


def why_stock_ops(prefix: Any, options: CheckpointOptions) -> str:
    """Says where we are if the engine cannot run here, and is empty if it can."""
    if not tf.executing_eagerly():
        return "in graph mode and inside tf.function"
    if not can_locate(prefix):
        return "on a file system that only tf.io.gfile knows"
    if options.experimental_io_device:
        here = internals.device_spec(internals.local_task())
        there = internals.device_spec(options.experimental_io_device)
        if there.job not in (None, "localhost") and (there.job, there.task or 0) != (
            here.job,
            here.task,
        ):
            return "with a remote experimental_io_device"
    return ""


def _private(options: Any) -> CheckpointOptions:
    """Our copy of the options, in which TensorFlow's methods do not see `enable_async`."""
    own = own_copy(options)
    own.enable_async = own.enable_async or own.experimental_enable_async_checkpoint
    own.experimental_enable_async_checkpoint = False
    return own


def _for_stock_ops(options: CheckpointOptions, reason: str) -> CheckpointOptions:
    level = logging.WARNING if options.enable_async else logging.INFO
    logging.log(
        level, "TensorFlow's own ops run %s: not atomic, and not in the background.", reason
    )
    if not isinstance(options.policy, ShardingPolicy):
        options.policy = CheckedCallback(options.policy)
    return options


def _open(prefix: str, options: CheckpointOptions) -> BundleReader | None:
    """Opens a checkpoint, or returns None for one in TensorFlow's single-file V1 format."""
    location = locate(prefix, options.storage_options)
    try:
        return BundleReader(location, options._settings())
    except CheckpointError as error:
        is_part = prefix.endswith(".index") or ".data-" in os.path.basename(prefix)
        if error._fault is Fault.MISSING and not is_part and os.path.isfile(location.path):
            return None
        raise
