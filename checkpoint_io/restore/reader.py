"""Reads boxes of a checkpoint's tensors into arrays, checking every byte on the way."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NoReturn

from checkpoint_io.bundle import entries, index_reader
from checkpoint_io.bundle.checksums import BLOCK_BYTES
from checkpoint_io.bundle.entries import StoredPiece, StoredTensor
from checkpoint_io.errors import (
    CheckpointError,
    CorruptCheckpointError,
    Fault,
    FormatError,
    explained,
)
from checkpoint_io.restore.fetching import VANISHED, Fetcher, ReadFailure
from checkpoint_io.restore.ranges import Destination, PieceRead, StringSink, chunks_of, merge
from checkpoint_io.runtime.parallel import Bytes, run_jobs
from checkpoint_io.runtime.settings import Meter, Settings
from checkpoint_io.storage import Location, damage_notes
from checkpoint_io.storage.base import Stamp
from checkpoint_io.transfer.targets import Request
from sharding_policies import geometry
from sharding_policies.cover import find_cover_fault
from sharding_policies.errors import listing, printable
from sharding_policies.geometry import Box, BoxIndex
from sharding_policies.tensors import Piece

_REMEDY = "Restore an older checkpoint."
_MISSING, _SHORT = "the file is missing", "it ends at byte"
# How the problems begin that are those of a file, and so of many tensors at once.
FILE_PROBLEMS = (_MISSING, _SHORT, VANISHED)


@dataclasses.dataclass(frozen=True)
class Damage:
    """Elements that cannot be read.

    Attributes:
        file: The damaged file.
        key: The tensor, or "" if the index itself cannot be read.
        box: The part of the tensor that is affected.
        problem: What is wrong, such as "checksum mismatch".
    """

    file: str
    key: str
    box: Box
    problem: str

    def __str__(self) -> str:
        where = f" in {Piece(self.key, self.box)}" if self.key else ""
        return f"{printable(self.file)} is damaged: {self.problem}{where}"


OnDamage = Callable[[Damage, Fault], None]
# Finds the label of each key that has one.
Namer = Callable[["BundleReader"], Mapping[str, entries.Label]]


class BundleReader:
    """One checkpoint, as its index described it when it was opened. It holds no file open."""

    def __init__(self, location: Location, settings: Settings, namer: Namer | None = None) -> None:
        self._namer = namer
        self.location = location
        self.settings = settings
        self._storage, self.prefix = location.storage, location.path
        self._index_path = entries.index_path(self.prefix)
        with explained("read", self._index_path):
            self._stamp, index = self._read_index()
        self.header, self.tensors = index.header, index.tensors
        self._stamps: dict[int, Stamp | None] = {}  # As last seen, by shard; None if missing.
        self._box_indexes: dict[str, BoxIndex] = {}
        self._fetcher = Fetcher(self._storage, self.data_path)

    def _read_index(self) -> tuple[Hashable, entries.Index]:
        path, storage = self._index_path, self._storage
        try:
            while True:
                stamp = storage.stamp(path)
                index_reader.check_size(stamp.size)
                try:
                    data = storage.read(path, 0, stamp.size) if stamp.size else b""
                    return stamp, index_reader.parse_index(data)
                except (FormatError, EOFError):
                    if storage.stamp(path) == stamp:  # Otherwise a save has just replaced it.
                        raise
        except (FileNotFoundError, NotADirectoryError):
            raise CheckpointError(self._not_found(), Fault.MISSING) from None
        except index_reader.UnsupportedError as error:
            raise CheckpointError(f"Cannot read {path}: {error}.") from None
        except (FormatError, EOFError) as error:
            message = f"{path} is damaged: {error}. {_REMEDY}"
            raise CorruptCheckpointError(message) from error

    def _not_found(self) -> str:
        match = entries.DATA_FILE.fullmatch(self.prefix)
        meant = match["prefix"] if match else self.prefix.removesuffix(".index")
        hint = f" Pass the prefix, {meant}." if meant != self.prefix else ""
        folder, name = os.path.split(self._index_path)
        with contextlib.suppress(NotADirectoryError):  # This also reports a missing bucket.
            near = sorted(n[:-6] for n in self._storage.names(folder) if n.endswith(".index"))
            hint = hint or (f" The folder has {listing(near)}." if near else "")
        return f"There is no checkpoint at {self.prefix}: {name} does not exist.{hint}"

    def attach_names(self) -> None:
        """Labels the tensors, which takes reading the object graph, unless that has been done."""
        namer, self._namer = self._namer, None
        for key, label in (namer(self) if namer else {}).items():
            if key in self.tensors:
                self.tensors[key].label = label

    def data_path(self, shard: int) -> str:
        """The name of a data file."""
        return entries.data_path(self.prefix, shard, self.header.num_shards)

    def is_current(self) -> bool:
        """Whether the prefix still holds the checkpoint that was opened."""
        with explained("read", self._index_path):
            try:
                return self._storage.stamp(self._index_path) == self._stamp
            except FileNotFoundError:
                return False

    def check(self, requests: Iterable[Request]) -> None:
        """Checks that the files are there and long enough. Call it before allocating."""
        self._resolve(requests, self.refuse)

    def read(
        self,
        requests: Iterable[Request],
        meter: Meter | None = None,
        on_damage: OnDamage | None = None,
        threads: int | None = None,
        repeats: int | None = None,
    ) -> None:
        """Fills each request's array, casting to its dtype. Damage raises, or goes to a handler.

        `repeats` is how many more passes over these bytes follow, if that is known. Only then may
        they be read past the page cache.
        """
        report = on_damage or self.refuse
        self._fetch(self._resolve(requests, report), meter, report, threads, repeats)

    def read_strings(self, key: str, box: Box, sink: StringSink, meter: Meter) -> None:
        """Hands a box of strings to `sink` in batches, on this thread.

        A piece has one checksum, so damage may show only after its batches have been handed over.
        """
        needs = self._resolve([Request(key, box)], self.refuse)
        for need in needs:
            need.sink = sink
        self._fetch(needs, meter, self.refuse, threads=1)

    def read_excerpt(self, key: str, box: Box, offset: int, out: Bytes) -> None:
        """Fills `out` from an offset in one string, or in the entry of one variant piece."""
        (need,) = self._resolve([Request(key, box)], self.refuse)
        need.excerpt = offset, out
        need.trusted = self._fetcher.trusts(need)
        self._fetch([need], None, self.refuse, threads=1)

    def crosses(self, tensor: StoredTensor, boxes: Iterable[Box]) -> bool:
        """Whether some box and some stored piece share elements that lie apart in either."""
        return any(
            last - first != part.size
            for box in boxes
            for piece, part in self.pieces_under(tensor, box)
            if part.size and piece.box != box
            for first, last in (geometry.flat_span(part, box), geometry.flat_span(part, piece.box))
        )

    def _fetch(
        self,
        needs: Sequence[PieceRead],
        meter: Meter | None,
        report: OnDamage,
        threads: int | None,
        repeats: int | None = None,
    ) -> None:
        storage, fetcher = self._storage, self._fetcher

        def on_failure(failure: ReadFailure) -> None:
            file = self.data_path(failure.read.piece.shard)
            report(
                Damage(file, failure.read.tensor.key, failure.box, failure.problem), failure.fault
            )

        budget = self.settings.budget
        each = budget.total // (2 * storage.read_threads * storage.copies)  # Half is for staging.
        read_bytes = max(min(storage.read_bytes, each) // BLOCK_BYTES, 1) * BLOCK_BYTES
        chunks = (chunk for need in needs for chunk in chunks_of(need, read_bytes))
        admitted = budget.workers(threads or storage.read_threads, read_bytes * storage.copies)
        with explained("read", self.prefix), admitted as workers:
            run_jobs(
                merge(chunks, read_bytes, storage.gap_bytes),
                lambda group, scratch: fetcher.fetch(group, scratch, on_failure, meter, repeats),
                workers,
            )
        for need in needs:
            fetcher.check_whole_piece(need, on_failure)
        changed = self._changed_under([n for n in needs if n.trusted or not n.piece.has_crc])
        for need in changed:
            if not need.piece.has_crc:
                path = self.data_path(need.piece.shard)
                raise CheckpointError(f"{path} changed while it was being read. Try again.")
        if changed:
            self._fetch(changed, None, report, threads)

    def _changed_under(self, unchecked: Sequence[PieceRead]) -> list[PieceRead]:
        """Those reads whose file has changed, as reads that take nothing on trust."""
        self._measure({need.piece.shard for need in unchecked})
        now = [(need, self._stamps[need.piece.shard]) for need in unchecked]
        return [
            dataclasses.replace(need, version=stamp, trusted=False)
            for need, stamp in now
            if stamp != need.version
        ]

    def stored_bytes(self, key: str, box: Box) -> int:
        """About how many bytes on disk a box takes."""
        tensor = self.tensors[key]
        if tensor.dtype.itemsize:
            return box.size * tensor.dtype.itemsize
        return sum(
            p.size * part.size // max(p.box.size, 1) for p, part in self.pieces_under(tensor, box)
        )

    def _resolve(self, requests: Iterable[Request], report: OnDamage) -> list[PieceRead]:
        """Finds the pieces under each request, in file order, and reports those not there."""
        needs = self._needs(requests, report)
        self._measure({piece.shard for piece in needs} - self._stamps.keys())
        present = []
        for piece, need in needs.items():
            need.version = file = self._stamps[piece.shard]
            if file is not None and file.size >= piece.offset + piece.size:
                need.trusted = self._fetcher.trusts(need)
                present.append(need)
                continue
            problem, kind = f"{_MISSING}, and with it the values", Fault.MISSING
            if file is not None:
                problem, kind = f"{_SHORT} {file.size:,}, cutting off values", Fault.SHORT
            report(Damage(self.data_path(piece.shard), need.tensor.key, piece.box, problem), kind)
        return sorted(present, key=lambda need: (need.piece.shard, need.piece.offset))

    def _needs(self, requests: Iterable[Request], report: OnDamage) -> dict[StoredPiece, PieceRead]:
        needs: dict[StoredPiece, PieceRead] = {}
        for key, box, out in requests:
            tensor = self.tensors[key]
            under = self.pieces_under(tensor, box)
            is_one_piece = len(under) == 1 and under[0][1] is box
            if not is_one_piece and (fault := find_cover_fault(box, [part for _, part in under])):
                problem = "overlapping slices" if fault.repeated else "no slice holds the elements"
                report(Damage(self._index_path, key, fault.box, problem), Fault.DAMAGED)
            for piece, part in under:
                if piece not in needs:
                    needs[piece] = PieceRead(tensor, piece, [])
                view = out if out is None or part is box else out[geometry.index_in(part, box)]
                needs[piece].destinations.append(Destination(part, view))
        return needs

    def pieces_under(self, tensor: StoredTensor, box: Box) -> Sequence[tuple[StoredPiece, Box]]:
        """The stored pieces that meet a box, each with the part that it holds."""
        pieces = tensor.pieces
        if len(pieces) == 1 and (pieces[0].box is box or pieces[0].box == box):
            return [(pieces[0], box)] if pieces[0].size else []
        if tensor.key not in self._box_indexes:
            self._box_indexes[tensor.key] = BoxIndex([piece.box for piece in pieces])
        return [(pieces[i], part) for i, part in self._box_indexes[tensor.key].overlapping(box)]

    def _measure(self, shards: set[int]) -> None:
        def measure(shard: int, _: object) -> None:
            try:
                self._stamps[shard] = self._storage.stamp(self.data_path(shard))
            except FileNotFoundError:
                self._stamps[shard] = None

        with explained("read", self.prefix):
            run_jobs(shards, measure, self._storage.read_threads)

    def refuse(self, damage: Damage, fault: Fault) -> NoReturn:
        """Raises the error for some damage."""
        if not self.is_current():
            raise CheckpointError(
                f"{self.prefix} was replaced or deleted while it was being read. Open it again.",
                fault,
            )
        damage_notes.record(self.location.storage, self.prefix)
        raise CorruptCheckpointError(f"{damage}. {_REMEDY}", fault)
