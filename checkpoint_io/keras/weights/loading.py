"""Loads just the weights that the callback saved."""

from __future__ import annotations

import dataclasses
import functools
import os
from typing import Any, Literal

from checkpoint_io.bundle import entries, graphs
from checkpoint_io.errors import CheckpointError, Fault, MismatchError
from checkpoint_io.keras.stored_graph import TRAINING_STATE, is_seed, optimizer_nodes
from checkpoint_io.manager.finding import open_bundle
from checkpoint_io.manager.retention import Retention
from checkpoint_io.restore.stored_graph import read_graph
from checkpoint_io.storage import PathLike, locate
from checkpoint_io.tf.checkpoint import Checkpoint
from checkpoint_io.tf.errors import as_stock_errors
from checkpoint_io.tf.graph.restorer import restore_graph
from checkpoint_io.tf.graph.status import LoadStatus, bound_objects
from checkpoint_io.tf.manager import open_manager
from checkpoint_io.tf.options import CheckpointOptions, own_copy, settings_of
from checkpoint_io.tf.private import internals
from checkpoint_io.tf.private.checkpoints import graph_view
from checkpoint_io.tf.state import GraphState
from sharding_policies.errors import printable


def load_weights(
    model: Any,
    path: PathLike,
    which: Literal["latest", "best"] = "latest",
    *,
    options: Any = None,
) -> str:
    """Loads a built model's weights, and reads no optimizer state. Returns the prefix it used.

    Args:
        model: A Keras 3 or tf_keras model.
        path: The folder of a `ShardedCheckpoint`, or the prefix of a `Checkpoint(model=...)`.
        which: In a folder, the "latest" whole checkpoint or the "best" by the monitored metric.
        options: `CheckpointOptions`. Without `rules`, every weight must match.
    """
    if which not in ("latest", "best"):
        raise ValueError(f'which must be "latest" or "best", but is {which!r}.')
    if not model.built:
        raise ValueError(f"Build {model.name} first: call it on a batch, or give it an Input.")
    own, text, checkpoint = own_copy(options), os.fsdecode(path), Checkpoint(model=model)
    with as_stock_errors():
        if which == "latest" and locate(entries.index_path(text), own.storage_options).exists():
            _load(checkpoint, text, own)
            return text
        manager, found = open_manager(text, "ckpt", Retention(), own), None
        manager.rank_by()
        if which == "latest":
            read = functools.partial(_load, checkpoint, options=own)
            found = manager.restore(GraphState(checkpoint, own, read=read))
        elif manager.best:
            found = manager.path(manager.best.name)
            _load(checkpoint, found, own)
        if found is None:
            kind = "checkpoint" if which == "latest" else "checkpoint with a monitored metric"
            raise CheckpointError(f"There is no {kind} in {printable(text)}.", Fault.MISSING)
    return found


def _load(checkpoint: Checkpoint, prefix: str, options: CheckpointOptions) -> None:
    reader = open_bundle(prefix, settings_of(options))
    graph = read_graph(reader, internals.TrackableObjectGraph)
    if graph is None:
        raise MismatchError(
            f"{printable(prefix)} has no object graph, so it is not a Keras model's."
        )
    hidden = optimizer_nodes(graph)
    not_weights = graphs.keys_of(graph, hidden)
    graphs.cut_off(graph, hidden)
    model_nodes = [
        child.node_id for child in graph.nodes[0].children if child.local_name == "model"
    ]
    if not model_nodes:
        raise MismatchError(f"{printable(prefix)} was not saved from a Checkpoint(model=...).")
    others = [child.node_id for child in graph.nodes[0].children if child.local_name != "model"]
    beside = {n for start in others for n in graphs.reachable(graph, start, bool)}
    not_weights |= graphs.keys_of(
        graph, beside - set(graphs.reachable(graph, model_nodes[0], bool))
    )

    def require_all(status: LoadStatus) -> None:
        bound, report = bound_objects(status), status.expect_partial().report
        missing = [
            getattr(w, "path", w.name) for w in checkpoint.model.weights if id(w) not in bound
        ]
        unused = [
            key
            for key in report.unused
            if key not in not_weights and not key.startswith(TRAINING_STATE) and not is_seed(key)
        ]
        if options.rules is None and (missing or unused or report.mismatched):
            report = dataclasses.replace(report, missing=tuple(missing), unused=tuple(unused))
            raise MismatchError(f"The model is not the one in {printable(prefix)}.\n{report}")

    restore_graph(graph_view(checkpoint), reader, options, graph, require_all)
