"""Changes a manager's folder: lists new checkpoints and retires those that have expired."""

from __future__ import annotations

import dataclasses
import os
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence

from checkpoint_io.bundle import state_file
from checkpoint_io.bundle.state_file import State
from checkpoint_io.errors import explained
from checkpoint_io.manager.records import Comments, Entry, Record
from checkpoint_io.manager.retention import Retention
from checkpoint_io.manager.survey import Survey, is_inside
from checkpoint_io.runtime.tasks import shielded
from checkpoint_io.storage.base import Folders
from sharding_policies.errors import listing

# The prefixes that this process is copying to a mirror. Every manager's retention spares them.
being_copied: list[str] = []
_catalogs: weakref.WeakSet[Catalog] = weakref.WeakSet()


class _Pending:
    """The checkpoints that a catalog must list or delete, after a failure has prevented that.

    A failed write of the state file may still have taken effect. Only the file shows which.
    """

    def __init__(self) -> None:
        self._saves: dict[object, Entry] = {}
        self._retired: dict[object, Sequence[Entry]] = {}  # By the save that expired them.

    def __bool__(self) -> bool:
        return bool(self._saves)

    def expect(self, record: Record, held: bool = False, preserved: bool = False) -> None:
        """Remembers a save that is yet to be listed, or that could not be deleted."""
        self._saves[record.identity] = Entry(record, time.time(), held, preserved)

    def retiring(self, new: Record, expired: Sequence[Entry]) -> None:
        """Remembers which entries the write that lists `new` takes off the list."""
        self._retired[new.identity] = expired

    def missed(self, own: Mapping[str, Entry], comments: Comments) -> dict[str, Entry]:
        """The pending checkpoints that are in the folder, but have no record in the state file."""
        recorded = {record.identity for record in comments.records.values()}
        # If a write had no effect, then it was the user who took a checkpoint off the list.
        retired = [e for new, expired in self._retired.items() if new in recorded for e in expired]
        missed = {}
        for entry in [*self._saves.values(), *retired]:
            found = own.get(entry.record.name)
            is_there = found and found.record.is_same_save(entry.record)
            if found and is_there and found.record.identity not in recorded:
                missed[entry.record.name] = dataclasses.replace(
                    entry, record=found.record, preserved=entry.preserved or found.preserved
                )
        return missed


