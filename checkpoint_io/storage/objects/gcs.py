"""Google Cloud Storage, through gcsfs."""

from __future__ import annotations

import contextlib
import datetime
import errno
from collections.abc import Mapping, Sequence
from typing import Any

from fsspec.asyn import sync

from checkpoint_io.storage.base import ShardFile
from checkpoint_io.storage.objects.buckets import (
    UNSUPPORTED,
    Bucket,
    Listed,
    NoSuchBucketError,
    import_client,
)

_COMPOSE_MOST = 32
_DELETE_BATCH = 100
_CODES = {401: errno.EACCES, 403: errno.EACCES, 416: errno.ERANGE}
_CODES |= dict.fromkeys(UNSUPPORTED, errno.ENOTSUP)


class GcsBucket(Bucket):
    """A bucket on GCS. It uploads a file's parts as objects, and then composes them."""

    def __init__(self, name: str, options: Mapping[str, Any]) -> None:
        super().__init__(name, options)
        # The class that the package exports also opens gRPC channels, whatever the endpoint.
        client = import_client("gcsfs.core", "gcs").GCSFileSystem
        with self._requesting():
            self._fs = client(**{**options, "use_listings_cache": False})

    def _errno(self, error: Exception) -> int:
        if isinstance(error, FileNotFoundError | FileExistsError):
            return errno.ENOENT if isinstance(error, FileNotFoundError) else errno.EEXIST
        if str(error).startswith("Forbidden"):
            return errno.EACCES
        return _CODES.get(getattr(error, "code", 0), errno.EIO)

    def stat(self, key: str) -> Listed:
        with self._requesting():
            return _listed(self._fs.call("GET", "b/{}/o/{}", self.name, key, json_out=True))

    def get(self, key: str, start: int, stop: int) -> bytes:
        with self._requesting():
            data: bytes = self._fs.cat_file(f"{self.name}/{key}", start=start, end=stop)
        return data

    def put(self, key: str, data: Any, exclusive: bool = False) -> None:
        with self._requesting():
            self._fs.pipe_file(
                f"{self.name}/{key}", data, mode="create" if exclusive else "overwrite"
            )

    def copy(self, source: str, key: str, size: int) -> None:
        names, more = (self.name, source, self.name, key), dict[str, str]()
        while True:  # The service copies a large object over several requests.
            with self._requesting():
                answer = self._fs.call(
                    "POST", "b/{}/o/{}/rewriteTo/b/{}/o/{}", *names, json={}, json_out=True, **more
                )
            if answer["done"]:
                return
            more["rewriteToken"] = answer["rewriteToken"]

    def listing(self, prefix: str, delimiter: str | None = "/") -> list[Listed]:
        found: list[Listed] = []
        query = {"prefix": prefix or None, "delimiter": delimiter, "pageToken": None}
        while True:
            try:
                with self._requesting():
                    page = self._fs.call("GET", "b/{}/o", self.name, json_out=True, **query)
            except FileNotFoundError:
                raise NoSuchBucketError(self.name) from None
            found += map(_listed, page.get("items", ()))
            if not page.get("nextPageToken"):
                return found
            query["pageToken"] = page["nextPageToken"]

    def remove(self, keys: Sequence[str]) -> None:
        for first in range(0, len(keys), _DELETE_BATCH):
            batch = keys[first : first + _DELETE_BATCH]
            with self._requesting():
                # Not `rm`, which takes brackets and stars in a name for a pattern.
                results = sync(
                    self._fs.loop,
                    self._fs._rm_files,  # noqa: SLF001
                    [f"{self.name}/{k}" for k in batch],
                )
            if any(isinstance(result, Exception) for result in results):
                for key in batch:  # A batch does not tell "gone already" from a refusal.
                    with contextlib.suppress(FileNotFoundError), self._requesting():
                        self._fs.call("DELETE", "b/{}/o/{}", self.name, key)

    def compose(self, key: str, parts: Sequence[str]) -> None:
        """Joins objects into one."""
        with self._requesting():
            self._fs.merge(f"{self.name}/{key}", [f"{self.name}/{part}" for part in parts])

    def upload(self, key: str, size: int, part_bytes: int) -> ShardFile:
        return _CompositeUpload(self, key, size, part_bytes)

    def abort_uploads(self, keys: Sequence[str]) -> None:
        if keys:
            stems = {_part_key(key, "") for key in keys}
            found = self.listing(_part_key(keys[0], "").rpartition(".data-")[0], delimiter=None)
            self.remove([item.key for item in found if item.key.rpartition("/")[0] + "/" in stems])


def _listed(item: Mapping[str, Any]) -> Listed:
    when = datetime.datetime.fromisoformat(item["updated"].replace("Z", "+00:00"))
    version = f"{item.get('generation')}-{item.get('crc32c')}"
    return Listed(item["name"], int(item["size"]), version, when.timestamp())


def _part_key(key: str, part: str) -> str:
    folder, slash, name = key.rpartition("/")
    return f"{folder}{slash}.shardwright/parts/{name}/{part}"


class _CompositeUpload(ShardFile):
    def __init__(self, bucket: GcsBucket, key: str, size: int, part_bytes: int) -> None:
        self._bucket = bucket
        self._key = key
        self._offsets = range(0, size, part_bytes)

    def write(self, offset: int, data: Any) -> None:
        self._bucket.put(_part_key(self._key, str(offset)), data.tobytes())

    def finish(self) -> None:
        level = [_part_key(self._key, str(offset)) for offset in self._offsets]
        spent = list(level)
        # A tree and not a running append, so that a repeated request does no harm.
        while len(level) > _COMPOSE_MOST:
            groups = [level[at : at + _COMPOSE_MOST] for at in range(0, len(level), _COMPOSE_MOST)]
            level = [f"{group[0]}_" for group in groups]
            for joined, group in zip(level, groups, strict=True):
                self._bucket.compose(joined, group)
            spent += level
        self._bucket.compose(self._key, level)
        self._bucket.remove(spent)

    def discard(self) -> None:
        """The transaction removes the parts of all its uploads."""
