"""Some bytes of a stored file as a file of their own, for libraries that read file objects."""

from __future__ import annotations

import dataclasses
import io
from typing import IO, Any

from checkpoint_io.storage import Location, scheme_of


@dataclasses.dataclass(frozen=True)
class Span:
    """A range of a file, in any storage."""

    place: Location
    start: int
    size: int

    @classmethod
    def whole(cls, place: Location) -> Span:
        """All of a file."""
        return cls(place, 0, place.storage.size(place.path))

    def open(self) -> IO[bytes]:
        """A file object. Requests to an object store are slow, so it reads further ahead there."""
        return io.BufferedReader(_Stream(self), 1 << (18 if scheme_of(self.place.path) else 14))


class _Stream(io.RawIOBase):
    def __init__(self, span: Span) -> None:
        self._span, self._position = span, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max((0, self._position, self._span.size)[whence] + offset, 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        span = self._span
        view = memoryview(buffer).cast("B")[: max(span.size - self._position, 0)]
        if len(view):
            span.place.storage.read_into(span.place.path, span.start + self._position, [view])
        self._position += len(view)
        return len(view)
