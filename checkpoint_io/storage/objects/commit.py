"""The atomic commit on an object store: data under unused names, then one write of the index."""

from __future__ import annotations

import errno
from collections.abc import Callable
from typing import Any

from checkpoint_io.bundle import entries
from checkpoint_io.storage.base import IndexFor, ShardFile, Staging, Transaction
from checkpoint_io.storage.objects import claims
from checkpoint_io.storage.objects.buckets import Bucket, Guard, check_stored
from checkpoint_io.storage.objects.claims import Claim
from checkpoint_io.storage.objects.cleaner import Cleaner
from sharding_policies import limits, log

_MAX_WRITERS = 64
_MAX_COUNT = limits.MAX_SHARDS + 1


class ObjectStaging(Staging):
    """Uploads data files straight to their final names, under a claim with this count and token."""

    def __init__(
        self, cleaner: Cleaner, base: str, count: int, token: str, part_bytes: Callable[[int], int]
    ) -> None:
        self._bucket = cleaner.bucket
        self._prefix = cleaner.folder + base
        self._count = count
        self._part_bytes = part_bytes
        self._claim_key, self._token = claims.claim_key(cleaner.folder, base, count), token

    def _guard(self, version: str) -> None:
        claims.require_held(self._bucket, self._claim_key, self._token)

    def create(self, shard: int, size: int) -> ShardFile:
        key = entries.data_path(self._prefix, shard, self._count)
        if size <= self._part_bytes(size):
            return _SingleUpload(self._bucket, key, size, self._guard)
        return self._bucket.upload(key, size, self._part_bytes(size), self._guard)

    def borrow(self, shard: int, path: str, size: int) -> OSError | None:
        key = entries.data_path(self._prefix, shard, self._count)
        try:
            self._bucket.copy(self._bucket.key_of(path), key, size, self._guard)
        except OSError as error:
            # A copy without a clear response may still overwrite the file written in its place.
            if error.errno in (errno.EIO, errno.EBUSY):
                raise
            self._bucket.abort_uploads([key])
            return error
        return None

    def withdraw(self, shard: int) -> None:
        """The upload replaces the copy."""


class _SingleUpload(ShardFile):
    """A file small enough to upload in one request."""

    def __init__(self, bucket: Bucket, key: str, size: int, guard: Guard) -> None:
        self._bucket, self._key, self._size, self._guard = bucket, key, size, guard

    def write(self, offset: int, data: Any) -> None:
        self._bucket.overwrite(self._key, data.tobytes(), self._guard)

    def finish(self) -> None:
        check_stored(self._key, "size", self._bucket.stat(self._key).size, self._size)

    def discard(self) -> None:
        """There is no upload to abort."""


class ObjectTransaction(ObjectStaging, Transaction):
    """Claims a shard count above the live one, so that no name is used again for a long time.

    A late write or delete for an earlier checkpoint then cannot hit this checkpoint's files.
    """

    def __init__(
        self, cleaner: Cleaner, base: str, num_shards: int, part_bytes: Callable[[int], int]
    ) -> None:
        self._cleaner, self._base = cleaner, base
        self._index = entries.index_path(cleaner.folder + base)
        self._claim = self._take_claim(num_shards)
        self._committed: bool | None = False  # None while the index may or may not have arrived.
        super().__init__(cleaner, base, self._claim.count, self._claim.token, part_bytes)
        self._claim.keep_alive()
        try:
            cleaner.clear_dead(self._claim)
        except OSError as error:
            log.warning("Could not clear what an earlier save left: %r", error)
        except BaseException:
            self.close()
            raise

    def _take_claim(self, num_shards: int) -> Claim:
        cleaner = self._cleaner
        held = {item.key for item in cleaner.listed_claims()}
        first = max(num_shards, (cleaner.live_count(self._base) or 0) + 1)
        if first + _MAX_WRITERS > _MAX_COUNT:
            first = num_shards
        for count in range(first, _MAX_COUNT + 1):
            claim = Claim(cleaner.bucket, cleaner.folder, self._base, count, num_shards)
            if claim.key in held:
                continue
            try:
                if claim.acquire():
                    if self._is_unused(count):
                        return claim
                    claim.release()
            except BaseException:
                claim.end()
                raise
            claim.end()
            if count > first + len(held) + _MAX_WRITERS:
                break
        folder = claims.claims_folder(cleaner.folder)
        raise OSError(errno.EBUSY, f"too many unfinished saves are in {folder}")

    def _is_unused(self, count: int) -> bool:
        """Whether no checkpoint uses `count`. The answer is certain only under its claim."""
        live = self._cleaner.live_count(self._base)
        return live != count and (live is not None or count not in self._cleaner.files(self._base))

    @property
    def token(self) -> str:
        return f"{self._claim.count} {self._claim.token}"

    def commit(self, index_for: IndexFor) -> None:
        index = index_for(self._claim.count)

        def record_replaced(version: str) -> None:
            self._claim.renew(replaces=version)

        record_replaced(expected := self._bucket.version(self._index))
        self._committed = None
        self._bucket.overwrite(self._index, index, record_replaced, expected)
        self._committed = True

    def close(self) -> None:
        cleaner, claim = self._cleaner, self._claim
        try:
            if self._committed:
                cleaner.clear_counts(self._base, cleaner.files(self._base).keys() - {claim.count})
                # Another writer may have committed since, and left our files to us.
                cleaner.clear(claim, touched=[self._index])
            # If the index may still arrive, the files stay until the claim is dead.
            elif self._committed is not None and claim.is_held():
                cleaner.clear(claim, abort=True)
        except OSError as error:
            log.warning(
                "Could not clean up after saving %r; a later save will: %r", self._prefix, error
            )
        finally:
            claim.end()
