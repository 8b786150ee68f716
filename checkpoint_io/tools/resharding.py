"""Rewrites a checkpoint under another policy."""

from __future__ import annotations

import dataclasses
import os
import shutil
from collections.abc import Mapping, Sequence
from typing import Any

from checkpoint_io.bundle import entries, graphs
from checkpoint_io.bundle.entries import OBJECT_GRAPH_KEY
from checkpoint_io.errors import CheckpointError, Fault, explained
from checkpoint_io.formats import graph_edits
from checkpoint_io.formats.keras_files import KerasReader
from checkpoint_io.formats.keras_graph import optimizer_nodes
from checkpoint_io.manager.finding import expand, open_bundle
from checkpoint_io.manager.records import Record
from checkpoint_io.options import CheckpointOptions
from checkpoint_io.pairing.rules import RestoreRules, require_rules, warn_of_unused_renames
from checkpoint_io.restore.matching import Matcher
from checkpoint_io.restore.reader import Reader
from checkpoint_io.restore.stored_graph import read_graph
from checkpoint_io.restore.stored_source import StoredSource
from checkpoint_io.runtime.settings import DEFAULT_BUDGET, Progress, Settings
from checkpoint_io.save.checks import check_prefix
from checkpoint_io.save.job import save
from checkpoint_io.save.state import Capture, CaptureContext, Savable
from checkpoint_io.storage import Location, PathLike, locate, scheme_of
from checkpoint_io.tools import naming
from checkpoint_io.transfer.sources import Source, array_source
from checkpoint_io.transfer.targets import Match
from sharding_policies import Plan, ShardByTaskPolicy, ShardingPolicy, log
from sharding_policies.base import require_policy
from sharding_policies.errors import listing
from sharding_policies.validation import Layout, lay_out


