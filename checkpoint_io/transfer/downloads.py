"""The pipeline from devices to the host: copies run ahead of the threads that use the bytes."""

from __future__ import annotations

import bisect
import collections
import dataclasses
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from checkpoint_io.runtime.budget import Budget
from checkpoint_io.runtime.parallel import Bytes, Scratch, run_jobs
from checkpoint_io.transfer.links import Link, Tile
from checkpoint_io.transfer.sources import TILE_BYTES, DeviceSource, Source, fetch
from sharding_policies import dtypes, geometry
from sharding_policies.geometry import Box

Job = TypeVar("Job")

_LEAST_PREFETCH, _MOST_PREFETCH_ON_HEAP = 8 << 20, 32 << 20
_BATCH_BYTES, _BATCH_TILES = 1 << 20, 256
_MOST_THREADS = 16


@dataclasses.dataclass(slots=True, eq=False)
class _TileBytes:
    """The bytes of a box that come from one tile."""

    source: Source | None  # Until it is fetched, so that a written buffer can be freed.
    tile: Tile
    cost: int  # The host memory that it takes until it is used up.
    unused: int  # The bytes that have not been copied out yet.
    batch: _Batch | None = None
    data: Bytes | None = None


@dataclasses.dataclass(slots=True, eq=False)
class _Batch:
    """Tiles that are copied from a device together."""

    parts: list[_TileBytes] = dataclasses.field(default_factory=list)
    cost: int = 0
    is_claimed: bool = False


class BoxStream:
    """The bytes of a box on a device. Each byte must be read exactly once."""

    def __init__(self, downloads: Downloads, parts: Sequence[_TileBytes]) -> None:
        self._downloads = downloads
        self._parts = parts
        self._starts = list(itertools.accumulate((p.unused for p in parts), initial=0))

    def overlapping(self, low: int, high: int) -> Iterator[tuple[_TileBytes, int, int]]:
        """The tiles that overlap a range of bytes, each with its start and stop."""
        first = max(bisect.bisect_right(self._starts, low) - 1, 0)
        for n in range(first, min(bisect.bisect_left(self._starts, high), len(self._parts))):
            yield self._parts[n], self._starts[n], self._starts[n + 1]

    def fill(self, out: Bytes, offset: int) -> None:
        """Copies the bytes from `offset` on into `out`, waiting for them if need be."""
        for part, start, stop in self.overlapping(offset, offset + out.size):
            low, high = max(start, offset), min(stop, offset + out.size)
            data = self._downloads.wait_for(part)
            out[low - offset : high - offset] = data[low - start : high - start]
            del data
            self._downloads.mark_used(part, high - low)


# A stream, and a range of its bytes, which may reach past either end.
StreamRange = tuple[BoxStream, int, int]


