"""The checkpoints in a manager's folder: finding them, listing them and retiring them."""

from __future__ import annotations

import dataclasses
import ntpath
import os
import re
import threading
import time
from collections.abc import Iterable, Mapping
from typing import Any

from absl import logging

from checkpoint_io.bundle import entries
from checkpoint_io.errors import FormatError, explained
from checkpoint_io.manager import state_file
from checkpoint_io.manager.retention import Record, Retention
from checkpoint_io.runtime.tasks import shielded
from checkpoint_io.storage import scheme_of
from checkpoint_io.storage.base import Folders
from sharding_policies.errors import printable


def read_state(files: Folders, folder: str) -> state_file.State | None:
    """The folder's state file, or None if it has none. Raises `FormatError` if it is damaged."""
    path = os.path.join(folder, state_file.NAME)
    with explained("read", path):
        try:
            size = files.size(path)
            if size > state_file.MAX_BYTES:
                raise FormatError(f"it is larger than the limit of {state_file.MAX_BYTES:,} bytes")
            return state_file.decode(files.read(path, 0, size))
        except (FileNotFoundError, EOFError):
            return None


def resolve(listed: str, names: Iterable[str]) -> str:
    """A listed path as a name in the folder, if it is there: the folder may have been moved."""
    name = ntpath.basename(listed)  # It splits at either kind of slash.
    return name if entries.index_path(name) in names else listed


class Catalog:
    """What a manager knows about its folder. `records` runs from oldest to newest.

    A checkpoint is ours to delete if it is in this folder, has our name, and either is listed in
    the state file with a time or has our record in its header.
    """

    def __init__(self, files: Folders, folder: str, name: str, hours: float | None) -> None:
        self._files = files
        self._changing = threading.Lock()
        self._folder = folder
        self._pattern = re.compile(re.escape(name) + r"-(-?\d+)")
        self._period = None if not hours else hours * 3600
        self.records: list[Record] = []
        self.foreign: set[str] = set()
        self.damaged: set[str] = set()
        self.last_preserved = time.time() - 1
        self.trouble = ""  # What was wrong with the state file.
        with explained("list", folder):
            self._load(set(files.names(folder)))

    def _load(self, names: set[str]) -> None:
        try:
            state = read_state(self._files, self._folder)
        except FormatError as error:
            state, self.trouble = None, f"is damaged: {error}"
        indexed = (name.removesuffix(".index") for name in names if name.endswith(".index"))
        own = {name: self._stored_record(name) for name in indexed if self._pattern.fullmatch(name)}
        listed = {} if state is None else self._listed(state, names, own)
        unlisted = [(name, record) for name, record in own.items() if name not in listed]
        if state is None and own:
            self.trouble = self.trouble or "is missing"
            self.foreign |= {name for name, record in unlisted if record is None}
            found = [record or Record(name, 0, self.number(name)) for name, record in unlisted]
            self.last_preserved = min(record.time for record in found) - (self._period or 1)
        else:
            # A kill between a commit and the state file's update leaves one that is not listed.
            found = [
                record for _, record in unlisted if record and record.time > self.last_preserved
            ]
        found.sort(
            key=lambda r: (0 if state is None and self.foreign else r.time, self.number(r.name))
        )
        self.records = [*found, *listed.values()]

    def _listed(
        self, state: state_file.State, names: set[str], own: dict[str, Record | None]
    ) -> dict[str, Record]:
        self.last_preserved = min(state.last_preserved, time.time())
        noted = {record.name: record for record in state.records}
        listed: dict[str, Record] = {}
        for path, when in zip(state.paths, state.times, strict=True):
            name = resolve(path, names)
            stored, record = own.get(name), noted.get(name)
            if stored is not None and (record is None or record.time != stored.time):
                record = stored
            # Stock TensorFlow never deletes what is no newer than the last preserved time.
            if not self._pattern.fullmatch(name) or (
                record is None and when <= state.last_preserved
            ):
                self.foreign.add(name)
            listed.pop(name, None)
            listed[name] = record or Record(name, when, self.number(name))
        return listed

    def _stored_record(self, name: str) -> Record | None:
        try:
            text = self._files.header(os.path.join(self._folder, name)).record
        except (FormatError, FileNotFoundError):
            return None  # A restore reports it.
        record = Record.from_json(text) if text else None
        return record if record and record.name == name else None  # Not a copy that someone made.

    def number(self, name: str) -> int | None:
        """The number in a name that has our pattern."""
        match = self._pattern.fullmatch(name)
        return int(match[1]) if match else None

    def path(self, folder: str, name: str) -> str:
        """The prefix of a record, below the folder as the user wrote it."""
        return name if scheme_of(name) else os.path.join(folder, name)

    def sound(self) -> list[Record]:
        """The records that are not known to be damaged."""
        return [record for record in self.records if record.name not in self.damaged]

    def newest_first(self) -> list[Record]:
        """The order to try a restore in: the state file's latest, then the others by age."""
        older = self.records[-2::-1]
        if not self.foreign:  # Whose times are not known.
            older.sort(key=lambda record: record.time, reverse=True)
        return self.records[-1:] + older

    @shielded
    def add(self, record: Record, retention: Retention, durable: bool) -> None:
        """Lists a committed checkpoint, and then deletes those that have expired."""
        with self._changing:
            self._add(record, retention, durable)

    def _add(self, record: Record, retention: Retention, durable: bool) -> None:
        self.foreign.discard(record.name)
        self.damaged.discard(record.name)
        records = [*(r for r in self.records if r.name != record.name), record]
        ours = [r for r in records if r.name not in self.foreign]
        # Damaged ones take no sound one's place, and go when they are older than all the latest.
        expired = retention.expired([r for r in ours if r.name not in self.damaged])
        expired += [r for r in retention.expired(ours) if r.name in self.damaged]
        doomed, last_preserved = [], self.last_preserved
        for old in expired:
            due = self._period and old.time - self._period >= last_preserved
            if due and old.name not in self.damaged:
                last_preserved = old.time
            else:
                doomed.append(old.name)
        gone = {old.name for old in expired}
        self.records = [r for r in records if r.name not in gone]
        self.last_preserved = last_preserved
        self._write_state(durable)
        for name in doomed:
            try:
                self._files.delete(os.path.join(self._folder, name))
            except OSError as error:
                logging.warning("Could not delete the expired %s: %r", printable(name), error)

    def to_message(self) -> dict[str, Any]:
        """What other workers need to know, as JSON data."""
        records = [record.to_json() for record in self.records]
        sets = {"foreign": sorted(self.foreign), "damaged": sorted(self.damaged)}
        return {"records": records, "trouble": self.trouble, **sets}

    def take_message(self, message: Mapping[str, Any]) -> None:
        """The inverse of `to_message`."""
        self.records = list(filter(None, map(Record.from_json, message["records"])))
        self.foreign, self.damaged = set(message["foreign"]), set(message["damaged"])
        self.trouble = message["trouble"]

    def forget_metrics(self) -> None:
        """Stops the present checkpoints from counting as the best."""
        self.records = [dataclasses.replace(record, metrics={}) for record in self.records]

    def _write_state(self, durable: bool) -> None:
        state = state_file.State(
            [record.name for record in self.records],
            [0 if record.name in self.foreign else record.time for record in self.records],
            self.last_preserved,
            [record for record in self.records if record.name not in self.foreign],
        )
        path = os.path.join(self._folder, state_file.NAME)
        with explained("write", path):
            self._files.replace(path, state_file.encode(state), durable)
