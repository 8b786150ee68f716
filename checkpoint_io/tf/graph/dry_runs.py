"""Dry runs on checkpoint objects."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from checkpoint_io.pairing.report import RestoreReport
from checkpoint_io.pairing.rules import RestoreRules
from checkpoint_io.restore.reader import BundleReader
from checkpoint_io.runtime.settings import Settings
from checkpoint_io.save.reuse.increments import preview
from checkpoint_io.storage import Location
from checkpoint_io.tf.distribute import servers
from checkpoint_io.tf.graph import capture
from checkpoint_io.tf.graph.object_graph import walk
from checkpoint_io.tf.graph.restorer import GraphLoader
from checkpoint_io.tf.options import CheckpointOptions, require_callback
from checkpoint_io.tf.private.checkpoints import coordinator_of, graph_view
from sharding_policies import Plan, log


def plan_graph(checkpoint: Any, policy: Any, base: Location | None, settings: Settings) -> Plan:
    """The plan that the checkpoint's `write` would follow now."""
    with tf.device(None):
        graph = walk(graph_view(checkpoint))
        for name in graph.registered:
            log.warning("The plan leaves out what the registered saver %s writes.", name)
        snapshot = capture.take_snapshot(capture.items_of(graph), require_callback(policy))
    if base is not None:
        by_servers = servers.servers_do_io(base, CheckpointOptions())
        remote = servers.remote_sources(snapshot.sources) if by_servers else ()
        return preview(snapshot.layout, snapshot.sources, base, settings, remote)
    return snapshot.layout.to_plan()


def report_graph(
    checkpoint: Any, reader: BundleReader, rules: RestoreRules | None
) -> RestoreReport:
    """What the checkpoint's `read` would do to the objects that exist now."""
    loader = GraphLoader(reader, CheckpointOptions(rules=rules), dry_run=True)
    with tf.device(None):
        status = loader.gather(graph_view(checkpoint))
    try:
        return status.report
    finally:
        coordinator_of(status).withdraw()
