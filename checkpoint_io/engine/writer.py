"""Streams pieces into data files: many threads, one window of a file each at a time."""

from __future__ import annotations

import collections
import dataclasses
import struct
import threading
from collections.abc import Iterator, Mapping, Sequence

from checkpoint_io.bundle import checksums
from checkpoint_io.bundle.checksums import BLOCK_BYTES
from checkpoint_io.bundle.entries import StoredPiece
from checkpoint_io.engine.encoders import Encoder, encoder_for
from checkpoint_io.engine.parallel import Bytes, CrowdLock, Scratch, run_jobs
from checkpoint_io.engine.settings import Meter, Settings
from checkpoint_io.engine.sources import Source
from checkpoint_io.storage.base import ShardFile, Staging, Storage
from sharding_policies import dtypes
from sharding_policies.tensors import piece_bytes
from sharding_policies.validation import Cut

# Each of them is an open file.
_MOST_UNFINISHED = 16


@dataclasses.dataclass(slots=True)
class _Entry:
    """A piece on its way into a file."""

    tensor: int
    stored: StoredPiece
    windows_left: int = 0
    encoder: Encoder | None = None
    # The offset, length and checksum of each block's share of it, as they come in.
    sums: list[tuple[int, int, int]] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(slots=True)
class _File:
    shard: int
    size: int
    entries: list[_Entry]
    window: int
    windows_left: int = 0
    handle: ShardFile | None = None
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)

    def finish(self) -> None:
        if self.handle is not None:
            self.handle.finish()
            self.handle = None


_Window = tuple[_File, int, list[_Entry]]


def write_shards(
    storage: Storage,
    staging: Staging,
    shards: Mapping[int, Sequence[Cut]],
    sources: Mapping[int, Source] | Sequence[Source],
    settings: Settings,
) -> list[tuple[int, StoredPiece]]:
    """Writes the numbered shards. Returns each piece with the position of its source."""
    files = [_arrange(shard, cuts, sources, storage, settings) for shard, cuts in shards.items()]
    writer = _Writer(staging, sources, files, settings)
    # A source that is not a view makes up to two more copies of a window on its way.
    widest = max((min(file.window, file.size) for file in files), default=0)
    views = all(sources[entry.tensor].is_view for file in files for entry in file.entries)
    copies = storage.copies + (0 if views else 2)
    try:
        windows = (window for file in files for window in _windows(file))
        run_jobs(windows, writer.write, settings.threads(storage.write_threads, widest * copies))
        run_jobs(writer.unfinished, lambda file, _: file.finish(), storage.write_threads)
    except BaseException:
        for file in files:
            if file.handle is not None:
                file.handle.discard()
        raise
    return [(entry.tensor, entry.stored) for file in files for entry in file.entries]


def _arrange(
    shard: int,
    cuts: Sequence[Cut],
    sources: Mapping[int, Source] | Sequence[Source],
    storage: Storage,
    settings: Settings,
) -> _File:
    """Gives each piece its offset. Widest types first aligns every element without padding."""
    entries, offset = [], 0
    for tensor, box in sorted(
        cuts, key=lambda c: -dtypes.BY_NAME[sources[c[0]].info.dtype].itemsize
    ):
        source = sources[tensor]
        stored = StoredPiece(box, shard, offset, piece_bytes(source.info, box), crc=0)
        if source.dashed and box == source.info.box:
            stored.dashed = source.dashed
        entries.append(_Entry(tensor, stored))
        offset += stored.size
    window = storage.window_bytes(offset, settings.budget)
    return _File(shard, offset, entries, window, windows_left=max(-(-offset // window), 1))


def _windows(file: _File) -> Iterator[_Window]:
    members: list[list[_Entry]] = [[] for _ in range(file.windows_left)]
    for entry in file.entries:
        if size := entry.stored.size:
            first = entry.stored.offset // file.window
            last = (entry.stored.offset + size - 1) // file.window
            entry.windows_left = last - first + 1
            for number in range(first, last + 1):
                members[number].append(entry)
    for number, entries in enumerate(members):
        yield file, number * file.window, entries


class _Writer:
    def __init__(
        self,
        staging: Staging,
        sources: Mapping[int, Source] | Sequence[Source],
        files: Sequence[_File],
        settings: Settings,
    ) -> None:
        self.unfinished: list[_File] = []
        self._staging = staging
        self._crowd = CrowdLock()
        self._sources = sources
        self._meter = Meter(settings.progress, sum(file.size for file in files))
        self._lock = threading.Lock()
        self._pieces_left = collections.Counter(
            entry.tensor for file in files for entry in file.entries if entry.stored.size
        )

    def write(self, window: _Window, scratch: Scratch) -> None:
        file, start, entries = window
        with file.lock:
            handle = file.handle = file.handle or self._staging.create(file.shard, file.size)
        buffer = scratch.take(min(file.window, file.size - start))
        # Sources that are not views may wait for a device or a server, which threads can share.
        with self._crowd.guard(sum(self._sources[entry.tensor].is_view for entry in entries)):
            for entry in entries:
                self._fill(entry, file, buffer, start)
        handle.write(start, buffer)
        with file.lock:
            file.windows_left -= 1
            last = not file.windows_left
        if last:
            with self._lock:
                late = handle.finishes_late and len(self.unfinished) < _MOST_UNFINISHED
                if late:
                    self.unfinished.append(file)
            if not late:
                file.finish()
        self._meter.add(buffer.size)

    def _fill(self, entry: _Entry, file: _File, buffer: Bytes, start: int) -> None:
        stored, source = entry.stored, self._sources[entry.tensor]
        with file.lock:
            encoder = entry.encoder = entry.encoder or encoder_for(source, stored.box)
        low, high = max(stored.offset, start), min(stored.offset + stored.size, start + buffer.size)
        encoder.fill(buffer[low - start : high - start], low - stored.offset)
        # Summing the copy, not the source, keeps the file sound if the source is being changed.
        low = max(low, stored.offset + encoder.head_bytes)
        while low < high:
            stop = min(low - low % BLOCK_BYTES + BLOCK_BYTES, high)
            entry.sums.append((low, stop - low, checksums.crc(buffer[low - start : stop - start])))
            low = stop
        with self._lock:
            entry.windows_left -= 1
            if entry.windows_left:
                return
            self._pieces_left[entry.tensor] -= 1
            if not self._pieces_left[entry.tensor]:
                source.release()
        _seal(entry, encoder)


def _seal(entry: _Entry, encoder: Encoder) -> None:
    """Joins an entry's checksums once all its bytes are in."""
    crc, running = encoder.head_crc, []
    for _, length, part in sorted(entry.sums):
        crc = checksums.join(crc, part, length)
        running.append(crc)
    entry.stored.crc = crc
    if len(running) > 1 and not encoder.head_bytes:
        entry.stored.block_bytes = BLOCK_BYTES
        entry.stored.block_crcs = struct.pack(f"<{len(running) - 1}I", *running[:-1])
    entry.encoder, entry.sums = None, []
