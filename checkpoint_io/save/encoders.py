"""Turns a box of a source into the bytes of an entry, any range at a time."""

from __future__ import annotations

import abc
import bisect
import threading

import numpy as np

from checkpoint_io.bundle import strings, variants
from checkpoint_io.restore.stored_source import StoredSource
from checkpoint_io.runtime.parallel import Bytes, Scratch
from checkpoint_io.transfer.downloads import BoxStream
from checkpoint_io.transfer.sources import Source
from sharding_policies import dtypes, geometry
from sharding_policies.geometry import Box


class Encoder(abc.ABC):
    """The bytes of one entry.

    The checksum of strings and variants is not that of their bytes: it is `head_crc`, continued
    over the bytes after the first `head_bytes`.
    """

    head_bytes = 0
    head_crc = 0

    @abc.abstractmethod
    def fill(self, out: Bytes, offset: int) -> None:
        """Copies the bytes from `offset` on into `out`. Several threads may call it at once."""

    def peek(self, offset: int, size: int, scratch: Scratch) -> Bytes:
        """A range of the bytes: a view if memory holds them as they are stored, or else a copy."""
        out = scratch.take(size)
        self.fill(out, offset)
        return out


def encoder_for(source: Source, box: Box, stream: BoxStream | None = None) -> Encoder:
    """The encoder for the source's dtype, or for the box's stream from a device."""
    if stream is not None:
        return _FromDevice(stream)
    if source.info.dtype == "variant" and isinstance(source, StoredSource) and source.crc:
        return _StoredVariants(source, source.crc)
    kind = {"string": _Strings, "variant": _Variants}.get(source.info.dtype, _Numbers)
    return kind(source, box)


class _Numbers(Encoder):
    def __init__(self, source: Source, box: Box) -> None:
        self._source = source
        self._box = box
        self._dtype = dtypes.BY_NAME[source.info.dtype].numpy
        self._flat = None
        if source.is_view:
            array = source.read(box)
            if array.flags.c_contiguous and array.dtype == self._dtype:
                self._flat = array.reshape(-1).view(np.uint8)

    def fill(self, out: Bytes, offset: int) -> None:
        if self._flat is not None:
            out[:] = self._flat[offset : offset + out.size]
            return
        elements, first = out.view(self._dtype), offset // self._dtype.itemsize
        for run in geometry.runs(self._box, first, first + elements.size):
            elements[: run.size].reshape(run.shape)[...] = self._source.read(run)
            elements = elements[run.size :]

    def peek(self, offset: int, size: int, scratch: Scratch) -> Bytes:
        if self._flat is None:
            return super().peek(offset, size, scratch)
        return self._flat[offset : offset + size]


class _FromDevice(Encoder):
    def __init__(self, stream: BoxStream) -> None:
        self._stream = stream

    def fill(self, out: Bytes, offset: int) -> None:
        self._stream.fill(out, offset)


class _Variants(Encoder):
    def __init__(self, source: Source, box: Box) -> None:
        self._data, self.head_crc = variants.encode(source.read(box).flat)
        self.head_bytes = len(self._data)

    def fill(self, out: Bytes, offset: int) -> None:
        out[:] = np.frombuffer(self._data, np.uint8, out.size, offset)


class _StoredVariants(Encoder):
    def __init__(self, source: StoredSource, crc: int) -> None:
        self._source = source
        self.head_bytes, self.head_crc = source.info.nbytes, crc

    def fill(self, out: Bytes, offset: int) -> None:
        self._source.read_excerpt(self._source.info.box, offset, out)


class _Strings(Encoder):
    def __init__(self, source: Source, box: Box) -> None:
        self._source = source
        self._box = box
        lengths = source.lengths[geometry.index_in(box, source.info.box)]
        self._head, framing = strings.encode_head(lengths)
        self.head_bytes, self.head_crc = framing.nbytes, framing.crc
        # The entry is the head and then batches of strings. `_ends` has the end of each.
        self._batches = list(framing.batches(0, box.size, strings.MAX_COPIED))
        self._ends = [framing.nbytes + int(framing.starts[last]) for _, last in self._batches]
        self._ends.insert(0, framing.nbytes)
        self._long = {n for n, batch in enumerate(self._batches, 1) if framing.is_long(*batch)}
        self._lock = threading.Lock()
        self._cached = (0, self._head)  # So that a huge string is fetched once, not once a window.

    def fill(self, out: Bytes, offset: int) -> None:
        with self._lock:
            while out.size:
                number = bisect.bisect_right(self._ends, offset)
                left = self._ends[number] - offset
                count = min(left, out.size)
                if number in self._long and isinstance(self._source, StoredSource):
                    element, _ = geometry.run_at(self._box, self._batches[number - 1][0], 1)
                    self._source.read_excerpt(element, offset - self._ends[number - 1], out[:count])
                else:
                    data = self._segment(number)
                    out[:count] = np.frombuffer(data, np.uint8, count, len(data) - left)
                out, offset = out[count:], offset + count

    def _segment(self, number: int) -> bytes:
        if not number:
            return self._head
        if self._cached[0] != number:
            runs = geometry.runs(self._box, *self._batches[number - 1])
            data = b"".join(map(self._source.read_joined, runs))
            if len(data) != self._ends[number] - self._ends[number - 1]:
                raise RuntimeError(
                    f"The strings of {self._source.info.key!r} changed while saving."
                )
            self._cached = (number, data)
        return self._cached[1]