def reshard(
    source: PathLike,
    destination: PathLike,
    policy: ShardingPolicy | None = None,
    *,
    rules: RestoreRules | None = None,
    drop_optimizer: bool = False,
    keep_slices: bool = False,
    overwrite: bool = False,
    memory_budget: int | str = DEFAULT_BUDGET,
    durable: bool = True,
    progress: Progress | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Plan:
    """Streams a checkpoint into new files, and returns their plan. It needs no model code.

    Args:
        source: A prefix, one of its files, a manager's folder or a SavedModel's folder.
        destination: The new prefix, or for a SavedModel's folder, the new folder.
        policy: The policy. Stored slices are joined before it sees the tensors.
        rules: What to leave out, rename or cast. The object graph is edited to match.
        drop_optimizer: Leave out the optimizers' state, and keep the weights that they train.
        keep_slices: Show the policy the stored slices instead. Stock TensorFlow needs that to
            restore a float16 `ShardedVariable`.
        overwrite: Whether the destination may exist. It may be the source.
    """
    settings = Settings.of(memory_budget, durable, None, progress, storage_options)
    reader = open_bundle(source, settings)
    target = locate(expand(destination), storage_options)
    model = _saved_model_folder(locate(expand(source), storage_options))
    folder = target.path
    if model is not None:
        _check_saved_model(model, target, changes=rules is not None or drop_optimizer)
        target = Location(target.storage, os.path.join(folder, "variables", "variables"))
    check_destination(target, overwrite)
    if model is not None and not overwrite and target.storage.names(folder):
        raise CheckpointError(f"{folder} is not empty. {_OVERWRITE}", Fault.BAD_PATH)
    layout, sources = plan_copy(reader, policy, require_rules(rules), drop_optimizer, keep_slices)
    write_copy(reader, target, layout, sources)
    if model is not None:
        _copy_rest(model, folder)
    return layout.to_plan()


_OVERWRITE = "To replace it, pass --overwrite (overwrite=True)."


class _Planned(Savable):
    def __init__(self, capture: Capture) -> None:
        self._capture = capture

    def capture(self, context: CaptureContext) -> Capture:
        return self._capture


def write_copy(
    reader: Reader,
    target: Location,
    layout: Layout,
    sources: Sequence[Source],
    with_record: bool = True,
) -> None:
    """Saves a rewritten checkpoint with its metadata, and what its manager recorded."""
    settings, record = reader.settings, ""
    if with_record and reader.record and (old := Record.from_json(reader.record)):
        name = os.path.basename(target.path)
        record = dataclasses.replace(old, name=name).to_json()
    options = CheckpointOptions(
        durable=settings.durable,
        progress=settings.progress,
        storage_options=settings.storage_options,
    )
    capture = Capture(sources, layout, reader.metadata, budget=settings.budget)
    save(_Planned(capture), target.path, options, record)


def check_destination(target: Location, overwrite: bool) -> None:
    """Refuses a prefix that is a folder, or that is taken unless `overwrite`."""
    check_prefix(target)
    if os.path.isdir(target.path):
        check_prefix(Location(target.storage, os.path.join(target.path, "")))
    refuse_existing(Location(target.storage, entries.index_path(target.path)), overwrite)


def refuse_existing(file: Location, overwrite: bool) -> None:
    """Refuses to replace a file unless told to."""
    if not overwrite and file.exists():
        raise CheckpointError(f"{file.path} exists. {_OVERWRITE}", Fault.BAD_PATH)


def select(
    reader: Reader, rules: RestoreRules | None, drop_optimizer: bool, names: bool = False
) -> list[Match]:
    """The tensors to carry over, without the object graph. `names` will stand for their keys."""
    dropped = {OBJECT_GRAPH_KEY}
    reader.attach_names()
    if drop_optimizer and isinstance(reader, KerasReader):
        dropped |= reader.optimizer_keys
    elif drop_optimizer:
        graph = read_graph(reader)
        if graph is None:
            raise CheckpointError(
                f"{reader.prefix} has no object graph to tell optimizer state by. "
                "Exclude it by key pattern instead.",
                Fault.BAD_PATH,
            )
        dropped |= graphs.keys_of(graph, optimizer_nodes(graph))
    if rules is not None:
        warn_of_unused_renames(
            rules, [naming.name_of(t) if names else t.key for t in reader.tensors.values()]
        )
    return [m for m in Matcher(reader, rules).match_all() if m.stored.key not in dropped]


def plan_copy(
    reader: Reader,
    policy: ShardingPolicy | None,
    rules: RestoreRules | None = None,
    drop_optimizer: bool = False,
    keep_slices: bool = False,
    names: bool = False,
) -> tuple[Layout, Sequence[Source]]:
    """The files that a reshard would write, and their sources.

    With `names` for keys there is no object graph, since it describes the old keys.
    """
    policy = ShardByTaskPolicy() if policy is None else require_policy(policy, "policy")
    matches = select(reader, rules, drop_optimizer, names)
    if names:
        matches = naming.under_names(matches, rules)
    sources: list[Source] = []
    for match in matches:
        if keep_slices:
            sources += StoredSource.of_pieces(reader, match)
        else:
            sources.append(StoredSource(reader, match))
    joined = [m.key for m in matches if len(m.stored.pieces) > 1 and not m.dtype.stock_reassembles]
    if joined and not keep_slices:
        log.warning(
            "Joining the slices of %s. If they are a partitioned variable's, stock TensorFlow can "
            "restore it only with --keep-slices.",
            listing(joined, 3),
        )
    if not names and (graph := read_graph(reader)) is not None:
        if rules is None and not drop_optimizer:
            sources.append(StoredSource(reader, Match.as_stored(reader.tensors[OBJECT_GRAPH_KEY])))
        else:
            graph_edits.follow_keys(graph, {match.stored.key: match.key for match in matches})
            sources.append(
                array_source(OBJECT_GRAPH_KEY, graph.SerializeToString(), snapshot=False)
            )
    return lay_out(policy, [source.info for source in sources]), sources


def _saved_model_folder(given: Location) -> str | None:
    if os.path.basename(given.path) in ("saved_model.pb", "saved_model.pbtxt"):
        return os.path.dirname(given.path)
    return given.path if given.saved_model_variables() else None


def _check_saved_model(model: str, target: Location, changes: bool) -> None:
    instead = f"For a plain checkpoint, pass {os.path.join(model, 'variables', 'variables')}."
    problem = ""
    if changes:
        problem = "A SavedModel's graph names every key and dtype, so it would not load after that."
    elif scheme_of(model) or scheme_of(target.path):
        problem = "A SavedModel is resharded between local folders only."
    elif os.path.realpath(target.path).startswith(os.path.join(os.path.realpath(model), "")):
        problem = "The new SavedModel cannot be inside the old one."
    if problem:
        raise CheckpointError(f"{problem} {instead}", Fault.BAD_PATH)


def _copy_rest(model: str, folder: str) -> None:
    """Copies all but the variables, and the fingerprint, which describes the old files."""

    def skip(directory: str, _: list[str]) -> list[str]:
        return ["variables", "fingerprint.pb"] if directory == model else []

    with explained("copy the SavedModel to", folder):
        if not os.path.samefile(model, folder):
            shutil.copytree(
                model, folder, ignore=skip, dirs_exist_ok=True, copy_function=shutil.copyfile
            )
        if os.path.exists(stale := os.path.join(folder, "fingerprint.pb")):
            os.remove(stale)
