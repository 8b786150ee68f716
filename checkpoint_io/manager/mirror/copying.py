"""Decides what a mirror is owed, and brings it there one checkpoint at a time."""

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
from checkpoint_io.manager.mirror.throttle import Patience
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
    damaged: frozenset[str]  # As restores found.
    has_saved: bool  # If not, a mirror that is ahead is no fault.
    is_fresh: bool = False  # Whether the mirror has been looked at for this goal.
    done: set[str] = dataclasses.field(default_factory=set)


class Copier:
    """Copies checkpoints from a local folder to its mirror, one in each `step`."""

    def __init__(
        self, local: Location, own: Catalog, mirror: Location, name: str, settings: Settings
    ) -> None:
        self._local, self._own, self._mirror, self._name = local, own, mirror, name
        self._budget = settings.budget.total // 4  # It runs beside the next save.
        self.mount = mounts.Mount(local, mirror)
        self.catalog: MirrorCatalog | None = None
        self.damaged_there: set[str] = set()
        self.unsound: dict[object, str] = {}  # What is wrong with a local save, by its identity.
        self.unreported: list[str] = []  # Such findings, until a caller has heard of them.
        self.began: object = None  # The identity of the newest save that was taken up.
        self._is_unsure = True  # A copy may have been committed and not listed.
        self._sent_newest = False
        self._patience = Patience()

    def look(self, check_headers: bool = True) -> MirrorCatalog:
        """Reads the mirror as it is now."""
        self.mount.require()
        if self.catalog is None:
            made = MirrorCatalog(self._mirror.storage, self._mirror.path, self._name)
            self.catalog = self.catalog or made
        else:
            self.catalog.refresh(check_headers)
        return self.catalog

    def step(self, goal: Goal) -> bool:
        """Copies or lists one checkpoint. Returns False if there was none left."""
        self._patience = Patience()
        self._patience.give_way()
        self._own.retire_spared(goal.rules)
        if not goal.local.entries:
            return False
        if goal.has_saved:  # Before the copy, which a kill or an unmount may prevent.
            self.mount.note()
        was_unsure, self._is_unsure = self._is_unsure, True
        if was_unsure or not goal.is_fresh:
            self.look(check_headers=was_unsure)
        else:
            self.mount.require()
        assert self.catalog is not None
        goal.is_fresh, newest = True, goal.local.head
        owed = self._owed(goal, self.catalog.contents)
        self.began = newest and newest.identity
        if owed:
            # The newest comes first, but takes turns with older ones, which must not starve.
            self._sent_newest = not (self._sent_newest and not was_unsure and len(owed) > 1)
            save = owed[-1 if self._sent_newest else -2]
            self._sent_newest = save.record == newest
            self._deliver(save, goal, self.catalog)
        self._is_unsure = False
        if not owed and newest and newest.identity in self.unsound:
            raise FinalError(self.unsound[newest.identity], Fault.DAMAGED)
        return bool(owed)

    def _owed(self, goal: Goal, there: Contents) -> list[Save]:
        """The newest checkpoint and those that the rules keep for good, if they are not there."""
        local, rules = goal.local, goal.rules
        if history.are_strangers(local, there):
            raise FinalError(strangers(self._local.path, self._mirror.path), Fault.BAD_PATH)
        by_name = self._sound_saves(goal, there)
        saves, newest = list(by_name.values()), local.head
        if saves and not saves[-1].local and newest is not None:
            if goal.has_saved and newest.identity not in self.unsound:
                raise FinalError(self._is_ahead(saves[-1].record, newest), Fault.BAD_PATH)
            return []
        if goal.has_saved:
            self.note(goal)
        records = [save.record for save in saves]
        wanted = {n for n, why in rules.reasons(records).items() if why != ["recent"]}
        wanted |= {r.name for r in (*records[-1:], *[r for r in records if r.finite][-1:])}
        return [
            save
            for name, save in by_name.items()
            if save.local
            and (name in wanted or save.local.preserved or rules.latest is None)
            and name not in goal.done
            and not self._has_arrived(save, there)
        ]

    def _sound_saves(self, goal: Goal, there: Contents) -> dict[str, Save]:
        """The latest save under each name in either place, oldest first."""
        local = goal.local
        skipped_here, skipped_there = local.passed_over, there.passed_over
        by_name: dict[str, Save] = {}
        for save in history.merge(local.entries, there.entries):
            name = save.record.name
            if save.local:
                is_bad = name in goal.damaged or save.record.identity in self.unsound
                counts = not (is_bad or name in skipped_here or name in local.lost)
            else:
                counts = not (name in self.damaged_there or name in skipped_there)
            if counts:
                by_name.pop(name, None)
                by_name[name] = save
        return by_name

    def note(self, goal: Goal) -> None:
        """Notes what stays in the mirror alone. A folder that takes no note is still copied."""
        if self.catalog is None:
            return
        saves = self._sound_saves(goal, self.catalog.contents)
        records = [save.record for save in saves.values()]
        rules = goal.rules, self.catalog.noted_rules() or goal.rules
        kept = {name for each in rules for name in each.reasons(records)}
        away = [
            dataclasses.replace(theirs.record, name=os.path.join(self._mirror.path, name))
            for name, (ours, theirs) in saves.items()
            if theirs and not ours and (name in kept or theirs.preserved or not theirs.is_listed)
        ]
        try:
            mirror_only.write(self._local, self._name, records[-1].origin[1] if away else "", away)
        except CheckpointError as error:
            message = "The folder may not show that the mirror has other checkpoints. %s"
            log.warning(message, error, once=True)

    def _is_ahead(self, theirs: Record, ours: Record) -> str:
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
        if not save.record.time and _sums(self._open(self._local, name)) != _sums(
            self._open(self._mirror, name)
        ):
            raise FinalError(self._is_taken(name), Fault.BAD_PATH)
        return True

    def _has_arrived(self, save: Save, there: Contents) -> bool:
        ours, theirs = save
        if ours is None or theirs is None or not self._has_files(save, there):
            return False
        is_known = theirs.preserved or (theirs.is_listed and not ours.preserved)
        return is_known and not there.view.trouble

    def _is_taken(self, name: str) -> str:
        return (
            f"Its {name} is from another run, and is not replaced. Number the checkpoints by "
            "step, or give this run a mirror of its own."
        )

    def _deliver(self, save: Save, goal: Goal, mirror: MirrorCatalog) -> None:
        entry, there = save.local, mirror.contents
        assert entry is not None
        mirror.expect(entry.record, entry.preserved)
        if self._has_files(save, there) or self._copy(entry.record, goal, there):
            self.damaged_there.discard(entry.record.name)
            self._patience.give_way()
            self.mount.require()  # Listing would make the folder anew.
            mirror.receive(entry, goal.local, goal.rules, set(self.damaged_there))
            self.mount.require()  # Or the list may have gone to the disk below the mount point.
            self.mount.note()
            goal.done.add(entry.record.name)

    def _copy(self, record: Record, goal: Goal, there: Contents) -> bool:
        """Returns False if the local checkpoint turns out to be damaged or gone."""
        name, runs, last = record.name, goal.local.runs, there.head
        for old in (entry for entry in there.entries if entry.record.name == name):
            is_kept = (old.preserved and old.record.run) or (last and last.origin[1] not in runs)
            if is_kept and old.record.origin[1] not in runs:
                raise FinalError(self._is_taken(name), Fault.BAD_PATH)
        source = os.path.join(self._local.path, name)
        catalog.being_copied.append(source)
        try:
            reader = self._open(self._local, name)
            if _is_another(reader.header.record, record):
                raise CheckpointError(f"{source} has been saved again since.")
            # TensorFlow's own ops leave the record out of the header.
            own = dataclasses.replace(record, name=os.path.basename(name))
            text = reader.header.record or (own.to_json() if own.time else "")
            base = self._base_for(record, there)
            send(reader, self._at(self._mirror, name), text, base, self._patience)
        except CheckpointError as error:
            if self._is_outdated(record):
                raise OutdatedError(str(error)) from error
            if not isinstance(error, CorruptCheckpointError) and self._local.exists(
                f"{name}.index"
            ):
                raise
            log.warning("Not copying %s to the mirror: %s", source, error)
            self.unsound[record.identity] = str(error)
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
            return _is_another(self._local.storage.header(prefix).record, record)
        except (FormatError, FileNotFoundError):
            return False

    def _base_for(self, record: Record, there: Contents) -> Location | None:
        """The mirror's nearest checkpoint, which shares the most files with this one."""
        sound: list[Entry] = [
            e for e in there.entries if e.record.name not in there.lost | self.damaged_there
        ]
        before = [e for e in sound if history.is_after(record, e.record)]
        nearest = before[-1:] or sound[:1]
        return self._at(self._mirror, nearest[0].record.name) if nearest else None

    def _open(self, folder: Location, name: str) -> BundleReader:
        return BundleReader(self._at(folder, name), Settings(Budget(self._budget)))

    @staticmethod
    def _at(folder: Location, name: str) -> Location:
        return Location(folder.storage, os.path.join(folder.path, name))


def strangers(folder: str, mirror: str) -> str:
    """What to say if two places hold unrelated runs."""
    return (
        f"{folder} and its mirror {mirror} hold different runs, and both are left as they are. "
        "To go on with the folder's run, give it an empty mirror. To go on with the mirror's, "
        "move the folder aside and restore through the manager."
    )


def _is_another(header: str, record: Record) -> bool:
    """Whether the record in a header is of another save under the same name."""
    stored = Record.from_json(header) if header else None
    is_namesake = stored is not None and stored.name == os.path.basename(record.name)
    return stored is not None and is_namesake and not stored.is_same_save(record)


def _sums(reader: BundleReader) -> dict[str, list[int]]:
    return {key: sorted(p.crc for p in tensor.pieces) for key, tensor in reader.tensors.items()}
