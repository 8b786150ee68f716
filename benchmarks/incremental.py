"""Incremental saves beside our full save and stock TensorFlow's, and the 1,000th restore.

Run: python -m benchmarks.incremental
"""

import os
import shutil
import statistics
import tempfile
import time

import numpy as np
import tensorflow as tf
from absl import app, flags, logging

import checkpoint_io as cio
import sharding_policies as sp
from benchmarks import page_cache, workloads

FOLDER = flags.DEFINE_string("folder", None, "Where to write; by default the temporary folder.")
ROUNDS = flags.DEFINE_integer("rounds", 3, "Timed saves or restores of each kind.")
SAVES = flags.DEFINE_integer("saves", 1000, "The length of the long run.")
CASES = flags.DEFINE_list(
    "cases", ["gpt2", "table", "moving", "all", "long-layers", "long-rows"], "What to measure."
)

_MIB = 1 << 20
_SETTLING = 3
_RUNS = 4


def nbytes(variables):
    return sum(v.shape.num_elements() * v.dtype.size for v in variables)


def train(variables):
    for variable in variables:
        variable.assign_add(tf.fill(variable.shape, 0.5))
    return nbytes(variables)


def one_percent(variables):
    """Whole tensors from the end of the model, up to 1% of all bytes."""
    left, chosen = nbytes(variables) // 100, []
    for variable in reversed(variables):
        if (size := nbytes([variable])) <= left:
            chosen.append(variable)
            left -= size
    return chosen


