"""Amazon S3 and compatible stores, through s3fs."""

from __future__ import annotations

import errno
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from checkpoint_io.runtime.parallel import run_jobs
from checkpoint_io.storage.base import ShardFile
from checkpoint_io.storage.objects.buckets import (
    MAX_PARTS,
    UNSUPPORTED,
    Bucket,
    Listed,
    import_client,
)

_DELETE_BATCH = 1000
_COPY_PART_BYTES = 256 << 20  # One request copies 5 GiB at most, and several at once are faster.
_COPY_THREADS = 4
_CODES = {
    "NoSuchBucket": errno.ENXIO,
    "NoSuchKey": errno.ENOENT,
    "NoSuchUpload": errno.ENOENT,
    "404": errno.ENOENT,
    "PreconditionFailed": errno.EEXIST,
    "ConditionalRequestConflict": errno.EEXIST,
    "InvalidRange": errno.ERANGE,
}


class S3Bucket(Bucket):
    """A bucket on S3."""

    def __init__(self, name: str, options: Mapping[str, Any]) -> None:
        super().__init__(name, options)
        config = {"max_pool_connections": 32, **options.get("config_kwargs", {})}
        client = import_client("s3fs", "s3").S3FileSystem
        with self._requesting():
            self._fs = client(**{**options, "config_kwargs": config, "use_listings_cache": False})

    def _errno(self, error: Exception) -> int:
        response = getattr(error.__cause__, "response", None) or {}
        if code := _CODES.get(response.get("Error", {}).get("Code")):
            return code
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        if status in UNSUPPORTED:
            return errno.ENOTSUP
        denied = status in (401, 403)
        return errno.EACCES if denied or "Credential" in type(error).__name__ else errno.EIO

    def call(self, method: str, **arguments: Any) -> Any:
        """One request, with the user's `s3_additional_kwargs`, such as for encryption."""
        with self._requesting():
            return self._fs.call_s3(method, Bucket=self.name, **self._fs.req_kw, **arguments)

    def stat(self, key: str) -> Listed:
        head = self.call("head_object", Key=key)
        return Listed(key, head["ContentLength"], head["ETag"], head["LastModified"].timestamp())

    def get(self, key: str, start: int, stop: int) -> bytes:
        with self._requesting():
            data: bytes = self._fs.cat_file(f"{self.name}/{key}", start=start, end=stop)
        return data

    def put(self, key: str, data: bytes, exclusive: bool = False) -> None:
        self.call("put_object", Key=key, Body=data, **({"IfNoneMatch": "*"} if exclusive else {}))

    def copy(self, source: str, key: str, size: int) -> None:
        origin = {"Bucket": self.name, "Key": source}
        if size <= _COPY_PART_BYTES:
            self.call("copy_object", Key=key, CopySource=origin)
            return
        step = max(_COPY_PART_BYTES, -(-size // MAX_PARTS))
        upload = _MultipartUpload(self, key, step)
        spans = ((start, min(start + step, size)) for start in range(0, size, step))
        run_jobs(spans, lambda span, _: upload.copy(origin, *span), _COPY_THREADS)
        upload.finish()

    def listing(self, prefix: str) -> list[Listed]:
        found: list[Listed] = []
        more: dict[str, str] = {}
        while True:
            page = self.call("list_objects_v2", Prefix=prefix, Delimiter="/", **more)
            for item in page.get("Contents", ()):
                when = item["LastModified"].timestamp()
                found.append(Listed(item["Key"], item["Size"], item["ETag"], when))
            if not page.get("IsTruncated"):
                return found
            more = {"ContinuationToken": page["NextContinuationToken"]}

    def remove(self, keys: Sequence[str]) -> None:
        for first in range(0, len(keys), _DELETE_BATCH):
            batch = [{"Key": key} for key in keys[first : first + _DELETE_BATCH]]
            answer = self.call("delete_objects", Delete={"Objects": batch, "Quiet": True})
            # The request succeeds even if every deletion in it fails.
            for failure in answer.get("Errors", ()):
                raise OSError(errno.EIO, f"{failure['Key']} was not deleted ({failure['Code']})")

    def upload(self, key: str, size: int, part_bytes: int) -> ShardFile:
        return _MultipartUpload(self, key, part_bytes)

    def abort_uploads(self, keys: Sequence[str], keep: str = "") -> None:
        for key in keys:  # One by one, since MinIO lists uploads only by their whole key.
            for upload_id in set(self._uploads(key)) - {keep}:
                self.call("abort_multipart_upload", Key=key, UploadId=upload_id)

    def _uploads(self, key: str) -> Iterator[str]:
        for upload in self.call("list_multipart_uploads", Prefix=key).get("Uploads", ()):
            if upload["Key"] == key:
                yield upload["UploadId"]


class _MultipartUpload(ShardFile):
    def __init__(self, bucket: S3Bucket, key: str, part_bytes: int) -> None:
        self._bucket = bucket
        self._part_bytes = part_bytes
        self._key = key
        answer = bucket.call("create_multipart_upload", Key=key)
        self._id = answer["UploadId"]
        if answer["ResponseMetadata"].get("RetryAttempts"):  # A lost answer began one as well.
            bucket.abort_uploads([key], keep=self._id)
        self._parts: dict[int, str] = {}

    def write(self, offset: int, data: Any) -> None:
        number = offset // self._part_bytes + 1
        answer = self._call("upload_part", PartNumber=number, Body=data.tobytes())
        self._parts[number] = answer["ETag"]

    def copy(self, origin: Mapping[str, str], start: int, stop: int) -> None:
        """Fills one part from the same range of another object."""
        number, span = start // self._part_bytes + 1, f"bytes={start}-{stop - 1}"
        answer = self._call(
            "upload_part_copy", PartNumber=number, CopySource=origin, CopySourceRange=span
        )
        self._parts[number] = answer["CopyPartResult"]["ETag"]

    def finish(self) -> None:
        parts = [{"PartNumber": n, "ETag": tag} for n, tag in sorted(self._parts.items())]
        try:
            self._call("complete_multipart_upload", MultipartUpload={"Parts": parts})
        except FileNotFoundError:
            # If the first answer was lost, the retry finds the upload gone and the object there.
            self._bucket.stat(self._key)

    def discard(self) -> None:
        """The transaction aborts all its uploads, also those whose id never arrived."""

    def _call(self, method: str, **arguments: Any) -> Any:
        return self._bucket.call(method, Key=self._key, UploadId=self._id, **arguments)
