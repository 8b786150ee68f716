"""How the time grows at ten times the bytes, tensors or slices.

Run: python -m benchmarks.scaling
"""

import gc
import os
import tempfile

import numpy as np
import tensorflow as tf

import sharding_policies as sp
from benchmarks import page_cache
from checkpoint_io import Checkpoint, CheckpointOptions
from harness.measuring import in_fresh_process, measure


class Rows(sp.ShardingPolicy):
    """A slice for each KiB, all in one file."""

    def plan(self, tensors):
        return [[piece for tensor in tensors for piece in tensor.split(1024)]]


# The small case, as shapes and a policy, for a factor of 1 or 10.
CASES = {
    "bytes (200 MiB)": lambda factor: ([[factor * 51_200, 1024]], None),
    "tensors (2,000)": lambda factor: ([[256]] * (factor * 2_000), None),
    "slices (2,500)": lambda factor: ([[factor * 2_500, 256]], Rows()),
}


def trial(case, factor):
    shapes, policy = CASES[case](factor)
    checkpoint = Checkpoint(model=[tf.Variable(tf.ones(shape)) for shape in shapes])
    with tempfile.TemporaryDirectory() as folder:
        prefix = os.path.join(folder, "ckpt")
        save, _ = measure(lambda: checkpoint.write(prefix, CheckpointOptions(policy=policy)))
        checkpoint.read(prefix)  # Builds TensorFlow's kernels. It may go past the cache.
        page_cache.warm(page_cache.files_in(folder))
        return save, measure(lambda: checkpoint.read(prefix))[0]


def report(case, remark=""):
    runs = [[in_fresh_process(trial, case, factor) for factor in (1, 10)] for _ in range(12)]
    small, large = np.mean(runs, axis=0)  # A minimum would favour the short trial.
    save, restore = large / small
    print(f"10 times the {case}{remark}: save {save:.1f} times as long, restore {restore:.1f}")


if __name__ == "__main__":
    # Collecting what imports made costs more than a small trial, and would fall on some by chance.
    gc.freeze()
    for case in CASES:
        report(case)
    gc.disable()
    report("tensors (2,000)", ", collector off")