def update_rows(table, rng):
    """Changes 2% of the rows, in a few runs at random places."""
    count = table.shape[0] // 50 // _RUNS
    starts = rng.choice(table.shape[0] // count, _RUNS, replace=False) * count
    rows = np.concatenate([np.arange(start, start + count) for start in starts])
    table.scatter_add(tf.IndexedSlices(tf.ones([rows.size, table.shape[1]]), rows))
    return rows.size * table.shape[1] * table.dtype.size


def workload(name):
    """The variables, and a step that changes them and returns how many bytes it has changed."""
    if name in ("gpt2", "all"):
        variables = workloads.gpt2()
        trained = list(variables.values())
        trained = one_percent(trained) if name == "gpt2" else trained
        return variables, lambda: train(trained)
    variables, rng = workloads.table(), np.random.default_rng(0)
    table = variables["table"]
    if name == "table":
        return variables, lambda: update_rows(table, np.random.default_rng(0))
    return variables, lambda: update_rows(table, rng)


def timed(action, *arguments):
    os.sync()  # So that nobody pays for what the one before has left to do.
    start = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - start


def files_of(prefix):
    return tf.io.gfile.glob(f"{prefix}.*")


def written(prefix):
    """The bytes of the data files that have no second name yet, and those of the index."""
    found = [os.stat(path) for path in files_of(prefix) if not path.endswith(".index")]
    return sum(s.st_size for s in found if s.st_nlink == 1), os.path.getsize(f"{prefix}.index")


def remove(prefix):
    for path in files_of(prefix):
        os.remove(path)


def stock_save(checkpoint, prefix):
    checkpoint.write(prefix)
    for path in [*files_of(prefix), os.path.dirname(prefix)]:
        fd = os.open(path, os.O_RDONLY)
        os.fsync(fd)
        os.close(fd)


def compare_saves(name, folder):
    """All three are synced. Moving rows cause a large save now and then, so theirs is a mean."""
    variables, step = workload(name)
    ours, stock = cio.Checkpoint(model=variables), tf.train.Checkpoint(model=variables)
    options, other = cio.CheckpointOptions(incremental=True), os.path.join(folder, "other")
    rounds = ROUNDS.value * (20 if name == "moving" else 1)
    seconds, sizes = {"incremental": [], "full": [], "stock": []}, []
    for number in range(-_SETTLING, rounds):
        changed, prefix = step(), os.path.join(folder, f"ckpt-{number + _SETTLING}")
        spent = timed(ours.write, prefix, options)
        if number >= 0:
            seconds["incremental"].append(spent)
            sizes.append(written(prefix))
        remove(os.path.join(folder, f"ckpt-{number + _SETTLING - 1}"))
        if number >= 0 and not number % (rounds // ROUNDS.value):
            seconds["full"].append(timed(ours.write, other))
            remove(other)
            seconds["stock"].append(timed(stock_save, stock, other))
            remove(other)
    typical = statistics.mean if name == "moving" else statistics.median
    own = typical(seconds["incremental"])
    full, theirs = (statistics.median(seconds[kind]) for kind in ("full", "stock"))
    data, index = np.mean(sizes, axis=0)
    print(
        f"{name}: {changed / _MIB:.1f} MiB changed, {data / _MIB:.1f} MiB written (at most "
        f"{max(sizes)[0] / _MIB:.1f}) and an index of {index / 1024:.0f} KiB: "
        f"{data / changed:.2f}x the change, {data / nbytes(variables.values()):.3f}x a full save\n"
        f"  {own:.3f} s; {full / own:.2f}x as fast as our full save ({full:.3f} s), "
        f"{theirs / own:.2f}x as fast as stock ({theirs:.3f} s)",
        flush=True,
    )


def long_run(name, folder):
    """A smaller model, so that the run is short. Each save changes some layers or some rows."""
    rng = np.random.default_rng(0)
    shapes = [[768, 768]] * 48 if name == "long-layers" else [[1 << 17, 256]]
    variables = [tf.Variable(tf.random.uniform(shape)) for shape in shapes]
    ours, stock = cio.Checkpoint(model=variables), tf.train.Checkpoint(model=variables)
    options = cio.CheckpointOptions(incremental=True, durable=False)
    manager = cio.CheckpointManager(ours, os.path.join(folder, "run"), 2, options=options)
    most = np.zeros(3)
    for _ in range(SAVES.value):
        if name == "long-layers":
            train([variables[rng.integers(len(variables))]])
        else:
            update_rows(variables[0], rng)
        last = manager.save()
        with cio.open_checkpoint(last) as reader:
            shards = reader.plan.shards
        size = sum(map(os.path.getsize, files_of(last))) / nbytes(variables)
        most = np.maximum(most, [len(shards), sum(len(s.pieces) for s in shards), size])
    print(
        f"{name}: over {SAVES.value:,} saves at most {most[0]:.0f} files, {most[1]:.0f} pieces "
        f"and {most[2]:.2f}x the size of a full checkpoint"
    )
    prefixes = {"the last": last, "a full one": ours.write(os.path.join(folder, "full"))}
    if name == "long-rows":  # What slices cost, with no reuse at all.
        halves = cio.CheckpointOptions(policy=sp.BalancedPolicy(2))
        prefixes["a full one in two slices"] = ours.write(os.path.join(folder, "halves"), halves)
    for loader, checkpoint in (("our loader", ours), ("stock", stock)):
        for cache in ("cached", "cold"):
            seconds = restore_times(checkpoint, prefixes, cache == "cold")
            full = seconds.pop("a full one")
            ratios = ", ".join(f"{what} {own / full:.2f}x" for what, own in seconds.items())
            print(f"  {loader}, {cache}: a full one {full:.3f} s, {ratios}", flush=True)


def restore_times(checkpoint, prefixes, cold):
    def restore(prefix):
        checkpoint.read(prefix).expect_partial()

    seconds = {what: [] for what in prefixes}
    for _ in range(2 * ROUNDS.value):
        for what, prefix in prefixes.items():
            if cold:
                page_cache.drop(files_of(prefix))
            else:
                restore(prefix)
            seconds[what].append(timed(restore, prefix))
    return {what: statistics.median(times) for what, times in seconds.items()}


def main(_):
    logging.set_verbosity(logging.WARNING)
    for name in CASES.value:
        folder = tempfile.mkdtemp(dir=FOLDER.value)
        try:
            (long_run if name.startswith("long") else compare_saves)(name, folder)
        finally:
            shutil.rmtree(folder)


if __name__ == "__main__":
    app.run(main)
