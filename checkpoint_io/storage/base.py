"""What the engine needs from a place that keeps files. Failures are `OSError`s."""

from __future__ import annotations

import abc
import dataclasses
import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from checkpoint_io.bundle import entries, index_reader
from checkpoint_io.errors import FormatError
from checkpoint_io.runtime.parallel import Bytes, Scratch

# The bytes of the index, for the shard count that the data files' names carry.
IndexFor = Callable[[int], bytes]


@dataclasses.dataclass(frozen=True)
class Stamp:
    """A file's size, and a value that changes when the file is replaced."""

    size: int
    version: Hashable
    modified: float = dataclasses.field(default=0, compare=False)  # By the storage's own clock.


class ShardFile(abc.ABC):
    """A data file of known size, which threads fill one window at a time, in any order."""

    @property
    def finishes_late(self) -> bool:
        """Whether `finish` would hold up other files' writes, and gains nothing by being early."""
        return False

    @abc.abstractmethod
    def write(self, offset: int, data: Any) -> None:
        """Writes one window from a page-aligned buffer."""

    @abc.abstractmethod
    def finish(self) -> None:
        """Completes the file once every window is written."""

    @abc.abstractmethod
    def discard(self) -> None:
        """Lets go of a file that will not be finished."""


class Staging(abc.ABC):
    """Where the data files of an uncommitted checkpoint go."""

    @property
    def takes_any_order(self) -> bool:
        """Whether a file's windows may come far out of order at no cost."""
        return True

    @abc.abstractmethod
    def create(self, shard: int, size: int) -> ShardFile:
        """Starts one data file."""

    @abc.abstractmethod
    def borrow(self, shard: int, path: str, size: int) -> OSError | None:
        """Makes a data file from one in the same storage, without moving its bytes through here.

        The new file outlasts the old. Returns the refusal if there is one, and then makes nothing.
        """

    @abc.abstractmethod
    def withdraw(self, shard: int) -> None:
        """Undoes `borrow`, so that the file can be created instead."""


class Transaction(Staging):
    """One attempt to put a checkpoint at a prefix."""

    @property
    @abc.abstractmethod
    def token(self) -> str:
        """What other processes need to `join` this attempt, and no other."""

    @abc.abstractmethod
    def commit(self, index_for: IndexFor) -> None:
        """Makes the new checkpoint replace the old in one step."""

    @abc.abstractmethod
    def close(self) -> None:
        """Removes whatever the checkpoint now at the prefix does not need. Never raises."""


class Folders(abc.ABC):
    """The file operations of a checkpoint manager."""

    @abc.abstractmethod
    def size(self, path: str) -> int:
        """The size of a file. Raises `FileNotFoundError` if there is none."""

    @abc.abstractmethod
    def read_into(self, path: str, offset: int, buffers: Sequence[Any]) -> None:
        """Fills byte buffers from consecutive bytes. Raises `EOFError` if the file ends first."""

    @abc.abstractmethod
    def names(self, folder: str) -> list[str]:
        """The names in a folder; none if it does not exist."""

    @abc.abstractmethod
    def update(self, path: str, new_data: Callable[[], bytes], durable: bool) -> None:
        """Writes a small file in one step.

        Updates take turns where there are locks. In a store, `new_data` is called again if another
        update has come in between.
        """

    @abc.abstractmethod
    def delete(self, prefix: str) -> None:
        """Removes a checkpoint, index first."""

    def read(self, path: str, offset: int, size: int) -> bytes:
        """Some bytes of a file."""
        buffer = bytearray(size)
        self.read_into(path, offset, [buffer])
        return bytes(buffer)

    def read_whole(self, path: str) -> bytes:
        """A small file, even if it is being replaced."""
        while True:
            size = self.size(path)
            try:
                data = self.read(path, 0, size)
            except EOFError:
                data = b""
            if self.size(path) == size:
                return data

    def header(self, prefix: str) -> entries.Header:
        """The header of a checkpoint's index. Raises `FormatError` if it is damaged."""
        path = entries.index_path(prefix)
        try:
            return index_reader.parse_header(lambda *span: self.read(path, *span), self.size(path))
        except EOFError:
            raise FormatError("it is cut short") from None


class Storage(Folders):
    """A file system or an object store."""

    # The most requests at once, and the size of each.
    read_threads: int
    write_threads: int
    read_bytes: int
    # How many times the bytes of a request are in memory while it is under way.
    copies = 1
    # Unneeded bytes that are cheaper to read than to skip with another request.
    gap_bytes: int
    # Whether a checksum pass before a restore is cheap enough to be the default.
    verify_first: bool

    @abc.abstractmethod
    def window_bytes(self, file_size: int, budget: int) -> int:
        """The size of each write to a file: a multiple of the checksum block."""

    @abc.abstractmethod
    def stamp(self, path: str) -> Stamp:
        """Describes a file. Raises `FileNotFoundError` if there is none."""

    def real_path(self, path: str) -> str:
        """One spelling for all paths that may lead to one place, to compare them by."""
        return os.path.realpath(path)

    def is_uncached(self, path: str, offset: int) -> bool:
        """Whether `read_into` would have to fill a cache to get at this byte."""
        return False

    def read_afresh(self, path: str, offset: int, size: int, scratch: Scratch) -> Bytes:
        """Some bytes of a file from the medium itself, past a cache that may hide damage."""
        buffer = scratch.take(size)
        self.read_into(path, offset, [buffer])
        return buffer

    @abc.abstractmethod
    def begin(self, prefix: str, num_shards: int, durable: bool) -> Transaction:
        """Starts a save, and clears what dead writers left."""

    @abc.abstractmethod
    def join(self, prefix: str, token: str, durable: bool) -> Staging:
        """Takes part in another process's save. Raises `FileNotFoundError` if it is unseen."""
