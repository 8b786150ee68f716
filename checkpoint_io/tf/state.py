"""A checkpoint object as a state, for itself and for the manager."""

from __future__ import annotations

import contextlib
import copy
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from checkpoint_io.bundle.entries import OBJECT_GRAPH_KEY
from checkpoint_io.cluster.team import Team
from checkpoint_io.errors import CheckpointError, Fault
from checkpoint_io.formats.labels import stored_labels
from checkpoint_io.keras.graph.given import require_reached
from checkpoint_io.keras.private.tracking import is_trackable
from checkpoint_io.restore.reader import BundleReader
from checkpoint_io.save.checks import check_prefix
from checkpoint_io.save.job import SaveJob, run_save
from checkpoint_io.storage import locate
from checkpoint_io.tf.distribute import cluster, servers
from checkpoint_io.tf.errors import as_stock_errors
from checkpoint_io.tf.gfile_folders import needs_gfile
from checkpoint_io.tf.graph import capture, registered
from checkpoint_io.tf.graph.object_graph import Item, walk
from checkpoint_io.tf.graph.restorer import restore_graph
from checkpoint_io.tf.options import CheckpointOptions, settings_of
from checkpoint_io.tf.private import checkpoints, internals
from checkpoint_io.tf.private.holdings import Holding
from sharding_policies import log
from sharding_policies.base import ShardingPolicy
from sharding_policies.tf.stock_callback import CheckedCallback


class GraphState:
    """The objects of any TensorFlow checkpoint class, and `extra` items to save beside them.

    `read` restores from a prefix, for a caller that does more than the loader alone.
    """

    def __init__(
        self,
        checkpoint: Any,
        options: CheckpointOptions,
        extra: Sequence[Item] = (),
        read: Callable[[str], object] | None = None,
    ) -> None:
        self._checkpoint, self._options, self._extra = checkpoint, options, extra
        self._read = read
        self.durable = options.durable
        self.in_background = (
            bool(options.enable_async) and not internals.in_preemption_save_context()
        )

    def capture(self, prefix: str) -> Callable[[str], None]:
        """Does all that touches live objects or runs a collective op. The result does the rest."""
        require_reached(self._checkpoint, is_trackable)
        if reason := why_stock_ops(prefix, self._options):
            options = copy.copy(for_stock_save(self._options, reason))
            options.experimental_write_callbacks = None  # `saved` runs them.
            checkpoints.stock_write(self._checkpoint, prefix, options)
            return lambda record: None
        with contextlib.ExitStack() as preparing, tf.device(None):
            job = self._job(prefix, preparing)
            cleanup = preparing.pop_all()

        def write(record: str) -> None:
            with as_stock_errors(), cleanup:
                run_save(job, record)

        return write

    def _job(self, prefix: str, cleanup: contextlib.ExitStack) -> SaveJob:
        options, graph = self._options, walk(checkpoints.graph_view(self._checkpoint))
        settings, timeout = settings_of(options), options.cluster_timeout
        items = [*capture.items_of(graph), *self._extra]
        team = cluster.new_team(timeout) if cluster.are_shared(items) else Team.alone()
        with team.telling():
            location = locate(prefix, options.storage_options)
            check_prefix(location)
            devices = {item.value.device for item in items if isinstance(item.value, Holding)}
            servers.require_alive(devices if team.size == 1 else (), timeout)
            items = capture.detached(items) if self.in_background else items
            savers = graph.registered if team.leads else {}
            extra = registered.run_savers(savers, location, settings, cleanup)
            fingerprint, delegate = "", None
            if team.size > 1:
                snapshot, fingerprint = cluster.take_share(team, items, options.policy, extra)
            else:
                snapshot = capture.take_snapshot(items, options.policy, extra)
                if servers.servers_do_io(location, options):
                    delegate = servers.ServerWriter(snapshot.sources, settings, timeout)
            base = None if options.base is None else locate(options.base, options.storage_options)
            reuses = options.incremental or base is not None
            return SaveJob(
                location,
                snapshot.layout,
                snapshot.sources,
                settings,
                team,
                fingerprint,
                delegate,
                incremental=options.incremental,
                base=base,
                in_background=self.in_background,
                remote=servers.remote_sources(snapshot.sources) if delegate and reuses else (),
            )

    def saved(self, prefix: str) -> None:
        """Runs the write callbacks."""
        internals.execute_callbacks(self._options.experimental_write_callbacks or (), prefix)

    def restore(self, prefix: str) -> object:
        """Restores, and returns the status."""
        if self._read is not None:
            return self._read(prefix)
        require_reached(self._checkpoint, is_trackable)
        options = self._options
        reason = why_stock_ops(prefix, options)
        if not reason:
            reader = _open(prefix, options)
            if reader and (options.rules or OBJECT_GRAPH_KEY in reader.tensors):
                view = checkpoints.graph_view(self._checkpoint)
                status = restore_graph(view, reader, options)
                internals.async_wait()
                return status
            reason = "from a name-based checkpoint"
        if options.rules is not None:
            raise ValueError(f"RestoreRules do not apply {reason}, where TensorFlow's ops restore.")
        return checkpoints.stock_read(self._checkpoint, prefix, for_stock_ops(options, reason))

    def teams(self) -> Callable[[], Team]:
        """A function, for any thread, that starts an exchange among this checkpoint's workers."""
        if tf.executing_eagerly() and cluster.in_cluster():
            with tf.device(None):
                if cluster.are_shared(walk(checkpoints.graph_view(self._checkpoint)).items):
                    return functools.partial(cluster.new_team, self._options.cluster_timeout)
        return Team.alone


def why_stock_ops(prefix: Any, options: CheckpointOptions) -> str:
    """Says where we are if the engine cannot run here, and is empty if it can."""
    if not tf.executing_eagerly():
        return "in graph mode and inside tf.function"
    if needs_gfile(prefix):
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


def for_stock_save(options: CheckpointOptions, reason: str) -> CheckpointOptions:
    if options.incremental or options.base is not None:
        log.warning("Saves are written in full %s.", reason, once=True)
    return for_stock_ops(options, reason)


def for_stock_ops(options: CheckpointOptions, reason: str) -> CheckpointOptions:
    say = log.warning if options.enable_async else log.info
    say("TensorFlow's own ops run %s: not atomic, and not in the background.", reason)
    if not isinstance(options.policy, ShardingPolicy):
        options.policy = CheckedCallback(options.policy)
    return options


def _open(prefix: str, options: CheckpointOptions) -> BundleReader | None:
    """Opens a checkpoint, or returns None for one in TensorFlow's single-file V1 format."""
    location = locate(prefix, options.storage_options)
    try:
        return BundleReader(location, settings_of(options), stored_labels)
    except CheckpointError as error:
        is_part = prefix.endswith(".index") or ".data-" in os.path.basename(prefix)
        if error._fault is Fault.MISSING and not is_part and os.path.isfile(location.path):
            return None
        raise
