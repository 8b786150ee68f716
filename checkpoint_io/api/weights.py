"""Loads a Keras model's weights alone."""

from __future__ import annotations

import dataclasses
import functools
import os
from typing import Any, Literal

from checkpoint_io.bundle import entries, graphs
from checkpoint_io.errors import CheckpointError, Fault, MismatchError
from checkpoint_io.formats.keras_files import is_keras_file
from checkpoint_io.formats.keras_graph import TRAINING_STATE, is_seed
from checkpoint_io.keras.backends import backend_of
from checkpoint_io.keras.weights.from_h5 import load_keras_file
from checkpoint_io.manager.finding import find_checkpoint, open_bundle
from checkpoint_io.manager.retention import Retention
from checkpoint_io.options import CheckpointOptions, own_copy, settings_of
from checkpoint_io.pairing.report import RestoreReport
from checkpoint_io.restore.stored_graph import read_graph
from checkpoint_io.storage import PathLike, locate


class LoadedPath(str):
    """The prefix or file that weights came from, with the `report` of their restore."""

    report: RestoreReport


def load_weights(
    model: Any,
    path: PathLike,
    which: Literal["latest", "best"] = "latest",
    *,
    options: Any = None,
) -> LoadedPath:
    """Loads a built model's weights, and reads no optimizer state.

    Returns the prefix that it used, as text that also has a `report`.

    Args:
        model: A Keras 3 or tf_keras model.
        path: The folder of a `ShardedCheckpoint`, the prefix of a `Checkpoint(model=...)`, or
            Keras's own `.weights.h5`, `.weights.json` or `.keras`.
        which: In a folder, the "latest" whole checkpoint or the "best" by the monitored metric.
        options: `CheckpointOptions`. Every weight that its `rules` do not excuse must match.
    """
    if which not in ("latest", "best"):
        raise ValueError(f'which must be "latest" or "best", but is {which!r}.')
    if not model.built:
        raise ValueError(f"Build {model.name} first: call it on a batch, or give it an Input.")
    own, text, backend = own_copy(options), os.fsdecode(path), backend_of(model)
    checkpoint = backend.Checkpoint(model=model)
    loaded: list[LoadedPath] = []

    def read(prefix: str) -> None:
        loaded.append(_with_report(prefix, _load(checkpoint, prefix, own)))

    with backend.errors():
        is_keras = is_keras_file(text)
        is_one = (
            is_keras
            or os.path.isfile(text)
            or locate(entries.index_path(text), own.storage_options).exists()
        )
        if which == "best" and is_one:
            raise CheckpointError(
                f'{text} is one checkpoint, and "best" needs the folder of a run.',
                Fault.BAD_PATH,
            )
        if is_keras:
            return _with_report(text, load_keras_file(model, text, own))
        if is_one:
            read(find_checkpoint(text).path if os.path.isfile(text) else text)
            return loaded[0]
        manager = backend.open_manager(text, "ckpt", Retention(), own)
        note = manager.note()
        known = note.around(manager.records)
        if which == "latest" and note.ahead:
            read(note.follow(note.ahead[-1]))
        elif which == "latest":
            manager.restore(backend.state(checkpoint, own, read=read))
        elif best := next(iter(Retention.ranking_of(known).ranked(known)), None):
            read(note.follow(best) if best in note.records else manager.path(best.name))
        if not loaded:
            kind = "checkpoint" if which == "latest" else "checkpoint with a monitored metric"
            raise CheckpointError(f"There is no {kind} in {text}.", Fault.MISSING)
    return loaded[-1]


def _with_report(path: str, report: RestoreReport) -> LoadedPath:
    loaded = LoadedPath(path)
    loaded.report = report
    return loaded


def _load(checkpoint: Any, prefix: str, options: CheckpointOptions) -> RestoreReport:
    reader = open_bundle(prefix, settings_of(options))
    graph = read_graph(reader)
    if graph is None:
        raise MismatchError(f"{prefix} has no object graph, so it is not a Keras model's.")
    renames = options.rules is not None and options.rules.rename is not None
    if not renames and "model" not in graphs.edges_of(graph)[0]:
        raise MismatchError(f"{prefix} was not saved from a Checkpoint(model=...).")
    backend = backend_of(checkpoint.model)
    report = backend.restore_whole(checkpoint, reader, options, prefix, weights_of="model")
    # What was not asked for is neither missing nor unused.
    return dataclasses.replace(
        report,
        missing=tuple(filter(functools.partial(_is_weight, report), report.missing)),
        unused=tuple(filter(functools.partial(_is_weight, report), report.unused)),
    )


def _is_weight(report: RestoreReport, key: str) -> bool:
    is_state = report.names.get(key, key).startswith(
        ("optimizer/", TRAINING_STATE, "save_counter/")
    )
    return not is_state and not is_seed(key)
