"""The atomic commit on an object store: data under unused names, then one write of the index."""

from __future__ import annotations

import errno
from collections.abc import Callable
from typing import Any

from absl import logging

from checkpoint_io.bundle import entries
from checkpoint_io.errors import FormatError
from checkpoint_io.storage.base import IndexFor, ShardFile, Staging, Transaction
from checkpoint_io.storage.objects import claims
from checkpoint_io.storage.objects.buckets import Bucket, Listed
from checkpoint_io.storage.objects.claims import Claim
from sharding_policies import limits

_MOST_WRITERS = 64


class Janitor:
    """Removes the data files that no index points to. It takes a count's claim first."""

    def __init__(
        self, bucket: Bucket, folder: str, read_header: Callable[[str], entries.Header]
    ) -> None:
        self.bucket = bucket
        self.folder = folder
        self._read_header = read_header

    def live_count(self, base: str) -> int | None:
        """The shard count of the checkpoint at a prefix; 0 if it has none, None if unreadable."""
        try:
            return self._read_header(self.folder + base).num_shards
        except FileNotFoundError:
            return 0
        except FormatError:
            return None

    def files(self, base: str) -> dict[str, int]:
        """The keys of a prefix's data files, with the count in each."""
        prefix = self.folder + base
        return entries.data_files(
            [item.key for item in self.bucket.listing(f"{prefix}.data-")], prefix
        )

    def clear(self, base: str, count: int, abort: bool) -> None:
        """Clears a count whose claim the caller holds, unless the index points to it."""
        if abort:
            prefix = self.folder + base
            self.bucket.abort_uploads([entries.data_path(prefix, n, count) for n in range(count)])
        if self.live_count(base) not in (count, None):
            self.bucket.remove([key for key, its in self.files(base).items() if its == count])

    def claim_and_clear(
        self, base: str, count: int, first: Callable[[], None] | None = None
    ) -> None:
        """Clears a count, unless a live writer has it. The claim outlasts a failure, as a note."""
        claim = Claim(self.bucket, self.folder, base, count)
        taken = claim.acquire()
        if first is not None:
            first()
        if taken:
            self.clear(base, count, abort=False)
            self.bucket.remove([claim.key])

    def clear_dead(self, own: Claim) -> None:
        """Clears what dead writers left in the folder."""
        listed = self.bucket.listing(claims.claims_folder(self.folder))
        now = max((item.modified for item in listed), default=0)  # Our own claim is that fresh.
        for item in listed:
            named = claims.parse_claim(item.key)
            if not named or item.key == own.key or named[1] > limits.MAX_SHARDS + 1:
                continue
            if claims.is_dead(self.bucket, item, now):
                self._take_over(item, *named)

    def _take_over(self, dead: Listed, base: str, count: int) -> None:
        if not count:  # The guard below, of a writer that died while it held it.
            self.bucket.remove([dead.key])
            return
        # Of two writers that found it dead, the slower must not clear a new owner's files.
        guard = Claim(self.bucket, self.folder, f"{base}.{count}", 0)
        if guard.acquire():
            try:
                if self.bucket.stat(dead.key).version == dead.version:
                    self.clear(base, count, abort=True)
                    self.bucket.remove([dead.key])
            except FileNotFoundError:
                pass  # The other one has cleared it.
            finally:
                self.bucket.remove([guard.key])


class ObjectStaging(Staging):
    """Uploads data files straight to their final names."""

    def __init__(
        self, bucket: Bucket, prefix: str, count: int, part_bytes: Callable[[int], int]
    ) -> None:
        self._bucket = bucket
        self._prefix = prefix
        self._count = count
        self._part_bytes = part_bytes

    def create(self, shard: int, size: int) -> ShardFile:
        key, part_bytes = (
            entries.data_path(self._prefix, shard, self._count),
            self._part_bytes(size),
        )
        if size <= part_bytes:
            return _SingleUpload(self._bucket, key)
        return self._bucket.upload(key, size, part_bytes)

    def borrow(self, shard: int, path: str, size: int) -> OSError | None:
        key = entries.data_path(self._prefix, shard, self._count)
        try:
            self._bucket.copy(path.split("/", 3)[3], key, size)
        except OSError as error:
            # A copy that got no clear answer may yet land on top of what is written in its place.
            if error.errno == errno.EIO:
                raise
            self._bucket.abort_uploads([key])
            return error
        return None

    def withdraw(self, shard: int) -> None:
        """The upload replaces the copy."""


