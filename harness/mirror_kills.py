"""Kills a process while it copies to its mirror, and counts how often a checkpoint is lost."""

import multiprocessing
import os
import random
import shutil
import signal
import tempfile
import time

import numpy as np

import checkpoint_io as cio
import sharding_policies as sp

_PROCESSES = multiprocessing.get_context("forkserver")
_ELEMENTS = 1 << 18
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
