"""Decides which checkpoints a mirror lacks, and copies them one at a time."""

from __future__ import annotations

import dataclasses
import os

from checkpoint_io.errors import CheckpointError, CorruptCheckpointError, Fault, FormatError
from checkpoint_io.manager import catalog
from checkpoint_io.manager.catalog import Catalog
from checkpoint_io.manager.mirror import history, mirror_only, mounts
from checkpoint_io.manager.mirror.catalog import MirrorCatalog
from checkpoint_io.manager.mirror.history import Save
from checkpoint_io.manager.mirror.replicator import FinalError, OutdatedError
from checkpoint_io.manager.mirror.sending import send
from checkpoint_io.manager.mirror.throttle import Throttle
from checkpoint_io.manager.records import Entry, Record
from checkpoint_io.manager.retention import Retention
from checkpoint_io.manager.views import Contents
from checkpoint_io.restore.reader import BundleReader
from checkpoint_io.runtime.budget import Budget
from checkpoint_io.runtime.settings import Settings
from checkpoint_io.storage import Location
from sharding_policies import log


@dataclasses.dataclass
class Goal:
    """The local folder at one moment, which the mirror is to catch up with."""

    local: Contents
    rules: Retention
    damaged: frozenset[str]  # The names that restores have found damaged.
    has_saved: bool  # Before the first save, a mirror that is ahead is not an error.
    is_refreshed: bool = False  # Whether the mirror has been read for this goal.
    done: set[str] = dataclasses.field(default_factory=set)


