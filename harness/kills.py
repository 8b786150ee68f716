"""Kills a process that keeps overwriting one prefix, and counts how often the checkpoint is lost.

Stock TensorFlow's reader is the judge.
"""

import contextlib
import multiprocessing
import os
import random
import tempfile
import time

import numpy as np

_PROCESSES = multiprocessing.get_context("forkserver")
_KEYS, _ELEMENTS, _CAP = "abcd", 1 << 18, 1 << 20
_FROZEN = np.arange(2 * _ELEMENTS, dtype="i4")


def saver_for(name, prefix):
    """A function that saves the given version over the prefix."""
    if name != "stock":
        import checkpoint_io as cio
        import sharding_policies as sp

        def save(version):
            arrays = {key: np.full(_ELEMENTS, version, "i4") for key in _KEYS}
            base = prefix if name == "incremental" else None
            if base:
                arrays["frozen"] = _FROZEN
            cio.save(prefix, arrays, policy=sp.MaxShardSizePolicy(_CAP), base=base)

        return save

    import tensorflow as tf

    variables = {key: tf.Variable(np.zeros(_ELEMENTS, "i4")) for key in _KEYS}
    policy = tf.train.experimental.MaxShardSizePolicy(_CAP)
    options = tf.train.CheckpointOptions(experimental_sharding_callback=policy)

    def save_stock(version):
        for variable in variables.values():
            variable.assign(np.full(_ELEMENTS, version, "i4"))
        tf.train.Checkpoint(**variables).write(prefix, options)

    return save_stock


def write_forever(name, prefix, pipe):
    save = saver_for(name, prefix)
    for version in range(10**6):
        save(version)
        pipe.send(version)


def survives_a_kill(name, prefix, rng):
    """Whether the prefix holds one whole version, no older than the last save that returned."""
    import tensorflow as tf

    ours, theirs = _PROCESSES.Pipe()
    writer = _PROCESSES.Process(target=write_forever, args=(name, prefix, theirs))
    writer.start()
    theirs.close()
    returned = [ours.recv()]
    time.sleep(rng.uniform(0, 0.1))
    writer.kill()
    writer.join()
    with contextlib.suppress(EOFError):
        while True:
            returned.append(ours.recv())
    try:
        reader = tf.train.load_checkpoint(prefix)
        keys = [key for key in reader.get_variable_to_shape_map() if key[0] in _KEYS]
        versions = {int(v) for key in keys for v in np.unique(reader.get_tensor(key))}
        if name == "incremental" and not np.array_equal(reader.get_tensor("frozen"), _FROZEN):
            return False
    except (tf.errors.OpError, RuntimeError, ValueError, IndexError):
        return False
    return len(keys) == len(_KEYS) and len(versions) == 1 and min(versions) >= returned[-1]


def count_losses(name, kills):
    """How many kills lose the checkpoint of the saver "shardwright", "incremental" or "stock"."""
    with tempfile.TemporaryDirectory() as folder:
        rng, prefix = random.Random(0), os.path.join(folder, "ckpt")
        return sum(not survives_a_kill(name, prefix, rng) for _ in range(kills))


def preload(savers):
    """Has each writer start with the savers' libraries imported. Call it before the first kill."""
    modules = ["checkpoint_io"]
    if "stock" in savers:
        modules.append("tensorflow")
    _PROCESSES.set_forkserver_preload(modules)
