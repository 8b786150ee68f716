"""A file in the local folder that lists the checkpoints which only the mirror has.

A folder that was wiped or is stale lacks some saves, so its best or latest may not be the run's.
The file is not hidden, so that `rm *` and `cp *` take it along with the checkpoints.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import urllib.parse
from collections.abc import Sequence

from checkpoint_io.errors import CheckpointError, Fault, FormatError, explained
from checkpoint_io.manager.mirror import history
from checkpoint_io.manager.records import Record
from checkpoint_io.manager.retention import Retention
from checkpoint_io.manager.views import Contents
from checkpoint_io.storage import Location, locate, scheme_of
from sharding_policies.errors import listing


@dataclasses.dataclass(frozen=True)
class MirrorOnly:
    """The checkpoints that a folder lacks. Each record's name is its prefix in the mirror."""

    path: str = ""
    behind: Sequence[Record] = ()  # Older than the folder's newest checkpoint.
    ahead: Sequence[Record] = ()

    @classmethod
    def read(cls, local: Location, name: str, contents: Contents) -> MirrorOnly:
        """Reads the file of the manager `name`, skipping what the folder's `contents` supersede."""
        path = _path(local, name)
        run, *lines = _text(local, path).splitlines() or [""]
        own = [entry.record for entry in contents.entries]
        if own and run not in map(json.dumps, contents.runs):
            return cls(path)
        saves = {(record.time, record.order) for record in own}
        behind, ahead = [], []
        for line in filter(None, lines):
            record = Record.from_json(line)
            if record is None or (record.time, record.order) in saves:
                continue
            if own and not history.is_after(record, own[-1]):
                behind.append(record)
            elif not own or own[-1].time < record.time:  # Else the folder has gone on without it.
                ahead.append(record)
        return cls(path, behind, ahead)

    @property
    def records(self) -> list[Record]:
        """All mirror-only records, oldest first."""
        return [*self.behind, *self.ahead]

    def with_local(self, own: Sequence[Record]) -> list[Record]:
        """The records of the whole run, oldest first, given the folder's `own`."""
        return [*self.behind, *own, *self.ahead]

    def among_best(self, own: Sequence[Record], ranking: Retention, count: int = 1) -> list[Record]:
        """The mirror-only records among the `count` best of the whole run."""
        best = ranking.ranked(self.with_local(own))[:count]
        return [record for record in best if record in self.records]

    def prefix_of(self, record: Record) -> str:
        """The prefix of a mirror-only checkpoint. Raises if it is gone, or is a URL."""
        if scheme_of(record.name):
            raise self.error_for([record])
        place = locate(record.name, None)
        with explained("read", place.path), contextlib.suppress(FileNotFoundError, FormatError):
            found = Record.from_json(place.storage.header(place.path).record)
            if found and found.is_same_save(record):
                return place.path
        raise self.error_for([record], "That save is no longer there.")

    def error_for(
        self, records: Sequence[Record], advice: str = "Read the mirror instead."
    ) -> CheckpointError:
        """The error for a reader that needs mirror-only checkpoints."""
        return CheckpointError(
            (
                f"{os.path.dirname(self.path)} lacks some of the run's checkpoints: only its "
                f"mirror has {listing([record.name for record in records])}. {advice} To go by "
                f"the folder alone, delete {os.path.basename(self.path)} in it."
            ),
            Fault.MISSING,
        )


def write(local: Location, name: str, run: str, records: Sequence[Record]) -> None:
    """Stores the `records` that the folder of `run` lacks, unless the file has them already."""
    lines = [json.dumps(run), *(record.to_json() for record in records)] if records else []
    text, path = "".join(f"{line}\n" for line in lines), _path(local, name)
    if text != _text(local, path):
        with explained("write", path):
            local.storage.update(path, text.encode, True)


def _path(local: Location, name: str) -> str:
    return os.path.join(local.path, f"only-in-mirror-{urllib.parse.quote(name, safe='')}.jsonl")


def _text(local: Location, path: str) -> str:
    with explained("read", path), contextlib.suppress(FileNotFoundError):
        return local.storage.read_whole(path).decode(errors="replace")
    return ""