class Copier:
    """Copies checkpoints from a local folder to its mirror, one in each `step`.

    `step` runs only on the replicator's thread. Other threads may call `refresh` and
    `write_mirror_only`, which rely on the catalog's lock, and may use the public attributes.
    """

    def __init__(
        self, local: Location, own: Catalog, mirror: Location, name: str, settings: Settings
    ) -> None:
        self._local, self._own, self._mirror, self._name = local, own, mirror, name
        self._budget = settings.budget.total // 4  # It runs beside the next save.
        self.mount = mounts.Mount(local, mirror)
        self.catalog: MirrorCatalog | None = None
        self.damaged_there: set[str] = set()
        self.damaged_here: dict[object, str] = {}  # The damage of local saves, by identity.
        self.unreported: list[str] = []  # Damage that no `sync` has raised yet.
        self.newest_begun: object = None  # The identity of the newest save that a step has seen.
        self._needs_check = True  # At first and after a failure, a copy may be unlisted.
        self._sent_newest = False
        self._throttle = Throttle()

    def refresh(self, check_headers: bool = True) -> MirrorCatalog:
        """Reads the mirror again."""
        self.mount.require()
        if self.catalog is None:
            made = MirrorCatalog(self._mirror.storage, self._mirror.path, self._name)
            self.catalog = self.catalog or made
        else:
            self.catalog.refresh(check_headers)
        return self.catalog

    def step(self, goal: Goal) -> bool:
        """Copies or lists one checkpoint. Returns False if there was none left."""
        self._throttle = Throttle()
        self._throttle.pause()
        self._own.retire_spared(goal.rules)
        if not goal.local.entries:
            return False
        if goal.has_saved:  # Before the copy, which a kill or an unmount may prevent.
            self.mount.remember()
        needs_check, self._needs_check = self._needs_check, True
        if needs_check or not goal.is_refreshed:
            self.refresh(check_headers=needs_check)
        else:
            self.mount.require()
        assert self.catalog is not None
        goal.is_refreshed, newest = True, goal.local.head
        pending = self._pending(goal, self.catalog.contents)
        self.newest_begun = newest and newest.identity
        if pending:
            # The newest comes first, but takes turns with older ones, which must not starve.
            takes_older = self._sent_newest and not needs_check and len(pending) > 1
            save = pending[-2 if takes_older else -1]
            self._sent_newest = save.record == newest
            self._copy_and_list(save, goal, self.catalog)
        self._needs_check = False
        if not pending and newest and newest.identity in self.damaged_here:
            raise FinalError(self.damaged_here[newest.identity], Fault.DAMAGED)
        return bool(pending)

    def _pending(self, goal: Goal, there: Contents) -> list[Save]:
        """The saves to copy: the newest and all that the rules keep for good, unless mirrored."""
        local, rules = goal.local, goal.rules
        if history.are_unrelated(local, there):
            problem = unrelated_runs_message(self._local.path, self._mirror.path)
            raise FinalError(problem, Fault.BAD_PATH)
        by_name = self._intact_saves(goal, there)
        saves, newest = list(by_name.values()), local.head
        if saves and not saves[-1].local and newest is not None:
            if goal.has_saved and newest.identity not in self.damaged_here:
                raise FinalError(self._ahead_message(saves[-1].record, newest), Fault.BAD_PATH)
            return []
        if goal.has_saved:
            self.write_mirror_only(goal)
        records = [save.record for save in saves]
        wanted = {n for n, why in rules.reasons(records).items() if why != ["recent"]}
        wanted |= {r.name for r in (*records[-1:], *[r for r in records if r.finite][-1:])}
        return [
            save
            for name, save in by_name.items()
            if save.local
            and (name in wanted or save.local.preserved or rules.latest is None)
            and name not in goal.done
            and not self._is_mirrored(save, there)
        ]

    def _intact_saves(self, goal: Goal, there: Contents) -> dict[str, Save]:
        """The latest intact save under each name in either place, oldest first."""
        local = goal.local
        skipped_here, skipped_there = local.passed_over, there.passed_over
        by_name: dict[str, Save] = {}
        for save in history.merge(local.entries, there.entries):
            name = save.record.name
            if save.local:
                is_bad = name in goal.damaged or save.record.identity in self.damaged_here
                counts = not (is_bad or name in skipped_here or name in local.lost)
            else:
                counts = not (name in self.damaged_there or name in skipped_there)
            if counts:
                by_name.pop(name, None)
                by_name[name] = save
        return by_name

    def write_mirror_only(self, goal: Goal) -> None:
        """Lists in the folder what only the mirror keeps. A failure to do so only warns."""
        if self.catalog is None:
            return
        saves = self._intact_saves(goal, self.catalog.contents)
        records = [save.record for save in saves.values()]
        rules = goal.rules, self.catalog.stored_rules() or goal.rules
        kept = {name for each in rules for name in each.reasons(records)}
        only_there = [
            dataclasses.replace(theirs.record, name=os.path.join(self._mirror.path, name))
            for name, (ours, theirs) in saves.items()
            if theirs and not ours and (name in kept or theirs.preserved or not theirs.is_listed)
        ]
        try:
            run = records[-1].origin[1] if only_there else ""
            mirror_only.write(self._local, self._name, run, only_there)
        except CheckpointError as error:
            message = "The folder may not show that the mirror has other checkpoints. %s"
            log.warning(message, error, once=True)

    def _ahead_message(self, theirs: Record, ours: Record) -> str:
        return (
            f"It has {theirs.name}, which is further on than the {ours.name} of "
            f"{self._local.path}, so nothing is copied. Restore through the manager before the "
            "first save, or give this run a mirror of its own."
        )

    def _has_files(self, save: Save, there: Contents) -> bool:
        name = save.record.name
        if save.mirrored is None or name in there.lost or name in self.damaged_there:
            return False
        # Checkpoints without a record are all alike to their catalogs.
        if not save.record.time:
            ours, theirs = (_checksums(self._open(f, name)) for f in (self._local, self._mirror))
            if ours != theirs:
                raise FinalError(self._name_taken_message(name), Fault.BAD_PATH)
        return True

    def _is_mirrored(self, save: Save, there: Contents) -> bool:
        ours, theirs = save
        if ours is None or theirs is None or not self._has_files(save, there):
            return False
        is_known = theirs.preserved or (theirs.is_listed and not ours.preserved)
        return is_known and not there.view.trouble

    def _name_taken_message(self, name: str) -> str:
        return (
            f"Its {name} is from another run, and is not replaced. Number the checkpoints by "
            "step, or give this run a mirror of its own."
        )

    def _copy_and_list(self, save: Save, goal: Goal, mirror: MirrorCatalog) -> None:
        entry, there = save.local, mirror.contents
        assert entry is not None
        mirror.expect(entry.record, entry.preserved)
        if self._has_files(save, there) or self._copy(entry.record, goal, there):
            self.damaged_there.discard(entry.record.name)
            self._throttle.pause()
            self.mount.require()  # Listing would make the folder anew.
            mirror.receive(entry, goal.local, goal.rules, set(self.damaged_there))
            self.mount.require()  # Or the list may have gone to the disk below the mount point.
            self.mount.remember()
            goal.done.add(entry.record.name)

    def _copy(self, record: Record, goal: Goal, there: Contents) -> bool:
        """Copies one checkpoint. Returns False if it turns out to be damaged or gone."""
        name, runs, last = record.name, goal.local.runs, there.head
        for old in (entry for entry in there.entries if entry.record.name == name):
            is_kept = (old.preserved and old.record.run) or (last and last.origin[1] not in runs)
            if is_kept and old.record.origin[1] not in runs:
                raise FinalError(self._name_taken_message(name), Fault.BAD_PATH)
        source = os.path.join(self._local.path, name)
        catalog.being_copied.append(source)
        try:
            reader = self._open(self._local, name)
            if _is_other_save(reader.header.record, record):
                raise CheckpointError(f"{source} has been saved again since.")
            # TensorFlow's own ops leave the record out of the header.
            own = dataclasses.replace(record, name=os.path.basename(name))
            text = reader.header.record or (own.to_json() if own.time else "")
            base = self._base_for(record, there)
            send(reader, self._at(self._mirror, name), text, base, self._throttle)
        except CheckpointError as error:
            if self._is_outdated(record):
                raise OutdatedError(str(error)) from error
            is_damaged = isinstance(error, CorruptCheckpointError)
            if not is_damaged and self._local.exists(f"{name}.index"):
                raise
            log.warning("Not copying %s to the mirror: %s", source, error)
            self.damaged_here[record.identity] = str(error)
            self.unreported.append(str(error))
            return False
        finally:
            catalog.being_copied.remove(source)
        return True

    def _is_outdated(self, record: Record) -> bool:
        if all(entry.record.identity != record.identity for entry in self._own.contents.entries):
            return True
        prefix = os.path.join(self._local.path, record.name)
        try:
            return _is_other_save(self._local.storage.header(prefix).record, record)
        except (FormatError, FileNotFoundError):
            return False

    def _base_for(self, record: Record, there: Contents) -> Location | None:
        """The mirror's nearest checkpoint, which shares the most files with this one."""
        intact: list[Entry] = [
            e for e in there.entries if e.record.name not in there.lost | self.damaged_there
        ]
        before = [e for e in intact if history.is_after(record, e.record)]
        nearest = before[-1:] or intact[:1]
        return self._at(self._mirror, nearest[0].record.name) if nearest else None

    def _open(self, folder: Location, name: str) -> BundleReader:
        return BundleReader(self._at(folder, name), Settings(Budget(self._budget)))

    @staticmethod
    def _at(folder: Location, name: str) -> Location:
        return Location(folder.storage, os.path.join(folder.path, name))


def unrelated_runs_message(folder: str, mirror: str) -> str:
    """The error message for a folder and a mirror that hold unrelated runs."""
    return (
        f"{folder} and its mirror {mirror} hold different runs, and both are left as they are. "
        "To go on with the folder's run, give it an empty mirror. To go on with the mirror's, "
        "move the folder aside and restore through the manager."
    )


def _is_other_save(header: str, record: Record) -> bool:
    """Whether a header's record is of a different save under the same name."""
    stored = Record.from_json(header) if header else None
    if stored is None or stored.name != os.path.basename(record.name):
        return False
    return not stored.is_same_save(record)


def _checksums(reader: BundleReader) -> dict[str, list[int]]:
    return {key: sorted(p.crc for p in tensor.pieces) for key, tensor in reader.tensors.items()}
