"""Tells those who read only the local folder which of the run's best are only in the mirror.

After a wipe the folder holds just the saves since then, and its best may not be the run's.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import urllib.parse
from collections.abc import Sequence

from checkpoint_io.errors import CheckpointError, Fault, FormatError, explained
from checkpoint_io.manager.mirror.history import Save
from checkpoint_io.manager.records import Record
from checkpoint_io.manager.retention import Retention
from checkpoint_io.storage import Location, locate, scheme_of
from sharding_policies.errors import listing, printable


def _path(local: Location, name: str) -> str:
    return os.path.join(local.path, f".shardwright-best-{urllib.parse.quote(name, safe='')}")


def read(local: Location, name: str) -> list[Record]:
    """The noted records of the manager `name`, each with its prefix in the mirror for a name."""
    with explained("read", path := _path(local, name)):
        try:
            lines = local.storage.read_whole(path).decode(errors="replace").splitlines()
        except FileNotFoundError:
            return []
    return list(filter(None, map(Record.from_json, lines)))


def update(
    local: Location, name: str, mirror: str, saves: Sequence[Save], rules: Retention
) -> None:
    """Notes those of the best `saves` that the folder lacks."""
    here = {save.record.identity for save in saves if save.local}
    records = [
        dataclasses.replace(record, name=os.path.join(mirror, record.name))
        for record in rules.ranked([save.record for save in saves])[: rules.best]
        if record.identity not in here
    ]
    text = "".join(f"{record.to_json()}\n" for record in records)
    if text != "".join(f"{record.to_json()}\n" for record in read(local, name)):
        with explained("write", path := _path(local, name)):
            local.storage.update(path, text.encode, True)


def follow(record: Record, local: Location) -> str:
    """The prefix of a noted checkpoint, if it is still there. A note never leads to a URL."""
    if not scheme_of(record.name):
        place = locate(record.name, None)
        with explained("read", place.path), contextlib.suppress(FileNotFoundError, FormatError):
            found = Record.from_json(place.storage.header(place.path).record)
            if found and found.is_same_save(record):
                return place.path
    raise only_in_mirror([record], local.path)


def only_in_mirror(records: Sequence[Record], folder: str) -> CheckpointError:
    """The error for a reader that needs these noted checkpoints."""
    return CheckpointError(
        printable(
            f"{folder} lacks some of the run's best checkpoints: only its mirror has "
            f"{listing([record.name for record in records])}. Pass the mirror instead."
        ),
        Fault.MISSING,
    )