class _SingleUpload(ShardFile):
    def __init__(self, bucket: Bucket, key: str) -> None:
        self._bucket = bucket
        self._key = key

    def write(self, offset: int, data: Any) -> None:
        self._bucket.put(self._key, data.tobytes())

    def finish(self) -> None:
        """The one write has made the object."""

    def discard(self) -> None:
        """There is no upload to abort."""


class ObjectTransaction(Transaction):
    """Claims the lowest shard count that is neither live nor another writer's."""

    def __init__(
        self, janitor: Janitor, base: str, num_shards: int, part_bytes: Callable[[int], int]
    ) -> None:
        self._janitor, self._bucket, self._base = janitor, janitor.bucket, base
        self._prefix = janitor.folder + base
        self._claim = self._take_claim(num_shards)
        self._committed: bool | None = False  # None while the index may or may not have arrived.
        self._staging = ObjectStaging(self._bucket, self._prefix, self._claim.count, part_bytes)
        self._claim.keep_alive()
        try:
            janitor.clear_dead(self._claim)
        except OSError as error:
            logging.warning("Could not clear what an earlier save left: %r", error)
        except BaseException:
            self.close()
            raise

    def _take_claim(self, num_shards: int) -> Claim:
        folder = self._janitor.folder
        held = {item.key for item in self._bucket.listing(claims.claims_folder(folder))}
        for count in range(num_shards, min(num_shards + _MOST_WRITERS, limits.MAX_SHARDS + 2)):
            claim = Claim(self._bucket, folder, self._base, count)
            if claim.key in held or not claim.acquire():
                continue
            try:
                # Only now is it certain that nobody is committing under this count.
                live = self._janitor.live_count(self._base)
                unused = live != count and (
                    live is not None or count not in self._janitor.files(self._base).values()
                )
            except BaseException:
                self._bucket.remove([claim.key])
                raise
            if unused:
                return claim
            self._bucket.remove([claim.key])
        raise OSError(
            errno.EBUSY, f"too many unfinished saves are in {claims.claims_folder(folder)}"
        )

    @property
    def token(self) -> str:
        return f"{self._claim.count} {self._claim.token}"

    def create(self, shard: int, size: int) -> ShardFile:
        return self._staging.create(shard, size)

    def borrow(self, shard: int, path: str, size: int) -> OSError | None:
        return self._staging.borrow(shard, path, size)

    def withdraw(self, shard: int) -> None:
        self._staging.withdraw(shard)

    def commit(self, index_for: IndexFor) -> None:
        index = index_for(self._claim.count)
        self._claim.require_held()
        self._committed = None
        self._bucket.put(entries.index_path(self._prefix), index)
        self._committed = True

    def close(self) -> None:
        self._claim.stop_renewing()
        if self._committed is None:
            return  # The index may still arrive, so the files stay until the claim is dead.
        try:
            if self._committed:
                for count in set(self._janitor.files(self._base).values()) - {self._claim.count}:
                    self._janitor.claim_and_clear(self._base, count)
                # Another writer may have committed since, and left our files to us.
                self._janitor.clear(self._base, self._claim.count, abort=False)
            elif self._claim.is_held():
                self._janitor.clear(self._base, self._claim.count, abort=True)
            else:
                return
            self._bucket.remove([self._claim.key])
        except OSError as error:
            logging.warning(
                "Could not tidy up after saving %r; a later save will: %r", self._prefix, error
            )
