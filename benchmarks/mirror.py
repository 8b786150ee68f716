"""Kills a process while it copies to its mirror, and times saves beside a mirror 20 ms away.

Run: python -m benchmarks.mirror --minio PROGRAM
"""

import collections
import contextlib
import os
import statistics
import tempfile
import time

import numpy as np
from absl import app, flags

import checkpoint_io as cio
import sharding_policies as sp
from harness import loopback
from harness.mirror_kills import count_losses

# The MiB of a checkpoint, the seconds between saves, and their number in each round.
_TIMED = [(256, 3, 3), (256, 0.3, 6), (8, 0.1, 40)]


def time_saves(options, mib, pause, rounds, saves):
    """The seconds of each `save`, with `pause` seconds of a waiting host between two."""
    rng = np.random.default_rng(0)
    tree = {f"w{n}": rng.random((1024, 2048), np.float32) for n in range(mib // 8)}
    seconds = collections.defaultdict(list)
    for number in range(rounds):
        for mirror in (None, f"s3://bench/{mib}-{pause}-{number}")[:: 1 if number % 2 else -1]:
            with tempfile.TemporaryDirectory() as folder:
                manager = cio.TreeManager(
                    folder,
                    1,
                    policy=sp.MaxShardSizePolicy("128MiB"),
                    mirror=mirror,
                    storage_options=options,
                )
                for step in range(saves + 1):
                    start = time.perf_counter()
                    manager.save(step, tree)
                    # The first has nothing to retire, and no copy beside it.
                    seconds[bool(mirror)] += [time.perf_counter() - start] * bool(step)
                    time.sleep(pause * (step < saves))
                manager.sync()
    return seconds[False], seconds[True]


@contextlib.contextmanager
def bucket_far_away(program):
    import s3fs

    with (
        tempfile.TemporaryDirectory() as data,
        loopback.minio(program, data) as url,
        loopback.delayed(url, 0.02) as slow,
    ):
        options = loopback.s3_options(slow)
        s3fs.S3FileSystem(**options).call_s3("create_bucket", Bucket="bench")
        yield options


def main(_):
    given = flags.FLAGS
    if "folder" in given.parts:
        with tempfile.TemporaryDirectory() as folder:
            lost = count_losses(given.kills, os.path.join(folder, "mirror"), seed=given.seed)
        print(f"A folder: {lost} of {given.kills} kills lost a checkpoint", flush=True)
    if given.parts == ["folder"]:
        return
    with bucket_far_away(given.minio) as options:
        if "bucket" in given.parts:
            lost = count_losses(given.kills, "s3://bench/kills", options, given.seed)
            print(f"MinIO: {lost} of {given.kills} kills lost a checkpoint", flush=True)
        for mib, pause, saves in _TIMED if "times" in given.parts else ():
            local, mirrored = time_saves(options, mib, pause, given.rounds, saves)
            for name, average in (("median", statistics.median), ("mean", statistics.mean)):
                plain, beside = average(local), average(mirrored)
                print(
                    f"{mib} MiB, {pause:g} s apart, {name}: local {plain:.4f} s, "
                    f"mirrored {beside:.4f} s, ratio {beside / plain:.2f}",
                    flush=True,
                )


if __name__ == "__main__":
    flags.DEFINE_string("minio", "minio", "The MinIO server program.")
    flags.DEFINE_list("parts", ["folder", "bucket", "times"], "The two kinds of kills, and timing.")
    flags.DEFINE_integer("kills", 100, "SIGKILLs for each kind of mirror.")
    flags.DEFINE_integer("rounds", 2, "Timed runs with and without a mirror.")
    flags.DEFINE_integer("seed", 0, "Of the moments of the kills.")
    app.run(main)
