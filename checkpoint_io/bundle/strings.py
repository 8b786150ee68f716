"""String entries: varint lengths, a checksum of the lengths, then the bytes end to end."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from checkpoint_io.bundle import checksums, varints
from checkpoint_io.bundle.table import ReadAt
from checkpoint_io.errors import FormatError
from sharding_policies import geometry
from sharding_policies.geometry import Box

# Strings are read and measured in batches.
_BATCH_ELEMENTS = 1 << 17
_BATCH_BYTES = 1 << 20
# Copies to or from a tensor use smaller batches. TensorFlow would copy a larger one on several
# threads, whose heaps cannot reuse the old strings' memory, and a restore would cost a second copy.
MAX_COPIED = 1 << 13


@dataclasses.dataclass(frozen=True)
class Packed:
    """An array of strings, stored as ranges of one buffer and not as Python objects."""

    data: bytes
    starts: NDArray[np.int64]
    stops: NDArray[np.int64]

    def cut(self, first: int, run: Box, box: Box) -> Packed:
        """Selects `box` from a vector that holds the elements of `run` from position `first` on."""
        starts, stops = (
            edges[first : first + run.size].reshape(run.shape)[geometry.index_in(box, run)]
            for edges in (self.starts, self.stops)
        )
        return Packed(self.data, starts, stops)

    def elements(self) -> list[bytes]:
        """The strings in row-major order."""
        ranges = zip(self.starts.ravel().tolist(), self.stops.ravel().tolist(), strict=True)
        return [self.data[start:stop] for start, stop in ranges]


@dataclasses.dataclass(frozen=True)
class Framing:
    """The decoded head of a string entry."""

    nbytes: int  # Where the strings begin.
    crc: int  # The entry's checksum so far.
    starts: NDArray[np.int64]  # Each string's offset after the head, and then the end.

    def batches(
        self, first: int, last: int, most: int = _BATCH_ELEMENTS
    ) -> Iterator[tuple[int, int]]:
        """Splits a range of elements into ranges of bounded size."""
        while first < last:
            fits = int(np.searchsorted(self.starts, self.starts[first] + _BATCH_BYTES, "right")) - 1
            stop = min(max(fits, first + 1), first + most, last)
            yield first, stop
            first = stop

    def is_long(self, first: int, last: int) -> bool:
        """Whether a batch is a single string that exceeds the batch size."""
        return int(self.starts[last] - self.starts[first]) > _BATCH_BYTES

    def packed(self, data: bytes, first: int, last: int) -> Packed:
        """The elements `first` to `last`, given just their bytes."""
        edges = self.starts[first : last + 1] - self.starts[first]
        return Packed(data, edges[:-1], edges[1:])


def encode_head(lengths: NDArray[Any]) -> tuple[bytes, Framing]:
    """The bytes that come before strings of these lengths."""
    lengths = lengths.reshape(-1)
    parts, crc = [], 0
    for first in range(0, lengths.size, _BATCH_ELEMENTS):
        batch = lengths[first : first + _BATCH_ELEMENTS]
        parts.append(varints.encode_many(batch))
        crc = _crc_of_lengths(batch, crc)
    parts.append(checksums.mask(crc).to_bytes(4, "little"))
    head = b"".join(parts)
    starts = np.zeros(lengths.size + 1, np.int64)
    starts[1:] = lengths
    return head, Framing(len(head), checksums.crc(parts[-1], crc), np.cumsum(starts, out=starts))


def decode_head(read: ReadAt, size: int, count: int) -> Framing:
    """Reads the head of an entry of `size` bytes that holds `count` strings."""
    starts = np.zeros(count + 1, np.int64)
    done = position = crc = total = 0
    while done < count:
        # A length takes at least a byte, so this reads little more than the head.
        chunk = min(count - done + 8, _BATCH_BYTES // 4, size - position)
        lengths, used = varints.decode_many(read(position, chunk), count - done)
        total += int(lengths.sum()) if lengths.max() < 1 << 44 else size
        starts[done + 1 : done + 1 + lengths.size] = lengths
        done, position, crc = done + lengths.size, position + used, _crc_of_lengths(lengths, crc)
    if size == count == 0:
        return Framing(0, 0, starts)
    if position + 4 + total != size:
        raise FormatError("the string lengths do not add up")
    stored = read(position, 4)
    if int.from_bytes(stored, "little") != checksums.mask(crc):
        raise FormatError("checksum mismatch")
    return Framing(position + 4, checksums.crc(stored, crc), np.cumsum(starts, out=starts))


def crc_of_range(read: ReadAt, start: int, stop: int, crc: int) -> int:
    """Continues the checksum `crc` over a range of any size, reading it in batches."""
    for at in range(start, stop, _BATCH_BYTES):
        crc = checksums.crc(read(at, min(_BATCH_BYTES, stop - at)), crc)
    return crc


def _crc_of_lengths(lengths: NDArray[Any], crc: int) -> int:
    """Continues a checksum over lengths, each as four bytes, or as eight if it is too large."""
    if int(lengths.max()) < 1 << 32:
        return checksums.crc(lengths.astype("<u4").tobytes(), crc)
    wide = (n.to_bytes(8 if n >> 32 else 4, "little") for n in lengths.tolist())
    return checksums.crc(b"".join(wide), crc)
