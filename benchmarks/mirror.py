"""Kills a process while it copies to its mirror, and times saves beside a mirror 20 ms away.

Run: python -m benchmarks.mirror --minio PROGRAM
"""

import collections
import contextlib
import multiprocessing
import os
import random
import shutil
import signal
import statistics
import tempfile
import time

import numpy as np
from absl import app, flags

import checkpoint_io as cio
import sharding_policies as sp
from harness import loopback

_PROCESSES = multiprocessing.get_context("forkserver")
_ELEMENTS = 1 << 18
# The MiB of a checkpoint, the seconds between saves, and their number in each round.
_TIMED = [(256, 3, 3), (256, 0.3, 6), (8, 0.1, 40)]
_FROZEN = np.arange(2 * _ELEMENTS, dtype="i4")


def tree_of(step):
    return {"frozen": _FROZEN, **{key: np.full(_ELEMENTS, step, "i4") for key in "ab"}}


def manager_of(local, mirror, options, incremental=False):
    """The first step has the best loss, so after the first wipe only the mirror has that."""
    policy = sp.MaxShardSizePolicy("1MiB")
    return cio.TreeManager(
        local,
        2,
        keep_best=1,
        policy=policy,
        incremental=incremental,
        mirror=mirror,
        storage_options=options,
    )


def train_forever(local, mirror, options, incremental, syncs, pipe):
    """Saves without a pause, so that a copy is always under way. Reports a step as mirrored."""
    manager = manager_of(local, mirror, options, incremental)
    first = int(manager.restore()["a"][0]) + 1
    for step in range(first, first + 10**6):
        manager.save(step, tree_of(step), {"loss": step})
        if step == first:
            if syncs:
                manager.sync()
            pipe.send(step if syncs else step - 1)


def kill_a_trainer(local, mirror, options, incremental, syncs, seconds):
    """Also wipes its folder. Returns a step that was in the mirror before the kill."""
    ours, theirs = _PROCESSES.Pipe()
    arguments = local, mirror, options, incremental, syncs, theirs
    trainer = _PROCESSES.Process(target=train_forever, args=arguments)
    trainer.start()
    theirs.close()
    synced = ours.recv()
    time.sleep(seconds)
    trainer.kill()
    trainer.join()
    if trainer.exitcode != -signal.SIGKILL:
        raise RuntimeError("The trainer failed by itself.")
    shutil.rmtree(local)
    return synced


def restores(local, mirror, options, synced):
    """Whether the mirror alone gives the best step, and a whole one no older than `synced`."""
    # The state file's own choice must be whole: falling back to an older one does not count.
    trees = [cio.load(mirror, storage_options=options)]
    manager = manager_of(local, mirror, options)
    trees += [manager.restore(), manager.restore(step=manager.best_step)]
    if options is None:
        import tensorflow as tf

        reader = tf.train.load_checkpoint(mirror)
        trees.append({key: reader.get_tensor(key) for key in tree_of(0)})
    steps = [int(tree["a"][0]) for tree in trees]
    are_whole = all(
        np.array_equal(tree[key], array)
        for step, tree in zip(steps, trees, strict=True)
        for key, array in tree_of(step).items()
    )
    return are_whole and steps.pop(2) == 1 and {*steps} == {max(synced, *steps)}


def count_losses(kills, mirror, options=None, seed=0):
    _PROCESSES.set_forkserver_preload(["checkpoint_io.api.tree_manager", "s3fs"])
    with tempfile.TemporaryDirectory() as folder:
        local, rng, lost = os.path.join(folder, "local"), random.Random(seed), 0
        manager = manager_of(local, mirror, options)
        for step in (1, 2):
            manager.save(step, tree_of(step), {"loss": step})
            start = time.perf_counter()
            manager.sync()
        copy_seconds = time.perf_counter() - start
        for _ in range(kills):
            incremental, syncs = rng.choices([False, True], k=2)
            seconds = rng.uniform(0, 3 * copy_seconds)
            synced = kill_a_trainer(local, mirror, options, incremental, syncs, seconds)
            lost += not restores(local, mirror, options, synced)
        return lost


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
