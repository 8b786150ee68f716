"""Object stores, by s3:// or gs:// URL."""

from __future__ import annotations

import errno
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from checkpoint_io.bundle import entries, index_reader
from checkpoint_io.errors import CheckpointError, Fault
from checkpoint_io.runtime.tasks import shielded
from checkpoint_io.storage.base import Staging, Stamp, Storage, Transaction
from checkpoint_io.storage.objects import claims
from checkpoint_io.storage.objects.buckets import MAX_OBJECT_BYTES, MAX_PARTS, Bucket
from checkpoint_io.storage.objects.commit import Janitor, ObjectStaging, ObjectTransaction
from sharding_policies.errors import printable
from sharding_policies.sizes import format_size

_MIB = 1 << 20
_PART_BYTES = 8 * _MIB  # S3 takes no part under 5 MiB but the last.
_SPARE_BYTES = 32 * _MIB  # What one part may take of the memory that is allowed beyond the budget.


def open_store(url: str, options: Mapping[str, Any]) -> ObjectStorage:
    """The store that a URL points into."""
    scheme, _, rest = url.partition("://")
    name = rest.partition("/")[0]
    if "@" in name or ":" in name:
        raise CheckpointError(
            f"Give credentials in storage_options, not in a {scheme}:// URL.", Fault.BAD_PATH
        )
    if not name or "?" in rest or "#" in rest:
        shown = printable(url.partition("?")[0])  # A query may be a signature.
        raise CheckpointError(
            f"{shown}: expected {scheme}://bucket/name, with no ? or #.", Fault.BAD_PATH
        )
    bucket: Bucket
    if scheme == "s3":
        from checkpoint_io.storage.objects.s3 import S3Bucket

        bucket = S3Bucket(name, options)
    else:
        from checkpoint_io.storage.objects.gcs import GcsBucket

        bucket = GcsBucket(name, options)
    return ObjectStorage(bucket, f"{scheme}://{name}/")


class ObjectStorage(Storage):
    """One bucket's objects, by their URLs."""

    read_threads = write_threads = 8
    read_bytes = 8 * _MIB
    copies = 3  # Ours, and the client's on its way to or from the socket.
    gap_bytes = 256 << 10
    verify_first = False

    def __init__(self, bucket: Bucket, root: str) -> None:
        self._bucket = bucket
        self._root = root

    def _key(self, path: str) -> str:
        return path[len(self._root) :]

    def _split(self, prefix: str) -> tuple[Janitor, str]:
        folder, slash, base = self._key(prefix).rpartition("/")
        return Janitor(
            self._bucket, folder + slash, lambda key: self.header(self._root + key)
        ), base

    def window_bytes(self, file_size: int, budget: int) -> int:
        part = _part_bytes(file_size)
        if file_size > MAX_OBJECT_BYTES:
            problem = f"an object can hold {format_size(MAX_OBJECT_BYTES)}"
        elif part * self.copies > budget + _SPARE_BYTES:
            problem = (
                f"its {MAX_PARTS:,} parts need a memory_budget of {format_size(part * self.copies)}"
            )
        else:
            return part
        raise OSError(errno.EFBIG, f"a file would take {format_size(file_size)}, but {problem}")

    def stamp(self, path: str) -> Stamp:
        found = self._bucket.stat(self._key(path))
        return Stamp(found.size, found.version, found.modified)

    def size(self, path: str) -> int:
        return self.stamp(path).size

    def _read_up_to(self, path: str, offset: int, size: int) -> bytes:
        try:
            return self._bucket.get(self._key(path), offset, offset + size) if size else b""
        except OSError as error:
            if error.errno != errno.ERANGE:
                raise
            return b""

    def read(self, path: str, offset: int, size: int) -> bytes:
        data = self._read_up_to(path, offset, size)
        if len(data) != size:
            raise EOFError(path)
        return data

    def read_into(self, path: str, offset: int, buffers: Sequence[Any]) -> None:
        data = np.frombuffer(self.read(path, offset, sum(map(len, buffers))), np.uint8)
        for buffer in buffers:
            np.frombuffer(buffer, np.uint8)[:], data = data[: len(buffer)], data[len(buffer) :]

    def header(self, prefix: str) -> entries.Header:
        # One request for a usual index, where reading its parts would take three.
        data = self._read_up_to(entries.index_path(prefix), 0, _MIB)
        if len(data) == _MIB:
            return super().header(prefix)
        return index_reader.parse_header(lambda at, size: data[at : at + size], len(data))

    def names(self, folder: str) -> list[str]:
        start = self._key(folder.rstrip("/") + "/")
        return [item.key[len(start) :] for item in self._bucket.listing(start)]

    def update(self, path: str, new_data: Callable[[], bytes], durable: bool) -> None:
        self._bucket.put(self._key(path), new_data())

    @shielded
    def delete(self, prefix: str) -> None:
        janitor, base = self._split(prefix)

        def remove_index() -> None:
            self._bucket.remove([entries.index_path(self._key(prefix))])

        counts = set(janitor.files(base).values())
        if not counts:
            remove_index()
        for count in counts:
            janitor.claim_and_clear(base, count, first=remove_index)

    def begin(self, prefix: str, num_shards: int, durable: bool) -> Transaction:
        return ObjectTransaction(*self._split(prefix), num_shards, _part_bytes)

    def join(self, prefix: str, token: str, durable: bool) -> Staging:
        (janitor, base), (count, owner) = self._split(prefix), token.split()
        key = claims.Claim(self._bucket, janitor.folder, base, int(count)).key
        if claims.holder(self._bucket, key).get("token") != owner:
            raise FileNotFoundError(errno.ENOENT, "the claim is not there", key)
        return ObjectStaging(self._bucket, self._key(prefix), int(count), _part_bytes)


def _part_bytes(file_size: int) -> int:
    return max(_PART_BYTES, -(-file_size // (MAX_PARTS * _MIB)) * _MIB)
