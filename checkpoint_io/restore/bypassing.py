"""Chooses, by the clock, between reading through the page cache and reading past it."""

from __future__ import annotations

import collections
import contextlib
import statistics
import time
from collections.abc import Iterator

# Filling the page cache holds up only a disk that is faster than this, in bytes a second. A slower
# one is read through the cache, which then serves the next load too.
_FAST_DISK = 1 << 30
# A way is judged by the median of so many reads for each thread, since one stall delays them all.
_SAMPLES = 3


class Bypass:
    """Times the reads of bytes that the cache lacks. Threads share it."""

    def __init__(self, threads: int) -> None:
        self._threads, self._enough = threads, _SAMPLES * threads
        # The latest speeds, as if every thread read as fast.
        self._through = collections.deque[float](maxlen=self._enough)
        self._past = collections.deque[float](maxlen=self._enough)

    def pays(self, repeats: int) -> bool:
        """Whether to go past the cache for bytes that will be read `repeats` more times."""
        least: float = _FAST_DISK
        if repeats:
            if len(self._through) < self._enough:
                return False
            least = max(least, (repeats + 1) * statistics.median(self._through.copy()))
        return len(self._past) < self._enough or statistics.median(self._past.copy()) >= least

    @contextlib.contextmanager
    def timing(self, nbytes: int, is_past: bool) -> Iterator[None]:
        """Takes note of one read."""
        start = time.perf_counter()
        yield
        speed = nbytes * self._threads / (time.perf_counter() - start)
        (self._past if is_past else self._through).append(speed)