class Downloads:
    """Prefetches boxes from devices. `streams` has None for a box that no accelerator holds.

    Up to half the budget is prefetched. A thread that needs an unclaimed tile fetches it at once,
    so no worker waits for memory that another must free. `_lock` guards the queue, the claims
    and the count of bytes held.
    """

    def __init__(self, boxes: Sequence[tuple[Source, Box]], budget: Budget) -> None:
        self._budget = budget
        links = {each.link for source, _ in boxes for each in source.on_devices()}
        self._devices = len(links)
        self._prefetch_bytes = max(budget.total // 2, _LEAST_PREFETCH)
        if any(link.is_heap for link in links):
            self._prefetch_bytes = min(self._prefetch_bytes, _MOST_PREFETCH_ON_HEAP)
        large, middle, _ = TILE_BYTES
        self._lanes = max(min(self._devices, self._prefetch_bytes // (8 * middle)), 1)
        self._tile_bytes = large if self._prefetch_bytes // self._lanes >= 8 * large else middle
        self.streams = [self._stream(source, box) for source, box in boxes]
        self._queue: collections.deque[_Batch] = collections.deque()
        self._held = 0
        self._failure: BaseException | None = None
        self._lock = threading.Lock()
        self._fetched = threading.Condition(self._lock)
        self._freed = threading.Condition(self._lock)

    def _stream(self, source: Source, box: Box) -> BoxStream | None:
        blocks = source.on_devices()
        if not blocks or not box.size:
            return None
        width = dtypes.BY_NAME[source.info.dtype].itemsize
        if geometry.contains(blocks[0].info.box, box):
            source, tiles = blocks[0], blocks[0].tiles(box, self._tile_bytes)
        else:  # The source joins blocks, which it does as it is read.
            runs = geometry.runs(box, 0, box.size, self._tile_bytes // width)
            tiles = (Tile(run, run) for run in runs)
        return BoxStream(
            self, [_TileBytes(source, t, t.box.size * width, t.used.size * width) for t in tiles]
        )

    def run(
        self,
        jobs: Iterable[Job],
        ranges: Callable[[Job], Iterable[StreamRange]],
        work: Callable[[Job, Scratch], None],
        most_threads: int,
        bytes_each: int,
        series: Callable[[Job], int] = id,
    ) -> None:
        """Runs jobs on as many threads as the budget admits, while others prefetch their `ranges`.

        Jobs are interleaved to keep all devices busy. Neighbours of one `series` stay in order.
        """
        if self._devices:
            jobs = _interleaved(list(jobs), self._lanes, series)
            self._queue.extend(_batches(each for job in jobs for each in ranges(job)))
        prefetched = min(self._prefetch_bytes, sum(batch.cost for batch in self._queue))

        def consume() -> None:
            try:
                with self._budget.workers(most_threads, bytes_each) as workers:
                    run_jobs(jobs, work, workers)
            finally:
                with self._lock:
                    self._queue.clear()
                    self._freed.notify_all()

        fetchers = min(2 * self._devices, _MOST_THREADS, len(self._queue))
        steps = [consume, *[self._prefetch] * fetchers]
        with self._budget.holding(prefetched):
            run_jobs(steps, lambda step, _: step(), len(steps))

    def _prefetch(self) -> None:
        while True:
            with self._lock:
                while self._queue:
                    batch = self._queue[0]
                    if batch.is_claimed:
                        self._queue.popleft()
                    elif not self._held or self._held + batch.cost <= self._prefetch_bytes:
                        break
                    else:
                        self._freed.wait()
                else:
                    return
                self._claim(batch)
            self._fetch(batch)

    def _claim(self, batch: _Batch) -> None:
        batch.is_claimed = True
        self._held += batch.cost

    def _fetch(self, batch: _Batch) -> None:
        parts, batch.parts = batch.parts, []
        try:
            direct = [(p.source, p.tile) for p in parts if isinstance(p.source, DeviceSource)]
            joined = [p.source.read(p.tile.box) for p in parts if p.source and not direct]
            for part, values in zip(parts, joined or fetch(direct), strict=True):
                part.data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
                part.source = None
        except BaseException as error:
            self._failure = error
            raise
        finally:
            with self._lock:
                self._fetched.notify_all()

    def wait_for(self, part: _TileBytes) -> Bytes:
        """A tile's bytes. This thread fetches them unless another has claimed their batch."""
        assert part.batch is not None
        with self._lock:
            if must_fetch := not part.batch.is_claimed:
                self._claim(part.batch)
        if must_fetch:
            self._fetch(part.batch)
        with self._lock:
            while self._failure is None and part.data is None:
                self._fetched.wait()
        if self._failure is not None:
            raise self._failure
        assert part.data is not None
        return part.data

    def mark_used(self, part: _TileBytes, nbytes: int) -> None:
        """Counts bytes of a tile as read, and frees the tile after the last."""
        with self._lock:
            part.unused -= nbytes
            if not part.unused:
                part.data = None
                self._held -= part.cost
                self._freed.notify_all()


def _interleaved(jobs: Sequence[Job], count: int, series: Callable[[Job], int]) -> list[Job]:
    """Cuts jobs into `count` lanes of about one length, and takes one from each in turn."""
    lanes: list[list[Job]] = [[] for _ in range(count)]
    done = 0
    for _, group in itertools.groupby(jobs, series):
        own = list(group)
        lanes[(2 * done + len(own)) * count // (2 * len(jobs))] += own
        done += len(own)
    return [job for row in itertools.zip_longest(*lanes) for job in row if job is not None]


def _batches(ranges: Iterable[StreamRange]) -> Iterator[_Batch]:
    """The batches in the order of their first use. Small tiles of one device share a batch."""
    batches: dict[Link, _Batch] = {}
    for stream, low, high in ranges:
        for part, _, _ in stream.overlapping(low, high):
            if part.batch is not None:
                continue
            batch = _Batch()
            if isinstance(part.source, DeviceSource) and part.cost < _BATCH_BYTES:
                last = batches.get(part.source.link)
                if last and last.cost < _BATCH_BYTES and len(last.parts) < _BATCH_TILES:
                    batch = last
                batches[part.source.link] = batch
            if not batch.parts:
                yield batch
            part.batch = batch
            batch.parts.append(part)
            batch.cost += part.cost
