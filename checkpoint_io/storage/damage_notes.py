"""Carries word of damage from a restore to the incremental saves of any process.

A folder's note is a random text, which each finding replaces. A checkpoint records the note that
it was saved under, and is reused only while that stands. So one finding rules out every file that
is in the folder at the time, whichever checkpoints share it.
"""

from __future__ import annotations

import contextlib
import os
import secrets
from collections.abc import Iterator

from absl import logging

from checkpoint_io.errors import CorruptCheckpointError, FormatError
from checkpoint_io.storage.base import Folders

NAME = ".shardwright-damage"
UNKNOWN = b"?"  # Equal to no note that is left.
_LENGTH = 16

# By path, the notes that this process could not write.
_unwritten: dict[str, bytes] = {}


def read(files: Folders, prefix: str) -> bytes:
    """The note of a checkpoint's folder; empty if it has none."""
    path = _path(prefix)
    try:
        size = min(files.size(path), _LENGTH)
        note = files.read(path, 0, size) if size else b""
    except (FileNotFoundError, NotADirectoryError):
        note = b""
    except (OSError, EOFError) as error:
        logging.warning("Could not read %r, so no file beside it is reused: %r", path, error)
        note = _new_note()
    return note + _unwritten.get(path, b"")


def leave(files: Folders, prefix: str) -> None:
    """Notes that a checkpoint is damaged, if it is from an incremental save."""
    try:
        if files.header(prefix).lineage is None:
            return  # A save checks every byte that it reuses of such a one.
    except (FormatError, FileNotFoundError, NotADirectoryError):
        return  # It is the index that is lost, and no other checkpoint shares that.
    except OSError as error:
        logging.info("Taking %r for an incremental checkpoint: %r", prefix, error)
    path, note = _path(prefix), _new_note()
    try:
        files.update(path, lambda: note, True)
    except OSError as error:
        _unwritten[path] = note
        logging.warning(
            "Could not note the damage in %r: %r. Incremental saves of other processes may reuse "
            "the damaged file until their own checks find it. One full save stops that.",
            *(path, error),
        )


@contextlib.contextmanager
def watching(files: Folders, prefix: str) -> Iterator[None]:
    """Leaves a note if the block finds the checkpoint damaged."""
    try:
        yield
    except CorruptCheckpointError:
        leave(files, prefix)
        raise


def _path(prefix: str) -> str:
    return os.path.join(os.path.dirname(prefix), NAME)


def _new_note() -> bytes:
    return secrets.token_hex(_LENGTH // 2).encode()
