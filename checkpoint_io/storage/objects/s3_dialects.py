"""The features that each S3 endpoint and bucket has been found not to support."""

from __future__ import annotations

import errno
import functools
from collections.abc import Callable
from typing import TypeVar

from sharding_policies import log

Result = TypeVar("Result")

PUT_IF_NONE_MATCH, PUT_IF_MATCH = "put_object IfNoneMatch", "put_object IfMatch"

_WRITES = (
    "s3://%s has no conditional writes. Saves stay atomic, but do not let two writers share a "
    "prefix, and prefer a new prefix for each save: a write that arrives late can undo a newer one."
)
REPEATED_DELETE = (
    "A checkpoint's delete in s3://%s had to be sent again. If the store ignores conditions on "
    "deletes, as MinIO does, do not save to that prefix for 15 minutes."
)


class Dialect:
    """A bucket's unsupported features. Warns once of each guarantee that their absence weakens."""

    def __init__(self, bucket: str) -> None:
        self._bucket = bucket
        # AWS gives this ending to the names of directory buckets, and to no others.
        self.unsupported = {"any prefix"} if bucket.endswith("--x-s3") else set()
        self.is_probed = False  # Whether it is known if the store ignores conditions.
        self._warnings = dict.fromkeys((_WRITES, REPEATED_DELETE), True)

    def choose(
        self, feature: str, using: Callable[[], Result], without: Callable[[], Result]
    ) -> Result:
        """Calls `using`, or calls `without` if the store does not support `feature`."""
        if feature in self.unsupported:
            return without()
        try:
            return using()
        except OSError as error:
            if error.errno != errno.ENOTSUP:
                raise
        result = without()  # If this fails too, the feature was not the cause.
        self.mark_unsupported(feature)
        return result

    def mark_unsupported(self, feature: str) -> None:
        """Records that the store does not support a feature."""
        self.unsupported.add(feature)
        log.info("s3://%s does not support this: %s.", self._bucket, feature)
        if feature in (PUT_IF_NONE_MATCH, PUT_IF_MATCH):
            self.warn(_WRITES)

    def warn(self, message: str) -> None:
        """Logs a warning about the bucket, once."""
        if self._warnings.pop(message, False):
            log.warning(message, self._bucket)


@functools.cache
def dialect_of(endpoint: str, bucket: str) -> Dialect:
    """The `Dialect` of a bucket, shared within the process."""
    return Dialect(bucket)
