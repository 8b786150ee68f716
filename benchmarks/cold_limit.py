"""The least that a cold restore can take if it sees every byte before it keeps one. Linux only.

These are bare reads of one file, with no checksums, index or variables.
Run: python -m benchmarks.cold_limit
"""

import os
import statistics
import tempfile
import timeit

import numpy as np

from checkpoint_io.runtime.parallel import Scratch, run_jobs
from checkpoint_io.storage.local.store import LocalStorage

SIZE, STEP, THREADS, ROUNDS = 1424 << 20, 4 << 20, 4, 9


def main(path):
    model, storage = Scratch().take(SIZE), LocalStorage()
    model.reshape(-1, STEP)[:] = np.random.default_rng(0).integers(0, 256, STEP, np.uint8)
    with open(path, "wb") as file:
        file.write(model)
        os.fsync(file.fileno())
    fd = os.open(path, os.O_RDONLY | os.O_DIRECT)

    def direct(at, buffer):
        os.preadv(fd, [buffer], at)

    def cached(at, buffer):
        storage.read_into(path, at, [buffer])

    def look(read):
        run_jobs(range(0, SIZE, STEP), lambda at, scratch: read(at, scratch.take(STEP)), THREADS)

    def keep(read):
        run_jobs(range(0, SIZE, STEP), lambda at, _: read(at, model[at : at + STEP]), THREADS)

    def drop():
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)

    ways = {
        "one direct pass": lambda: look(direct),
        "two direct passes": lambda: (look(direct), keep(direct)),
        "one pass through the cache": lambda: keep(cached),
        "two passes through the cache": lambda: (look(cached), keep(cached)),
    }
    rounds = [[timeit.timeit(way, drop, number=1) for way in ways.values()] for _ in range(ROUNDS)]
    os.close(fd)
    base = statistics.median(times[0] for times in rounds)
    for name, times in zip(ways, zip(*rounds, strict=True), strict=True):
        median = statistics.median(times)
        print(f"{name}: {median:.2f} s ({min(times):.2f}-{max(times):.2f}), {median / base:.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(os.path.join(folder, "raw"))
