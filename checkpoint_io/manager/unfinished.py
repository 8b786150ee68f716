"""What a catalog still owes its folder after a failure.

A write of the state file that fails may have arrived or not. Only the file itself tells which.
"""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Mapping, Sequence

from checkpoint_io.manager.records import Entry, Notes, Record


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
