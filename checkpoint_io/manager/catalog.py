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
from checkpoint_io.manager.records import Entry, Notes, Record
from checkpoint_io.manager.retention import Retention
from checkpoint_io.manager.survey import Survey, is_inside
from checkpoint_io.runtime.tasks import shielded
from checkpoint_io.storage.base import Folders
from sharding_policies.errors import listing

# The prefixes that this process is copying to a mirror. Every manager's retention spares them.
being_copied: list[str] = []
_catalogs: weakref.WeakSet[Catalog] = weakref.WeakSet()


class Unfinished:
    """The checkpoints that are ours to retire, although the state file may not list them."""

    def __init__(self) -> None:
        self._saves: dict[object, Entry] = {}
        self._retired: dict[object, Sequence[Entry]] = {}  # By the save that the write was for.

    def __bool__(self) -> bool:
        return bool(self._saves)

    def expect(self, record: Record, held: bool = False, preserved: bool = False) -> None:
        """Notes a save that is yet to be listed, or one that could not be deleted."""
        self._saves[record.identity] = Entry(record, time.time(), held, preserved)

    def retiring(self, new: Record, expired: Sequence[Entry]) -> None:
        """Notes what the write that lists `new` takes off the list."""
        self._retired[new.identity] = expired

    def missed(self, own: Mapping[str, Entry], notes: Notes) -> dict[str, Entry]:
        """Those that are in the folder, and of which the state file has no record."""
        noted = {record.identity for record in notes.records.values()}
        # If a write did not arrive, it is the user who has taken a checkpoint off the list.
        retired = [e for new, expired in self._retired.items() if new in noted for e in expired]
        missed = {}
        for entry in [*self._saves.values(), *retired]:
            found = own.get(entry.record.name)
            is_there = found and found.record.is_same_save(entry.record)
            if found and is_there and found.record.identity not in noted:
                missed[entry.record.name] = dataclasses.replace(
                    entry, record=found.record, preserved=entry.preserved or found.preserved
                )
        return missed


class Catalog(Survey):
    """A survey that is kept up to date, by any thread, and writes the state file."""

    def __init__(self, files: Folders, folder: str, name: str) -> None:
        self._lock = threading.Lock()
        self._unfinished = Unfinished()
        super().__init__(files, folder, name)
        _catalogs.add(self)

    def unlock(self) -> None:
        """In a forked child, frees the lock that one of the parent's threads may have held."""
        self._lock = threading.Lock()

    @shielded
    def refresh(self, check_headers: bool = True) -> None:
        """Looks at the folder as it is now."""
        with self._lock:
            # A save that the state file has missed may have replaced one that it lists.
            self._read(check_headers or bool(self._unfinished))

    @shielded
    def expect(self, record: Record, preserved: bool = False) -> None:
        """Has a later write of the state file list this save, should an outage prevent its own."""
        with self._lock:
            self._unfinished.expect(record, preserved=preserved)

    @shielded
    def add(self, record: Record, retention: Retention, damaged: set[str], durable: bool) -> None:
        """Lists a committed checkpoint, and then deletes those that have expired."""

        def enter() -> None:
            self._warn_if_best_is_lost(record, retention)
            earlier = self._own.pop(record.name, None)
            preserved = earlier is not None and earlier.preserved
            self._own[record.name] = Entry(record, time.time(), preserved=preserved)

        self.expect(record)
        self._revise(record, enter, retention, damaged, durable)

    def _revise(
        self,
        new: Record,
        enter: Callable[[], None],
        retention: Retention,
        damaged: set[str],
        durable: bool,
    ) -> None:
        """Has `enter` put `new` in the list, whose last entry is the latest, and applies rules."""
        doomed: list[Entry] = []

        def go_back() -> None:
            self._own, self._last_preserved, self._spared = dict(own), last_preserved, spared

        def new_state() -> bytes:
            go_back()  # What an earlier try has changed counts only if it is in the file.
            self._read(check_headers=False)
            self._spare_abandoned(retention)
            self._list_missed(but=new.name)
            enter()
            listed = [entry for entry in self._own.values() if entry.is_listed]
            after, self._last_preserved = retention.apply(
                listed, self._last_preserved or 0, damaged | self._lacking_files(listed)
            )
            doomed.clear()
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
                    doomed.append(before)
                    if is_inside(name):
                        del self._own[name]
            self._unfinished.retiring(new, list(doomed))
            latest = [entry for entry in after if entry.is_listed][-1].record.name
            return state_file.encode(self._state_with(latest, retention))

        with self._lock:
            own, last_preserved, spared = self._own, self._last_preserved, self._spared
            try:
                with explained("list a saved checkpoint in", self._state_path):
                    self._files.update(self._state_path, new_state, durable)
            except BaseException:
                go_back()
                raise
            self._unfinished = Unfinished()
            self._publish("", {}, "")
        for record in self._delete(doomed):
            with self._lock:
                self._unfinished.expect(record, held=True)

    def _list_missed(self, but: str) -> None:
        missed = self._unfinished.missed(self._own, self._notes)
        missed.pop(but, None)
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
        doomed: list[Entry] = []

        def new_state() -> bytes:
            self._read(check_headers=False)
            latest, doomed[:] = self.view.candidates[0], []
            for name, record in free.items():
                entry = self._own.get(name)
                is_same = entry and record.is_same_save(self._record(name, check=True))
                if entry and is_same and entry.held and entry.is_listed and name != latest:
                    doomed.append(entry)
                    del self._own[name]
            return state_file.encode(self._state_with(latest, self.noted_rules() or retention))

        with self._lock:
            free = {n: r for n, r in self._spared.items() if self._path(n) not in being_copied}
            if free:
                self._read(check_headers=False)
            if free and self.view.candidates and not self.view.trouble:
                with explained("write", self._state_path):
                    self._files.update(self._state_path, new_state, True)
                self._publish(self.view.candidates[0], {}, "")
                for record in self._delete(doomed):
                    self._unfinished.expect(record, held=True)
            self._spared = {n: r for n, r in self._spared.items() if n not in free}

    def _delete(self, doomed: Sequence[Entry]) -> list[Record]:
        """Returns those to try again."""
        left = []
        for entry in doomed:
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
        """A restart with other arguments may be a slip, which must not cost a run its best."""
        earlier = self.noted_rules()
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
        comments = self._notes.rewritten(
            self._name, self._pattern, self._own.values(), floor, vars(retention)
        )
        return State(latest, {**self._others, **own}, floor, comments)


def _forget_other_threads() -> None:
    """A forked child has none of the threads that were copying, or holding a lock."""
    being_copied.clear()
    for catalog in _catalogs:
        catalog.unlock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
