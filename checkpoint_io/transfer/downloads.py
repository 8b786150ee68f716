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

_LEAST_AHEAD, _MOST_AHEAD_ON_HEAP = 8 << 20, 32 << 20
_BATCH_BYTES, _BATCH_TILES = 1 << 20, 256
_MOST_THREADS = 16


@dataclasses.dataclass(slots=True, eq=False)
class _Stretch:
    """The bytes of a box that one tile gives."""

    source: Source | None  # Until it is fetched, so that a written buffer can be freed.
    tile: Tile
    cost: int  # The host memory that it takes until it is used up.
    unused: int
    load: _Load | None = None
    data: Bytes | None = None


@dataclasses.dataclass(slots=True, eq=False)
class _Load:
    """Stretches that cross together."""

    stretches: list[_Stretch] = dataclasses.field(default_factory=list)
    cost: int = 0
    is_taken: bool = False


class Feed:
    """The bytes of one box. Each is asked for once."""

    def __init__(self, downloads: Downloads, stretches: Sequence[_Stretch]) -> None:
        self._downloads = downloads
        self._stretches = stretches
        self._starts = list(itertools.accumulate((s.unused for s in stretches), initial=0))

    def under(self, low: int, high: int) -> Iterator[tuple[_Stretch, int, int]]:
        """The stretches that meet a range of bytes, each with where it starts and stops."""
        first = max(bisect.bisect_right(self._starts, low) - 1, 0)
        for n in range(first, min(bisect.bisect_left(self._starts, high), len(self._stretches))):
            yield self._stretches[n], self._starts[n], self._starts[n + 1]

    def fill(self, out: Bytes, offset: int) -> None:
        """Copies the bytes from `offset` on into `out`, once they have come."""
        for stretch, start, stop in self.under(offset, offset + out.size):
            low, high = max(start, offset), min(stop, offset + out.size)
            data = self._downloads.arrived(stretch)
            out[low - offset : high - offset] = data[low - start : high - start]
            del data
            self._downloads.used(stretch, high - low)


# A feed, and a range of its bytes, which may reach past either end.
Need = tuple[Feed, int, int]


