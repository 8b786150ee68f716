"""Lists every checkpoint in a folder with its manager's record, and changes nothing."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from checkpoint_io.bundle import entries, state_file
from checkpoint_io.errors import CheckpointError, Fault, explained
from checkpoint_io.manager.finding import expand
from checkpoint_io.manager.mirror.mirror_only import MirrorOnly
from checkpoint_io.manager.records import Entry, Record
from checkpoint_io.manager.retention import Retention
from checkpoint_io.manager.survey import Survey
from checkpoint_io.runtime import background
from checkpoint_io.storage import Location, PathLike, locate
from sharding_policies import log

_NUMBERED = re.compile(r"(.*?)-(-?\d{1,18})", re.DOTALL)


@dataclasses.dataclass(frozen=True)
class Listed:
    """One checkpoint of a run."""

    place: Location
    record: Record
    stamp: float | None  # Its time in the state file.
    is_latest: bool
    rank: int | None  # By the run's metric, from 0 for the best.
    reasons: Sequence[str]  # Why it is kept.


@dataclasses.dataclass(frozen=True)
class Run:
    """The checkpoints of one manager, oldest first."""

    name: str
    ranking: Retention
    checkpoints: Sequence[Listed]
    mirror_only: MirrorOnly
    keeps_best: int | None  # The run's `keep_best`, if its rules have deleted any checkpoint.

    def best_in_mirror(self, count: int) -> list[Record]:
        """The records among the run's `count` best that only the mirror has."""
        local = [each.record for each in self.checkpoints]
        return self.mirror_only.among_best(local, self.ranking, count)


def runs_in(path: PathLike, storage_options: Mapping[str, Any] | None) -> list[Run]:
    """The runs that share a folder, ending with the run that saved last."""
    background.wait()
    folder = locate(expand(path), storage_options)
    if Location(folder.storage, entries.index_path(folder.path)).exists():
        message = f"{folder.path} is one checkpoint. Pass the folder of its run."
        raise CheckpointError(message, Fault.BAD_PATH)
    if os.path.basename(folder.path) == state_file.NAME and os.path.isfile(folder.path):
        folder = Location(folder.storage, os.path.dirname(folder.path))
    view = Survey(folder.storage, folder.path, None).view
    with explained("list", folder.path):
        files = folder.storage.names(folder.path)
    found = sorted(name.removesuffix(".index") for name in files if name.endswith(".index"))
    matches = filter(None, map(_NUMBERED.fullmatch, [*view.candidates, *found]))
    runs = [_run(folder, name) for name in dict.fromkeys(match[1] for match in matches)][::-1]
    if not (runs := [run for run in runs if run.checkpoints]):
        message = f"There are no numbered checkpoints in {folder.path}."
        raise CheckpointError(message, Fault.MISSING)
    if view.trouble:
        log.warning("The state file of %s %s.", folder.path, view.trouble)
    return runs


def _run(folder: Location, name: str) -> Run:
    survey = Survey(folder.storage, folder.path, name)
    places = {
        r.name: Location(folder.storage, os.path.join(folder.path, r.name))
        for r in survey.view.records
    }
    own = {
        entry.record.name: entry
        for entry in survey.entries
        if Location(folder.storage, entries.index_path(places[entry.record.name].path)).exists()
    }
    records = [record for record in survey.view.records if record.name in own]
    rules = survey.stored_rules()
    kept = rules.reasons([e.record for e in own.values() if e.is_listed]) if rules else {}
    mirror_only = MirrorOnly.read(folder, name, survey.contents)
    known = mirror_only.with_local(records)
    ranking = Retention.ranking_of(known)
    ranks = {r.name: rank for rank, r in enumerate(ranking.ranked(known))}
    latest = next((each for each in survey.view.candidates if each in own), None)
    listed = [
        Listed(
            places[record.name],
            record,
            own[record.name].stamp,
            record.name == latest,
            ranks.get(record.name),
            _reasons(own[record.name], kept.get(record.name, [])),
        )
        for record in records
    ]
    has_deleted = any(record.order > len(known) for record in records)
    return Run(name, ranking, listed, mirror_only, rules.best if rules and has_deleted else None)


def _reasons(entry: Entry, rules: list[str]) -> list[str]:
    """Why an entry is kept. Stock TensorFlow stores no `rules`, so its list is the reason."""
    if entry.preserved:
        return [*rules, "keep_checkpoint_every_n_hours"]
    if not entry.is_listed:
        return ["unlisted"]
    return rules or ["listed" if entry.held else "recent"]
