"""Reads a manager's folder: which checkpoints it has, and what its state file says of them.

Only the state file makes a checkpoint ours to delete, by listing it. A checkpoint that is merely
in the folder can be restored from, and is kept for good.
"""

from __future__ import annotations

import dataclasses
import math
import ntpath
import os
import re
import time
from collections.abc import Mapping

from checkpoint_io.bundle import entries, state_file
from checkpoint_io.bundle.state_file import State
from checkpoint_io.errors import FormatError, explained
from checkpoint_io.manager.records import Comments, Entry, Record
from checkpoint_io.manager.retention import Retention
from checkpoint_io.manager.views import Contents, View
from checkpoint_io.runtime.tasks import shielded
from checkpoint_io.storage import scheme_of
from checkpoint_io.storage.base import Folders
from sharding_policies import log

_NO_STATE = State("", {})


class Survey:
    """Reads one manager's part of a folder: the checkpoints called `name` and a number.

    `contents` is immutable, and each read replaces it. The class has no lock; `Catalog` adds one.
    """

    def __init__(self, files: Folders, folder: str, name: str | None) -> None:
        self._files, self._folder = files, folder
        self._state_path = os.path.join(folder, state_file.NAME)
        self._name = self._within(name or "")
        self._pattern = re.compile(r"(?!)" if name is None else re.escape(self._name) + r"-(-?\d+)")
        self._own: dict[str, Entry] = {}  # The listed come last, in the list's order.
        self._last_preserved: float | None = None
        self._spared: dict[str, Record] = {}  # Expired, but being copied.
        self._warned: set[str] = set()
        shielded(self._read)(check_headers=True)

    def name_for(self, number: int) -> str:
        """The name of our checkpoint with this number."""
        return f"{self._name}-{number}"

    @property
    def entries(self) -> list[Entry]:
        """The manager's checkpoints. The listed come last, in the list's order."""
        return list(self._own.values())

    @property
    def view(self) -> View:
        """The folder as of the last read or change."""
        return self.contents.view

    def stored_rules(self) -> Retention | None:
        """The retention rules that were last applied, if the state file has them."""
        rules = self._comments.rules(self._name)
        return Retention(**rules) if rules else None

    def _read(self, check_headers: bool) -> None:
        trouble = ""
        try:
            state = self._read_state()
        except FormatError as error:
            state, trouble = _NO_STATE, f"is damaged: {error}"
        with explained("list", self._folder):
            # After the state file, so that what another process has just listed is there.
            inner = os.path.dirname(self._name)
            files = self._files.names(self._path(inner) if inner else self._folder)
            present = {os.path.join(inner, n[:-6]) for n in files if n.endswith(".index")}
            # The count in a data file's name can exceed the number of files, so it proves nothing.
            matches = filter(None, map(entries.DATA_FILE.fullmatch, files))
            self._with_data = {os.path.join(inner, match["prefix"]) for match in matches}
            self._with_index = present
            listed = {self._resolve(path, present): stamp for path, stamp in state.stamps.items()}
            latest = state.latest and self._resolve(state.latest, present)
            self._comments = Comments.parse(state.comments)
            # Another manager lists its newest checkpoint last, with a time. A person does not.
            is_foreign = (
                latest == next(reversed(listed), None)
                and listed[latest] > 0
                and is_inside(latest)
                and not self._pattern.fullmatch(latest)
            )
            floor = self._comments.last_preserved(self._name) if is_foreign else None
            floor = state.last_preserved if floor is None else floor
            self._find_own(present, listed, latest, floor, check_headers)
        now = time.time()
        if self._last_preserved is None:
            self._last_preserved = now - 1 if state is _NO_STATE else min(floor, now)
        elif recorded := self._comments.last_preserved(
            self._name
        ):  # A failed write may have arrived.
            self._last_preserved = max(self._last_preserved, min(recorded, now))
        others = {name: stamp for name, stamp in listed.items() if name not in self._own}
        self._others = {
            name: stamp
            for name, stamp in others.items()
            if is_inside(name)
            and (stamp > state.last_preserved or name in self._comments.records)
            and (name in present or os.path.dirname(name) != inner)
        }
        if state is _NO_STATE and self._own:
            trouble = trouble or "is missing"
        self._publish("" if is_foreign and self._own else latest, others, trouble)

    def _read_state(self) -> State:
        with explained("read", self._state_path):
            try:
                size = self._files.size(self._state_path)
                state_file.check_size(size)
                return state_file.decode(self._files.read_whole(self._state_path))
            except FileNotFoundError:
                return _NO_STATE

    def _find_own(
        self, present: set[str], listed: Mapping[str, float], latest: str, floor: float, check: bool
    ) -> None:
        """Finds the manager's checkpoints, and which of them it may delete."""
        known = {name: entry for name, entry in self._own.items() if entry.is_listed}
        comments, now = self._comments, time.time()
        if not comments.has(self._name) and known.keys().isdisjoint(listed) and is_inside(latest):
            # Another saver has replaced the whole file. The user has not unlisted anything.
            listed = {**{name: 0 for name in known if name in present}, **listed}
        unlisted = present - listed.keys()
        if known or comments.has(self._name):
            # A mount's cache or a late request can bring back the index of a deleted checkpoint.
            unlisted &= self._with_data | comments.records.keys()
        found = sorted(filter(self._pattern.fullmatch, unlisted), key=self._number)
        own = {}
        for name in [*found, *filter(self._pattern.fullmatch, listed)]:
            record = self._record(name, check and name in listed)
            held, preserved = comments.status(self._name, name)
            if name in comments.records and not comments.has(self._name):
                held = listed.get(name, math.inf) <= floor  # The first release stored no status.
            stamp = None
            if name in listed and name in known and known[name].record is record:
                stamp, held = known[name].stamp, known[name].held
                preserved |= known[name].preserved
            elif name in listed and (held or min(listed[name], now) > floor):
                # Stock TensorFlow keeps whatever fails this test, also when the clock is behind.
                stamp = min(listed[name], now)
            own[name] = Entry(record, stamp, held, preserved)
        self._own = own

    def _record(self, name: str, check: bool) -> Record:
        """The state file's record, unless the checkpoint has been saved again since."""
        commented = current = self._comments.records.get(name)
        cached = self._own[name].record if name in self._own else None
        if commented is None or check or (cached and not cached.is_same_save(commented)):
            current = self._header_record(name) or commented
        current = current or Record(name, 0, self._number(name))
        return next(r for r in (cached, commented, current) if r and r.is_same_save(current))

    def _header_record(self, name: str) -> Record | None:
        try:
            text = self._files.header(self._path(name)).record
        except (FormatError, FileNotFoundError):
            return None  # A restore reports it.
        record = Record.from_json(text) if text else None
        if record is None or record.name != os.path.basename(name):  # A copy that someone made.
            return None
        return dataclasses.replace(record, name=name)

    def _resolve(self, path: str, present: set[str]) -> str:
        """A listed path as a name in the folder, which may have been moved or copied."""
        name = self._within(path)
        same_name = os.path.join(os.path.dirname(self._name), ntpath.basename(path))
        if name == same_name or same_name not in present:
            return name
        if _root(self._path(name)) == _root(self._folder):
            there, here = (entries.index_path(self._path(n)) for n in (name, same_name))
            try:
                if self._files.read_whole(there) != self._files.read_whole(here):
                    self._warn(
                        f"Following the state file of {self._folder} to {path}, although the "
                        f"folder has a different {same_name}."
                    )
                    return name
            except (FileNotFoundError, NotADirectoryError, PermissionError):
                return same_name
        return same_name

    def _oldest_first(self, own: list[Entry]) -> list[Entry]:
        is_numbered = all(entry.record.order for entry in own)
        return sorted(own, key=lambda entry: entry.record.order) if is_numbered else own

    def _publish(self, latest: str, others: Mapping[str, float], trouble: str) -> None:
        """Replaces `contents`. `latest` is the state file's choice, or empty to ignore that."""
        own = [entry for name, entry in self._own.items() if name not in self._spared]
        listed = [entry.record.name for entry in own if entry.is_listed]
        own = self._oldest_first(own)
        records = [entry.record for entry in own]
        if not own:
            records = [self._comments.records.get(name) or Record(name, 0) for name in others]
            listed = [name for name, stamp in others.items() if stamp > 0]
        lost = frozenset(self._own.keys() - (self._with_index & self._with_data))
        view = View.of(records, listed, latest, trouble)
        self.contents = Contents(own, lost, self._last_preserved or 0, view)

    def _within(self, path: str) -> str:
        return path.removeprefix(os.path.join(self._folder, "")).removeprefix("./")

    def _path(self, name: str) -> str:
        return name if scheme_of(name) else os.path.join(self._folder, name)

    def _number(self, name: str) -> int:
        match = self._pattern.fullmatch(name)
        return int(match[1]) if match else 0

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning("%s", message)


def is_inside(name: str) -> bool:
    """Whether a checkpoint's name stays within its folder."""
    return not (scheme_of(name) or os.path.isabs(name) or ".." in name.split(os.sep))


def _root(path: str) -> list[str]:
    """The scheme and the bucket of a URL."""
    return path.split("/")[:3] if scheme_of(path) else []
