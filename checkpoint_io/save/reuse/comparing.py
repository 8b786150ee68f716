"""Finds which stored blocks differ from the values in memory."""

from __future__ import annotations

import os
import random
from collections.abc import Callable, Iterator, Mapping

from checkpoint_io.bundle import digests
from checkpoint_io.bundle.checksums import BLOCK_BYTES
from checkpoint_io.bundle.entries import StoredPiece
from checkpoint_io.runtime.budget import Budget
from checkpoint_io.runtime.parallel import Scratch
from checkpoint_io.save.encoders import Encoder, encoder_for
from checkpoint_io.transfer.downloads import BoxStream, Downloads, StreamRange
from checkpoint_io.transfer.sources import Source

_STEP = 4 * BLOCK_BYTES
_MOST_THREADS = 16
_SAMPLES = 32
_SMALLEST_SAMPLED = 64 << 20

_Range = tuple[StoredPiece, Encoder, int, int]


def seems_all_new(sources: Mapping[StoredPiece, Source]) -> bool:
    """Whether every block of a sample has changed, so that comparing the rest would not pay."""
    pieces = list(sources)
    if sum(piece.size for piece in pieces) < _SMALLEST_SAMPLED:
        return False
    # The sample differs from one base to the next, but a dry run and its save agree.
    rng, scratch = random.Random(b"".join(piece.digests for piece in pieces)), Scratch()
    encoders: dict[StoredPiece, Encoder] = {}
    for piece in rng.choices(pieces, [piece.size for piece in pieces], k=_SAMPLES):
        if piece not in encoders:
            encoders[piece] = encoder_for(sources[piece], piece.box)
        block = digests.block_at(piece, piece.offset + rng.randrange(piece.size))
        if not _differing((piece, encoders[piece], *block), scratch):
            return False
    return True


def changed_blocks(
    sources: Mapping[StoredPiece, Source], budget: Budget, heartbeat: Callable[[], None]
) -> dict[StoredPiece, set[int]]:
    """For each stored piece, the numbers of the file's blocks that differ from its source."""
    changed: dict[StoredPiece, set[int]] = {piece: set() for piece in sources}

    def compare(batch: list[_Range], scratch: Scratch) -> None:
        for part in batch:
            changed[part[0]].update(_differing(part, scratch))
        heartbeat()

    downloads = Downloads([(source, piece.box) for piece, source in sources.items()], budget)
    streams = dict(zip(sources, downloads.streams, strict=True))

    def ranges(batch: list[_Range]) -> Iterator[StreamRange]:
        for piece, _, start, stop in batch:
            if stream := streams[piece]:
                yield stream, start - piece.offset, stop - piece.offset

    # A source that is not a view makes up to two more copies on its way.
    views = all(source.is_view for source in sources.values())
    threads = min(max(os.cpu_count() or 1, 2), _MOST_THREADS)
    downloads.run(_batches(sources, streams), ranges, compare, threads, _STEP * (1 if views else 3))
    return changed


def _batches(
    sources: Mapping[StoredPiece, Source], streams: Mapping[StoredPiece, BoxStream | None]
) -> Iterator[list[_Range]]:
    batch: list[_Range] = []
    held = 0
    for piece, source in sources.items():
        encoder = encoder_for(source, piece.box, streams[piece])
        start, end = piece.offset, piece.offset + piece.size
        while start < end:
            stop = min(start - start % BLOCK_BYTES + _STEP, end)
            batch.append((piece, encoder, start, stop))
            held, start = held + stop - start, stop
            if held >= _STEP:
                yield batch
                batch, held = [], 0
    yield batch


def _differing(part: _Range, scratch: Scratch) -> list[int]:
    piece, encoder, start, stop = part
    data = encoder.peek(start - piece.offset, stop - start, scratch)
    return [
        low // BLOCK_BYTES
        for low, high in digests.blocks(start, stop)
        if digests.digest(data[low - start : high - start]) != digests.digest_at(piece, low)
    ]
