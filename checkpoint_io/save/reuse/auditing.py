"""Reads blocks of the base's files, so that damage is not handed on for ever."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from checkpoint_io.bundle import checksums, digests
from checkpoint_io.bundle.checksums import BLOCK_BYTES
from checkpoint_io.bundle.digests import ByteRange, Sums
from checkpoint_io.bundle.entries import StoredPiece
from checkpoint_io.runtime.parallel import Bytes, Scratch, run_jobs
from checkpoint_io.save.reuse.bases import Base
from sharding_policies import log

# Every block of a reused file is checked once in this many saves.
ROUND = 32

_Block = tuple[StoredPiece, ByteRange]


class Audit:
    """The checks of one save.

    Attributes:
        damaged: The files that have failed one.
        turns: For each file, the share of it that this save checks, from 1 to `ROUND`.
        ends: For each piece, the sums of the parts of its blocks at which it is cut anew.
    """

    def __init__(self, base: Base, beat: Callable[[], None]) -> None:
        self._base, self._beat = base, beat
        self._whole: set[StoredPiece] = set()  # Those that have been read to the last byte.
        self.damaged: set[int] = set()
        self.ends: dict[StoredPiece, dict[ByteRange, Sums]] = {}
        self.turns: dict[int, int] = {}
        lineage, blocks = base.reader.header.lineage, 0
        for shard, stamp in sorted(base.stamps.items()):
            # Files start at different turns, so that small ones are not all due at once.
            self.turns[shard] = ((lineage.turn(shard) if lineage else 0) or blocks) % ROUND + 1
            blocks += -(-stamp.size // BLOCK_BYTES)

    def add_digests(self, pieces: Iterable[StoredPiece]) -> None:
        """Works out the digests of the pieces of numbers that a full save left without."""
        bare = [piece for piece in pieces if not piece.digests]
        found: dict[_Block, bytes] = {}

        def take(piece: StoredPiece, block: ByteRange, data: Bytes) -> bool:
            before, after = digests.crcs_at(piece, block[0])
            found[piece, block] = digests.digest(data)
            return checksums.crc(data, before) == after

        self._read([(piece, block) for piece in bare for block in digests.blocks_of(piece)], take)
        for piece in bare:
            if piece.shard not in self.damaged:
                piece.digests = b"".join(found[piece, block] for block in digests.blocks_of(piece))
                self._whole.add(piece)

    def check_share(self, pieces: Iterable[StoredPiece]) -> None:
        """Checks the blocks that are due in this save."""
        due: list[_Block] = []
        for piece in pieces:
            if piece not in self._whole:
                # A file that is newer than its index was copied, written to, or found damaged.
                touched = self._base.stamps[piece.shard].modified > self._base.modified
                turn = self.turns[piece.shard]
                due += [
                    (piece, block)
                    for block in digests.blocks_of(piece)
                    if touched or not (block[0] // BLOCK_BYTES + turn) % ROUND
                ]
        self._read(due, _is_sound)

    def sum_ends(self, kept: Iterable[tuple[StoredPiece, ByteRange]]) -> None:
        """Checks the blocks in which some ranges begin or end, and fills in `ends`."""
        wanted: dict[_Block, list[ByteRange]] = {}
        for piece, span in kept:
            self.ends.setdefault(piece, {})
            for end in digests.cut_blocks(piece, span):
                wanted.setdefault((piece, digests.block_at(piece, end[0])), []).append(end)

        def take(piece: StoredPiece, block: ByteRange, data: Bytes) -> bool:
            for start, stop in wanted[piece, block]:
                part = data[start - block[0] : stop - block[0]]
                self.ends[piece][start, stop] = Sums(checksums.crc(part), digests.digest(part))
            return _is_sound(piece, block, data)

        self._read(wanted, take)

    def _read(
        self, blocks: Iterable[_Block], take: Callable[[StoredPiece, ByteRange, Bytes], bool]
    ) -> None:
        """Hands each block to `take`, which says whether it is sound. Small pieces share a read."""
        reader, groups = self._base.reader, dict[tuple[int, int], list[_Block]]()
        storage = reader.location.storage
        for piece, block in blocks:
            groups.setdefault((piece.shard, block[0] // BLOCK_BYTES), []).append((piece, block))

        def read(group: Sequence[_Block], scratch: Scratch) -> None:
            shard = group[0][0].shard
            if shard in self.damaged:
                return
            start, stop = min(b[0] for _, b in group), max(b[1] for _, b in group)
            try:
                data = storage.read_from_storage(
                    reader.data_path(shard), start, stop - start, scratch
                )
            except (OSError, EOFError) as error:
                self._condemn(shard, f"cannot be read ({error!r})")
                return
            if not all(take(p, b, data[b[0] - start : b[1] - start]) for p, b in group):
                self._condemn(shard, f"is damaged between bytes {start:,} and {stop:,}")
            self._beat()

        each = BLOCK_BYTES * storage.copies
        with reader.settings.budget.workers(storage.read_threads, each) as workers:
            run_jobs(groups.values(), read, workers)

    def _condemn(self, shard: int, problem: str) -> None:
        self.damaged.add(shard)
        log.warning(
            "%s %s. Its values are written again from memory, but the earlier checkpoints that "
            "share the file stay as they are.",
            *(self._base.reader.data_path(shard), problem),
        )


def _is_sound(piece: StoredPiece, block: ByteRange, data: Bytes) -> bool:
    return digests.digest(data) == digests.digest_at(piece, block[0])
