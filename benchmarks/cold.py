"""Restores of GPT-2 with Adam from a cold cache, beside one direct read of the same files.

The direct read has no checksums, and fills memory that is as new as the restore's: written before
for live variables, and never touched for a load. Linux only. Run: python -m benchmarks.cold
"""

import os
import pathlib
import statistics
import tempfile
import timeit

from absl import app, flags

import checkpoint_io as cio
import sharding_policies as sp
from benchmarks import page_cache, workloads
from checkpoint_io.bundle import checksums
from checkpoint_io.runtime.parallel import Scratch, run_jobs
from checkpoint_io.storage.local.store import LocalStorage
from harness.measuring import in_fresh_process

ROUNDS = flags.DEFINE_integer("rounds", 5, "Trials of each way.")
FOLDER = flags.DEFINE_string("folder", None, "A folder on the disk to measure.")
STEP, THREADS = 4 << 20, 8


def data_files(prefix):
    return sorted(pathlib.Path(prefix).parent.glob("*.data-*"))


def direct_jobs(prefix, is_new):
    """The arguments of `preadv` for each part of the files."""
    files = {os.open(p, os.O_RDONLY | os.O_DIRECT): p.stat().st_size for p in data_files(prefix)}
    reads = [(fd, at) for fd, size in files.items() for at in range(0, size, STEP)]
    memory = Scratch().take(len(reads) * STEP).reshape(-1, STEP)
    if not is_new:
        memory[:] = 1
    return [(fd, [buffer], at) for (fd, at), buffer in zip(reads, memory, strict=True)]


def direct_read(prefix, is_new):
    jobs = direct_jobs(prefix, is_new)
    return lambda: run_jobs(jobs, lambda job, _: os.preadv(*job), THREADS)


def bare_restore(prefix, verify_first):
    """The least that a restore into memory that is not aligned must do. It has no variables."""
    jobs = direct_jobs(prefix, is_new=False)

    def check(job, scratch):
        os.preadv(job[0], [buffer := scratch.take(STEP)], job[2])
        checksums.crc(buffer)
        return buffer

    def fill(job, scratch):
        job[1][0][:] = check(job, scratch)

    passes = [check, fill] if verify_first else [fill]
    return lambda: [run_jobs(jobs, work, LocalStorage.read_threads) for work in passes]


def restore(prefix, verify_first):
    checkpoint = cio.Checkpoint(model=workloads.gpt2())
    options = cio.CheckpointOptions(verify_first=verify_first)
    return lambda: checkpoint.read(prefix, options).assert_consumed()


def load_variables(prefix):
    workloads.many(1)  # Starts TensorFlow.
    load = cio.load_variables
    return lambda: load(prefix)


# Each group begins with the direct read that the others are measured by.
GROUPS = [
    {
        "direct read into used memory": lambda prefix: direct_read(prefix, is_new=False),
        "restore without verify_first": lambda prefix: restore(prefix, verify_first=False),
        "restore": lambda prefix: restore(prefix, verify_first=True),
        "bare read, checksum and copy": lambda prefix: bare_restore(prefix, verify_first=False),
        "the same after a checksum pass": lambda prefix: bare_restore(prefix, verify_first=True),
    },
    {
        "direct read into new memory": lambda prefix: direct_read(prefix, is_new=True),
        "load": lambda prefix: lambda: cio.load(prefix),
        "load_variables": load_variables,
    },
]
WAYS = {name: way for group in GROUPS for name, way in group.items()}


def save(prefix):
    options = cio.CheckpointOptions(policy=sp.MaxShardSizePolicy(128 << 20))
    cio.Checkpoint(model=workloads.gpt2()).write(prefix, options)


def trial(name, prefix):
    action, results = WAYS[name](prefix), []
    page_cache.drop(data_files(prefix))
    # `timeit` would switch the collector off, and a result would be freed within the time.
    return timeit.timeit(lambda: results.append(action()), "gc.enable()", number=1)


def main(_):
    times = {name: [] for name in WAYS}
    with tempfile.TemporaryDirectory(dir=FOLDER.value) as folder:
        prefix = os.path.join(folder, "ckpt")
        in_fresh_process(save, prefix)
        for _ in range(ROUNDS.value):
            for name in WAYS:
                times[name].append(in_fresh_process(trial, name, prefix))
    for group in GROUPS:
        base = statistics.median(times[next(iter(group))])
        for name in group:
            median, low, high = (f(times[name]) for f in (statistics.median, min, max))
            print(f"{name}: {median:.2f} s ({low:.2f}-{high:.2f}), {median / base:.2f}")


if __name__ == "__main__":
    app.run(main)