class Catalog(Survey):
    """A survey that also writes the state file and deletes expired checkpoints.

    Any thread may call it. `_lock` guards all its state but `contents`, which needs no lock. A
    checkpoint is deleted only once the state file has stopped listing it, and never during a copy.
    """

    def __init__(self, files: Folders, folder: str, name: str) -> None:
        self._lock = threading.Lock()
        self._pending = _Pending()
        super().__init__(files, folder, name)
        _catalogs.add(self)

    def reset_lock(self) -> None:
        """In a forked child, replaces the lock that one of the parent's threads may have held."""
        self._lock = threading.Lock()

    @shielded
    def refresh(self, check_headers: bool = True) -> None:
        """Reads the folder again."""
        with self._lock:
            # A save that the state file has missed may have replaced one that it lists.
            self._read(check_headers or bool(self._pending))

    @shielded
    def expect(self, record: Record, preserved: bool = False) -> None:
        """Makes the next write of the state file list this save, should its own write fail."""
        with self._lock:
            self._pending.expect(record, preserved=preserved)

    @shielded
    def add(self, record: Record, retention: Retention, damaged: set[str], durable: bool) -> None:
        """Lists a committed checkpoint, and then deletes those that have expired."""

        def insert() -> None:
            self._warn_if_best_is_lost(record, retention)
            earlier = self._own.pop(record.name, None)
            preserved = earlier is not None and earlier.preserved
            self._own[record.name] = Entry(record, time.time(), preserved=preserved)

        self.expect(record)
        self._revise(record, insert, retention, damaged, durable)

    def _revise(
        self,
        new: Record,
        insert: Callable[[], None],
        retention: Retention,
        damaged: set[str],
        durable: bool,
    ) -> None:
        """Rewrites the state file: `insert` lists `new`, and then the retention rules apply."""
        expired: list[Entry] = []

        def roll_back() -> None:
            self._own, self._last_preserved, self._spared = dict(own), last_preserved, spared

        def new_state() -> bytes:
            roll_back()  # An earlier attempt's changes count only if they are in the file.
            self._read(check_headers=False)
            self._spare_abandoned(retention)
            self._list_missed(excluding=new.name)
            insert()
            listed = [entry for entry in self._own.values() if entry.is_listed]
            after, self._last_preserved = retention.apply(
                listed, self._last_preserved or 0, damaged | self._lacking_files(listed)
            )
            expired.clear()
            self._spared = {}
            for before, entry in zip(listed, after, strict=True):
                name = entry.record.name
                self._own[name] = entry
                if entry.is_listed or entry.preserved:
                    continue
                if self._path(name) in being_copied:
                    # It stays listed, so that a later save retires it should we be killed first.
                    self._own[name] = dataclasses.replace(entry, stamp=before.stamp)
                    self._spared[name] = entry.record
                else:
                    expired.append(before)
                    if is_inside(name):
                        del self._own[name]
            self._pending.retiring(new, list(expired))
            latest = [entry for entry in after if entry.is_listed][-1].record.name
            return state_file.encode(self._state_with(latest, retention))

        with self._lock:
            own, last_preserved, spared = self._own, self._last_preserved, self._spared
            try:
                with explained("list a saved checkpoint in", self._state_path):
                    self._files.update(self._state_path, new_state, durable)
            except BaseException:
                roll_back()
                raise
            self._pending = _Pending()
            self._publish("", {}, "")
        for record in self._delete(expired):
            with self._lock:
                self._pending.expect(record, held=True)

    def _list_missed(self, excluding: str) -> None:
        missed = self._pending.missed(self._own, self._comments)
        missed.pop(excluding, None)
        if missed:
            self._own.update(missed)
            for entry in self._oldest_first([e for e in self._own.values() if e.is_listed]):
                self._own[entry.record.name] = self._own.pop(entry.record.name)

    @shielded
    def claim(self, name: str) -> None:
        """Keeps `retire_spared` away from a name that is about to be saved again."""
        with self._lock:
            self._spared.pop(name, None)

    def retire_spared(self, retention: Retention) -> None:
        """Deletes the expired checkpoints that stayed only while they were being copied."""
        expired: list[Entry] = []

        def new_state() -> bytes:
            self._read(check_headers=False)
            latest = self.view.candidates[0]
            expired.clear()
            for name, record in copied.items():
                entry = self._own.get(name)
                is_same = entry and record.is_same_save(self._record(name, check=True))
                if entry and is_same and entry.held and entry.is_listed and name != latest:
                    expired.append(entry)
                    del self._own[name]
            return state_file.encode(self._state_with(latest, self.stored_rules() or retention))

        with self._lock:
            copied = {n: r for n, r in self._spared.items() if self._path(n) not in being_copied}
            if copied:
                self._read(check_headers=False)
            if copied and self.view.candidates and not self.view.trouble:
                with explained("write", self._state_path):
                    self._files.update(self._state_path, new_state, True)
                self._publish(self.view.candidates[0], {}, "")
                for record in self._delete(expired):
                    self._pending.expect(record, held=True)
            self._spared = {n: r for n, r in self._spared.items() if n not in copied}

    def _delete(self, expired: Sequence[Entry]) -> list[Record]:
        """Deletes checkpoints, and returns the records of any that could not be deleted."""
        left = []
        for entry in expired:
            name = entry.record.name
            if not is_inside(name):
                self._warn(f"Keeping the expired {name}, which is outside {self._folder}.")
                continue
            try:
                self._files.delete(self._path(name))
            except OSError as error:
                left.append(entry.record)
                self._warn(
                    f"Could not delete the expired {name}. This manager's next save tries again; "
                    f"otherwise remove it by hand: {error!r}"
                )
        return left

    def _spare_abandoned(self, retention: Retention) -> None:
        """Preserves what earlier rules kept, since a restart with other rules may be a mistake."""
        earlier = self.stored_rules()
        records = [entry.record for entry in self._own.values() if entry.is_listed]
        if earlier and (names := retention.abandons(earlier, records)):
            for name in names:
                self._own[name] = dataclasses.replace(self._own[name], preserved=True)
            self._warn(
                f"The retention rules of {self._folder} have changed. What the earlier ones chose "
                f"is kept until you delete it: {listing(names)}."
            )

    def _warn_if_best_is_lost(self, record: Record, retention: Retention) -> None:
        best = retention.ranked([entry.record for entry in self._own.values()])[: retention.best]
        for old in (old for old in best if old.name == record.name):
            if retention.ranked([record]) and retention.ranked([record, old])[0] is old:
                self._warn(
                    f"{old.name} was among the best, and a worse save has reused its number."
                )

    def _lacking_files(self, listed: Sequence[Entry]) -> set[str]:
        """The scored checkpoints that have lost their data, and so must not displace others."""
        names = (entry.record.name for entry in listed if entry.record.metrics)
        return {name for name in names if name not in self._with_data}

    @shielded
    def forget_metrics(self) -> None:
        """Stops the present checkpoints from counting as the best."""
        with self._lock:
            for name, entry in self._own.items():
                record = dataclasses.replace(entry.record, metrics={})
                self._own[name] = dataclasses.replace(entry, record=record)
            self._read(check_headers=False)

    def _state_with(self, latest: str, retention: Retention) -> State:
        own = {name: e.stamp for name, e in self._own.items() if e.stamp is not None}
        floor = self._last_preserved or 0
        comments = self._comments.rewritten(
            self._name, self._pattern, self._own.values(), floor, vars(retention)
        )
        return State(latest, {**self._others, **own}, floor, comments)


def _forget_other_threads() -> None:
    """A forked child has none of the threads that were copying, or holding a lock."""
    being_copied.clear()
    for catalog in _catalogs:
        catalog.reset_lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