class Downloads:
    """Has a feed for each of some boxes, or None for one that no accelerator holds.

    Up to half the budget is fetched ahead. Whoever needs a tile that nobody has started on fetches
    it there and then, so no thread ever waits for room that another has to give up.
    """

    def __init__(self, boxes: Sequence[tuple[Source, Box]], budget: Budget) -> None:
        self._budget = budget
        links = {each.link for source, _ in boxes for each in source.on_devices()}
        self._devices = len(links)
        self._ahead = max(budget.total // 2, _LEAST_AHEAD)
        if any(link.is_heap for link in links):
            self._ahead = min(self._ahead, _MOST_AHEAD_ON_HEAP)
        large, middle, _ = TILE_BYTES
        self._lanes = max(min(self._devices, self._ahead // (8 * middle)), 1)
        self._tile_bytes = large if self._ahead // self._lanes >= 8 * large else middle
        self.feeds = [self._feed(source, box) for source, box in boxes]
        self._queue: collections.deque[_Load] = collections.deque()
        self._held = 0
        self._failure: BaseException | None = None
        self._lock = threading.Lock()
        self._arrival, self._room = threading.Condition(self._lock), threading.Condition(self._lock)

    def _feed(self, source: Source, box: Box) -> Feed | None:
        blocks = source.on_devices()
        if not blocks or not box.size:
            return None
        width = dtypes.BY_NAME[source.info.dtype].itemsize
        if geometry.contains(blocks[0].info.box, box):
            source, tiles = blocks[0], blocks[0].tiles(box, self._tile_bytes)
        else:  # The source joins blocks, which it does as it is read.
            runs = geometry.runs(box, 0, box.size, self._tile_bytes // width)
            tiles = (Tile(run, run) for run in runs)
        return Feed(
            self, [_Stretch(source, t, t.box.size * width, t.used.size * width) for t in tiles]
        )

    def run(
        self,
        jobs: Iterable[Job],
        needs: Callable[[Job], Iterable[Need]],
        work: Callable[[Job, Scratch], None],
        most_threads: int,
        bytes_each: int,
        series: Callable[[Job], int] = id,
    ) -> None:
        """Does jobs on as many threads as the budget admits, while others fetch what they need.

        Distant jobs take turns, to keep all devices busy. Neighbours of one `series` stay in order.
        """
        if self._devices:
            jobs = _dealt(list(jobs), self._lanes, series)
            self._queue.extend(_loads(need for job in jobs for need in needs(job)))
        ahead = min(self._ahead, sum(load.cost for load in self._queue))

        def consume() -> None:
            try:
                with self._budget.workers(most_threads, bytes_each) as workers:
                    run_jobs(jobs, work, workers)
            finally:
                with self._lock:
                    self._queue.clear()
                    self._room.notify_all()

        fetchers = min(2 * self._devices, _MOST_THREADS, len(self._queue))
        steps = [consume, *[self._fetch_ahead] * fetchers]
        with self._budget.holding(ahead):
            run_jobs(steps, lambda step, _: step(), len(steps))

    def _fetch_ahead(self) -> None:
        while True:
            with self._lock:
                while self._queue:
                    load = self._queue[0]
                    if load.is_taken:
                        self._queue.popleft()
                    elif not self._held or self._held + load.cost <= self._ahead:
                        break
                    else:
                        self._room.wait()
                else:
                    return
                self._take(load)
            self._fetch(load)

    def _take(self, load: _Load) -> None:
        load.is_taken = True
        self._held += load.cost

    def _fetch(self, load: _Load) -> None:
        stretches, load.stretches = load.stretches, []
        try:
            direct = [(s.source, s.tile) for s in stretches if isinstance(s.source, DeviceSource)]
            joined = [s.source.read(s.tile.box) for s in stretches if s.source and not direct]
            for stretch, values in zip(stretches, joined or fetch(direct), strict=True):
                stretch.data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
                stretch.source = None
        except BaseException as error:
            self._failure = error
            raise
        finally:
            with self._lock:
                self._arrival.notify_all()

    def arrived(self, stretch: _Stretch) -> Bytes:
        """A stretch's bytes, which are fetched now if nobody has started on them."""
        assert stretch.load is not None
        with self._lock:
            if is_mine := not stretch.load.is_taken:
                self._take(stretch.load)
        if is_mine:
            self._fetch(stretch.load)
        with self._lock:
            while self._failure is None and stretch.data is None:
                self._arrival.wait()
        if self._failure is not None:
            raise self._failure
        assert stretch.data is not None
        return stretch.data

    def used(self, stretch: _Stretch, nbytes: int) -> None:
        """Counts off some bytes, and with the last makes room for more."""
        with self._lock:
            stretch.unused -= nbytes
            if not stretch.unused:
                stretch.data = None
                self._held -= stretch.cost
                self._room.notify_all()


def _dealt(jobs: Sequence[Job], count: int, series: Callable[[Job], int]) -> list[Job]:
    """Cuts jobs into `count` lanes of about one length, and takes one from each in turn."""
    lanes: list[list[Job]] = [[] for _ in range(count)]
    done = 0
    for _, group in itertools.groupby(jobs, series):
        own = list(group)
        lanes[(2 * done + len(own)) * count // (2 * len(jobs))] += own
        done += len(own)
    return [job for turn in itertools.zip_longest(*lanes) for job in turn if job is not None]


def _loads(needs: Iterable[Need]) -> Iterator[_Load]:
    """The loads in the order of their first use. Small tiles of one device share a load."""
    batches: dict[Link, _Load] = {}
    for feed, low, high in needs:
        for stretch, _, _ in feed.under(low, high):
            if stretch.load is not None:
                continue
            load = _Load()
            if isinstance(stretch.source, DeviceSource) and stretch.cost < _BATCH_BYTES:
                last = batches.get(stretch.source.link)
                if last and last.cost < _BATCH_BYTES and len(last.stretches) < _BATCH_TILES:
                    load = last
                batches[stretch.source.link] = load
            if not load.stretches:
                yield load
            stretch.load = load
            load.stretches.append(stretch)
            load.cost += stretch.cost
