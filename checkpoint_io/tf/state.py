"""Saves an object graph through the engine."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from checkpoint_io.runtime import background
from checkpoint_io.save.checks import check_prefix, check_storable, write_checkpoint
from checkpoint_io.save.job import telling, write_together
from checkpoint_io.storage import Location, locate
from checkpoint_io.tf.distribute import cluster, servers
from checkpoint_io.tf.errors import as_stock_errors
from checkpoint_io.tf.graph import capture, registered
from checkpoint_io.tf.graph.object_graph import walk
from checkpoint_io.tf.options import CheckpointOptions
from checkpoint_io.tf.private import internals
from checkpoint_io.tf.private.holdings import Holding


def save_graph(view: Any, prefix: str, options: CheckpointOptions) -> None:
    """Saves now, or takes a snapshot and saves that in the background."""
    later = options.enable_async and not internals.in_preemption_save_context()

    def prepare() -> Callable[[], None]:
        with contextlib.ExitStack() as preparing, tf.device(None):
            write, location = _prepare(view, prefix, options, later, preparing)
            cleanup = preparing.pop_all()

        def finish() -> None:
            with as_stock_errors(), cleanup:
                write()
            callbacks = options.experimental_write_callbacks or ()
            internals.execute_callbacks(callbacks, location.spelled(prefix))

        return finish

    background.save(prepare, prefix, later)


def _prepare(
    view: Any, prefix: str, options: CheckpointOptions, later: bool, cleanup: contextlib.ExitStack
) -> tuple[Callable[[], None], Location]:
    """Does all that touches live objects or runs a collective op. The result does the rest."""
    settings, timeout, graph = options._settings(), options.cluster_timeout, walk(view)
    items = [*capture.items_of(graph), *options._extra_items]
    team = cluster.new_team(timeout) if cluster.are_shared(items) else None
    with telling(team):
        location = locate(prefix, options.storage_options)
        check_prefix(location)
        items = capture.detached(items) if later else items
        savers = graph.registered if team is None or team.leads else {}
        extra = registered.run_savers(savers, location, settings, cleanup)
        if team is not None:
            share = cluster.take_share(team, items, options.policy, extra)
            check_storable(share.layout)
            return functools.partial(
                write_together, team, location, share, settings, options._record
            ), location
    servers.require_alive({i.value.device for i in items if isinstance(i.value, Holding)}, timeout)
    snapshot = capture.take_snapshot(items, options.policy, extra)
    check_storable(snapshot.layout)
    delegate = None
    if servers.servers_do_io(location, options):
        delegate = servers.ServerWriter(snapshot.sources, settings, timeout)
    return functools.partial(
        write_checkpoint,
        *(location, snapshot.layout, snapshot.sources, settings, options._record, delegate),
    ), location
