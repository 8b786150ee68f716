"""Removes the data files that no index refers to, always under the claim on their names."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable

from checkpoint_io.bundle import entries
from checkpoint_io.errors import FormatError
from checkpoint_io.storage.objects import claims
from checkpoint_io.storage.objects.buckets import ABSENT, Bucket, ObjectInfo
from checkpoint_io.storage.objects.claims import Claim
from sharding_policies import limits


class Cleaner:
    """Lists and removes the data files and claims in one folder of a bucket."""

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

    def files(self, base: str) -> dict[int, dict[str, str]]:
        """The keys and versions of a prefix's data files, grouped by the count in their names."""
        prefix = self.folder + base
        versions = {item.key: item.version for item in self.bucket.listing(f"{prefix}.data-")}
        found: dict[int, dict[str, str]] = {}
        for key, count in entries.data_files(list(versions), prefix).items():
            found.setdefault(count, {})[key] = versions[key]
        return found

    def listed_claims(self) -> list[ObjectInfo]:
        """The claims in the folder."""
        return self.bucket.listing(claims.claims_folder(self.folder))

    def clear(self, claim: Claim, abort: bool = False, touched: Iterable[str] = ()) -> None:
        """Removes a claim's files unless the index points to them, and then releases it."""
        prefix = self.folder + claim.base
        if abort:
            keys = [entries.data_path(prefix, n, claim.count) for n in range(claim.files)]
            self.bucket.abort_uploads(keys)
        unreferenced: dict[str, str] = {}
        if self.live_count(claim.base) not in (claim.count, None):
            unreferenced = self.files(claim.base).get(claim.count, {})
            if unreferenced and not claim.is_held():
                return
            self.bucket.remove(unreferenced)
        claim.release([*unreferenced, *touched])

    def clear_counts(self, base: str, counts: Iterable[int], index: str = ABSENT) -> None:
        """Removes the index of version `index`, if given, then the files of unclaimed `counts`.

        The claims are taken first and survive a failure, so a later save finishes the work.
        """
        key = entries.index_path(self.folder + base)
        candidates = [Claim(self.bucket, self.folder, base, count) for count in counts]
        held = {item.key for item in self.listed_claims()} if candidates else set()
        with contextlib.ExitStack() as stack:
            for claim in candidates:
                stack.callback(claim.end)
            taken = [claim for claim in candidates if claim.key not in held and claim.acquire()]
            if index != ABSENT:
                self.bucket.remove({key: index})
            for claim in taken:
                self.clear(claim, touched=[key] if index != ABSENT else [])

    def clear_dead(self, own: Claim) -> None:
        """Removes the files, uploads and claims that dead writers left in the folder."""
        listed = self.listed_claims()
        now = max((item.modified for item in listed), default=0)  # `own` was just written.
        for item in listed:
            named = claims.parse_claim(item.key)
            if not named or item.key == own.key or named[1] > limits.MAX_SHARDS + 1:
                continue
            (base, count), holder = named, claims.read_holder(self.bucket, item.key)
            if holder is None and self.bucket.version(item.key) == ABSENT:
                continue
            if claims.is_dead(self.bucket, now - item.modified, holder, self.folder + base):
                files = (
                    count if holder is None or holder.files is None else min(holder.files, count)
                )
                claim = Claim(self.bucket, self.folder, base, count, files)
                try:
                    # This fails if the writer has resumed, or if another save was quicker.
                    if claim.acquire(expected=item.version):
                        self.clear(claim, abort=True)
                finally:
                    claim.end()
