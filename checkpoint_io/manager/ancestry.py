"""Decides which run a manager's next save belongs to, and which saves it follows."""

from __future__ import annotations

from dataclasses import replace

from checkpoint_io.manager.catalog import Catalog, Entry
from checkpoint_io.manager.records import Key, Record, new_run_id
from checkpoint_io.manager.retention import is_ahead


class Ancestry:
    """What one manager has restored and saved. Only a restore or a fresh start continues a run.

    A manager that has done neither may still have weights that were restored by hand. So its saves
    continue the folder's run if the first has a later step, and otherwise start a run beside it.

    Attributes:
        continues: Whether the manager has restored the run, or taken it over.
        starts_afresh: Whether the next save is the first of a fresh start.
        base: The newest save that the manager's first save followed.
        saved: The keys of the manager's saves.
    """

    def __init__(self) -> None:
        self.continues = self.starts_afresh = False
        self.base: Record | None = None
        self.saved: set[Key] = set()
        self._known: list[Record] = []  # Outlasts a folder that is emptied during the run.
        self._run = ""  # Of the next save, if a restore or a fresh start has decided that.

    def resume(self, catalog: Catalog, places: int, restored: Entry | None) -> None:
        """Continues the run of a `restored` save in `catalog`, which covers this many `places`.

        So of two branches from one checkpoint, that which has seen more of the run is the later.
        """
        self.continues = True
        self._known = [replace(r, resumes=r.resumes + places) for r in _lineage(catalog)]
        self._run = restored.record.run_id if restored and catalog.head else ""

    def start_afresh(self, local: Catalog, mirrored: Catalog) -> None:
        """Takes over the runs of both places. Their saves stop counting as best or ahead."""
        head = mirrored.head or local.head
        self.continues = self.starts_afresh = True
        self._known = [*self._known, *_lineage(mirrored)]
        self._run = head.record.run_id if head else ""

    def place(self, record: Record, local: Catalog, mirrored: Catalog) -> Record:
        """Gives a new save its run and its position. `mirrored` is the mirror, if it was read."""
        known = [*_lineage(local), *self._known]
        newest = max(known, key=lambda each: each.position, default=None)
        run = self._run or (newest.run_id if newest else "")
        if not self.continues and not self.saved:
            head = local.merge(mirrored).head
            if head and head is not local.head and not are_unrelated(local, mirrored):
                is_in_folder = any(e.record.key == head.record.key for e in local.entries)
                if not is_in_folder and is_ahead(record, head.record):
                    known += _lineage(mirrored)
                    run = f"{head.record.family}/{new_run_id()}"
            if local.head and not is_ahead(record, local.head.record):
                run = f"{local.head.record.family}/{new_run_id()}"
            self.base = max(known, key=lambda each: each.position, default=None)
        record = record.after(known, run)
        return replace(record, since=record.order) if self.starts_afresh else record

    def add(self, record: Record) -> None:
        """Remembers a save that has been committed."""
        self.saved.add(record.key)
        self._known, self._run, self.starts_afresh = [record], "", False


def are_unrelated(local: Catalog, mirrored: Catalog) -> bool:
    """Whether both places have checkpoints, and neither's run goes on from the other's.

    A local run that began after the mirror's newest step was probably restored from it by hand.
    But a later step in the mirror is no proof that its run is ours.
    """
    if local.head is None or mirrored.head is None:
        return False
    if {e.record.family for e in local.entries} & {e.record.family for e in mirrored.entries}:
        return False
    ours, theirs = local.head.record, mirrored.head.record
    return ours.began <= max(theirs.began, theirs.step or 0)


def have_diverged(local: Catalog, mirrored: Catalog) -> bool:
    """Whether the places went on apart, and the earlier branch looks like the one to resume.

    That is so if it has more saves, a later step and a later time than the other.
    """
    if local.head is None or mirrored.head is None:
        return False
    earlier, later = sorted([local.head.record, mirrored.head.record], key=lambda r: r.position)
    return earlier.order > later.order and is_ahead(earlier, later) and earlier.time > later.time


def _lineage(catalog: Catalog) -> list[Record]:
    """A catalog's records, less any of another run that someone has put in after its head."""
    if catalog.head is None:
        return []
    head = catalog.head.record
    return [
        entry.record
        for entry in catalog.entries
        if entry.is_listed
        or entry.record.family == head.family
        or entry.record.position < head.position
    ]
