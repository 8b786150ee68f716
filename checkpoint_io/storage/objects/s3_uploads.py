"""A multipart upload to S3, from memory or from another object."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from checkpoint_io.storage.base import ShardFile
from checkpoint_io.storage.objects.buckets import Guard, check_stored

if TYPE_CHECKING:
    from checkpoint_io.storage.objects.s3 import S3Bucket

_MARK = "shardwright-upload"


class MultipartUpload(ShardFile):
    """An upload in parts. The service checks each part's checksum, and its ETag at the end."""

    def __init__(
        self, bucket: S3Bucket, key: str, size: int, part_bytes: int, guard: Guard
    ) -> None:
        self._bucket, self._key, self._size, self._guard = bucket, key, size, guard
        self._part_bytes = part_bytes
        self._parts: dict[int, dict[str, Any]] = {}
        # If the response with the ETag is lost, this mark identifies the object as ours. The ETag
        # cannot be computed instead, since a directory bucket's ETags are random.
        self._mark = secrets.token_hex(8)
        metadata = {**bucket.extra.get("Metadata", {}), _MARK: self._mark}
        answer = bucket.call("create_multipart_upload", Key=key, Metadata=metadata)
        self._id = answer["UploadId"]
        if len(answer["Tries"]) > 1:  # A try whose response was lost began an upload too.
            bucket.abort_uploads([key], keep=self._id)

    def write(self, offset: int, data: Any) -> None:
        answer = self._send("upload_part", offset, Body=data.tobytes())
        self._record_part(offset, answer, answer["Tries"][-1] if answer["Tries"] else {})

    def copy(self, source: str, start: int) -> None:
        """Fills one part from the same range of another object."""
        origin = {"Bucket": self._bucket.name, "Key": source}
        stop = min(start + self._part_bytes, self._size)
        # S3 takes no range of a source that is under 5 MB.
        span = {"CopySourceRange": f"bytes={start}-{stop - 1}"} if stop - start < self._size else {}
        answer = self._send("upload_part_copy", start, CopySource=origin, **span)
        self._record_part(start, answer["CopyPartResult"], {})

    def _send(self, method: str, offset: int, **arguments: Any) -> Any:
        number = offset // self._part_bytes + 1
        return self._bucket.call(
            method, Key=self._key, UploadId=self._id, PartNumber=number, **arguments
        )

    def _record_part(self, offset: int, answer: Mapping[str, Any], sent: Mapping[str, Any]) -> None:
        part = {"PartNumber": offset // self._part_bytes + 1, "ETag": answer["ETag"]}
        if algorithm := self._bucket.extra.get("ChecksumAlgorithm", "").upper():
            value = answer.get(f"Checksum{algorithm}") or sent.get(f"x-amz-checksum-{algorithm}")
            if value:
                part[f"Checksum{algorithm}"] = value.decode() if isinstance(value, bytes) else value
        self._parts[offset] = part

    def finish(self) -> None:
        etag = self._bucket.replace(self._key, self._complete, self._own_etag, self._guard)
        stored = self._bucket.stat(self._key)
        check_stored(self._key, "size", stored.size, self._size)
        check_stored(self._key, "ETag", stored.version.strip('"'), etag.strip('"'))

    def _complete(self, expected: str) -> str:
        parts = [part for _, part in sorted(self._parts.items())]
        upload = {"UploadId": self._id, "MultipartUpload": {"Parts": parts}}
        try:
            answer = self._bucket.write("complete_multipart_upload", self._key, expected, **upload)
        except FileNotFoundError:
            # The upload is gone: either a first try has completed it, or someone has aborted it.
            with contextlib.suppress(FileNotFoundError):
                if etag := self._own_etag():
                    return etag
            raise
        return str(answer["ETag"])

    def _own_etag(self) -> str | None:
        head = self._bucket.call("head_object", Key=self._key)
        marks = {name.lower(): value for name, value in head.get("Metadata", {}).items()}
        return str(head["ETag"]) if marks.get(_MARK) == self._mark else None

    def discard(self) -> None:
        """The transaction aborts all its uploads, including any whose id never arrived."""
