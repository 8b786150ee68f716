"""Puts the checkpoints of a folder and of its mirror in one order.

Within a run, each save has a higher `order` than all that it knew of in either place, and at least
as many `resumes`. So no clock is needed. A local run that does not descend from the mirror's comes
after it only if it began at a later step, as one does that was restored by hand. Otherwise the two
are unrelated, and have no order: a later step in the mirror is no proof that the run is ours.
"""

from __future__ import annotations

import os
import secrets
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from checkpoint_io.manager.records import Entry, Record
from checkpoint_io.manager.retention import Retention
from checkpoint_io.manager.views import Contents, View


class Save(NamedTuple):
    """One save, and its entry in each place that has it."""

    local: Entry | None
    mirrored: Entry | None

    @property
    def record(self) -> Record:
        """The save's record, from the local entry if there is one."""
        return next(filter(None, self)).record


def are_unrelated(local: Contents, mirrored: Contents) -> bool:
    """Whether both places have checkpoints, and neither's run goes on from the other's."""
    ours, theirs = local.head, mirrored.head
    if ours is None or theirs is None or local.runs & mirrored.runs:
        return False
    return ours.origin[0] <= max(theirs.origin[0], theirs.step or 0)


def to_restore_from(local: Contents, mirrored: Contents) -> tuple[Contents, Contents]:
    """Both places' contents. If neither has the manager's name, all that their states list."""
    if local.entries or mirrored.entries:
        return local, mirrored
    ours, theirs = (replace(c, entries=[*map(Entry, c.view.records)]) for c in (local, mirrored))
    return ours, theirs


def with_order(record: Record, last: Record | None, known: Sequence[Record]) -> Record:
    """Orders a new save: in the run of `last`, and after all `known` saves."""
    order = max((each.order for each in known), default=0) + 1
    if last is None:
        return replace(record, order=order, run=secrets.token_hex(8), began=record.step or 0)
    began = max(each.origin[0] for each in known if each.run or each.is_same_save(last))
    resumes = max(each.resumes for each in known)
    run, since = last.origin[1], last.since
    return replace(record, order=order, run=run, began=began, resumes=resumes, since=since)


def merge(local: Sequence[Entry], mirrored: Sequence[Entry]) -> list[Save]:
    """The saves of both places, oldest first. Each place's own order is kept."""
    ours, theirs, saves = list(local), list(mirrored), []
    shared = {e.record.identity: e for e in theirs}
    shared = {key: shared[key] for e in ours if (key := e.record.identity) in shared}
    while ours or theirs:
        if theirs and theirs[-1].record.identity in shared:
            if not ours or ours[-1].record.identity in shared:
                theirs.pop()
                if ours:
                    entry = ours.pop()
                    saves.append(Save(entry, shared[entry.record.identity]))
                continue
            takes_ours = True
        elif ours and theirs and ours[-1].record.identity not in shared:
            takes_ours = not is_after(theirs[-1].record, ours[-1].record)
        else:
            takes_ours = not theirs
        saves.append(Save(ours.pop(), None) if takes_ours else Save(None, theirs.pop()))
    return saves[::-1]


def is_after(one: Record, other: Record) -> bool:
    """Whether `one` is later than `other`, as it always is if its manager knew of `other`."""
    if one.origin[0] != other.origin[0]:
        return one.origin[0] > other.origin[0]
    if one.run == other.run and one.since != other.since:
        return one.since > other.since
    resumes, saves = one.resumes - other.resumes, one.order - other.order
    if saves and resumes * saves >= 0:
        return saves > 0
    # Two machines went on from one checkpoint. Only here does a clock count, as one vote of three.
    leads = resumes, (one.step or 0) - (other.step or 0), one.time - other.time
    votes = [1 if lead > 0 else -1 for lead in leads if lead]
    return (sum(votes) or next(iter(votes), 0)) > 0


def joint_view(
    local: Contents, mirrored: Contents, folder: str, damaged: Collection[str], rules: Retention
) -> View:
    """The view of both places. A checkpoint in the mirror at `folder` is named by its prefix."""
    if not mirrored.entries:
        return replace(local.view, trouble=local.view.trouble or mirrored.view.trouble)
    skipped_here, skipped_there = local.passed_over, mirrored.passed_over
    first: list[str] = []
    last: list[str] = []
    records: dict[str, Record] = {}
    listed: list[str] = []
    elsewhere: dict[str, str] = {}
    for save in merge(local.entries, mirrored.entries):
        name, there = save.record.name, os.path.join(folder, save.record.name)
        copies = []
        if save.local and not (save.mirrored and name in local.lost):
            copies.append(name)
        if save.mirrored:
            copies.append(there)
        if name in (skipped_here if save.local else skipped_there):
            last += copies
        else:
            first += copies[::-1]
        if intact := [copy for copy in copies if copy not in damaged]:
            # Of two saves under one name, the later stands for it.
            records.pop(name, None)
            records[name], elsewhere[name] = save.record, intact[0]
            if name in (local if save.local else mirrored).view.listed:
                listed.append(name)
    elsewhere = {name: path for name, path in elsewhere.items() if path != name}
    if local.entries and first and first[-1] not in elsewhere.values():
        # A mirror that lags still has what the rules have retired here.
        kept = rules.reasons([record for name, record in records.items() if name in listed])
        expired = elsewhere.keys() & set(listed) - kept.keys() - {*local.view.listed}
        records = {name: record for name, record in records.items() if name not in expired}
    listed = list(filter(set(listed).__contains__, records))
    return View(listed, [*first[::-1], *last], list(records.values()), "", elsewhere)
