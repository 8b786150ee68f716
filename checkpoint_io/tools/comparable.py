"""Reads strings and variants of two checkpoints side by side, to tell which are equal."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from checkpoint_io.restore.filling import stream
from checkpoint_io.restore.reader import Reader
from checkpoint_io.restore.stored_source import StoredSource
from checkpoint_io.runtime.settings import Meter
from checkpoint_io.transfer.sources import objects
from checkpoint_io.transfer.targets import Match
from sharding_policies import geometry
from sharding_policies.geometry import Box

_LONG_BYTES = 1 << 20


def side_by_side(
    tensors: Sequence[tuple[Reader, Match]], limit: int, meter: Meter | None
) -> Iterator[tuple[Box, list[NDArray[Any]]]]:
    """The same box of each tensor, in row-major order. A long string comes as its digest."""
    sources = [StoredSource(reader, match) for reader, match in tensors]
    (reader, match), *others = tensors
    whole, first, long = match.box, 0, []
    if match.dtype.name == "string":
        long = np.flatnonzero(np.any([s.lengths > _LONG_BYTES for s in sources], axis=0)).tolist()
    for position in [*long, whole.size]:
        for region in geometry.runs(whole, first, position):
            for box, values in stream(reader, match, region, limit, meter):
                arrays = [values]
                for other, twin in others:
                    arrays.append(np.empty(box.shape, object))
                    other.read(twin.requests(box, arrays[-1]))
                yield box, arrays
        if position < whole.size:
            box, _ = geometry.run_at(whole, position, 1)
            yield box, [objects([_digest(source, box)], box.shape) for source in sources]
        first = position + 1


def _digest(source: StoredSource, element: Box) -> bytes:
    digest, length = hashlib.sha256(), int(source.lengths[element.start])
    for offset in range(0, length, _LONG_BYTES):
        part = np.empty(min(_LONG_BYTES, length - offset), np.uint8)
        source.read_excerpt(element, offset, part)
        digest.update(part.data)
    return digest.digest()
