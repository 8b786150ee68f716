"""How the time grows at ten times the bytes, tensors or slices, and a manager's cost with its run.

Run: python -m benchmarks.scaling [manager]
"""

import gc
import os
import pathlib
import sys
import tempfile
import time

import numpy as np
import tensorflow as tf

import sharding_policies as sp
from benchmarks import page_cache
from checkpoint_io import Checkpoint, CheckpointOptions, TreeManager
from checkpoint_io import save as save_arrays
from checkpoint_io.bundle import state_file
from checkpoint_io.runtime.parallel import run_jobs
from harness import loopback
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


def count_requests(url, kept):
    """The requests of a start, a restore and a save, in a bucket with `kept` checkpoints."""
    import s3fs

    client, folder = s3fs.S3FileSystem(**loopback.s3_options(url)), f"s3://kept{kept}/run"
    client.call_s3("create_bucket", Bucket=f"kept{kept}")
    with tempfile.TemporaryDirectory() as local:  # Much quicker than a manager's saves, one by one.
        for step in range(kept - 1):
            save_arrays(f"{local}/ckpt-{step}", {"w": step}, durable=False)
        stamps = {f"ckpt-{step}": time.time() for step in range(kept - 1)}
        state = state_file.State(f"ckpt-{kept - 2}", stamps, last_preserved=1)
        pathlib.Path(local, state_file.NAME).write_bytes(state_file.encode(state))
        run_jobs(
            os.listdir(local),
            lambda name, _: client.put_file(f"{local}/{name}", f"{folder}/{name}"),
            8,
        )
    # This save takes the folder over, and so examines each checkpoint once.
    TreeManager(folder, kept, storage_options=loopback.s3_options(url)).save(kept - 1, {"w": 0})
    with loopback.Proxy(url) as proxy:
        manager = TreeManager(folder, kept, storage_options=loopback.s3_options(proxy.url))
        start = len(proxy.log)
        manager.restore()
        restore = len(proxy.log) - start
        manager.save(kept, {"w": 0})
        return start, restore, len(proxy.log) - start - restore


def time_copies(shards):
    """The processor time of a save and its copy: in full, and with a tenth of the files changed."""
    tree, seconds = {"table": np.random.default_rng(0).random((shards, 256), "float32")}, []
    settings = {"incremental": True, "policy": sp.MaxShardSizePolicy(1024), "durable": False}
    with tempfile.TemporaryDirectory() as root:
        manager = TreeManager(f"{root}/run", 2, mirror=f"{root}/mirror", **settings)
        for step in (1, 2):
            start = time.process_time()
            manager.save(step, tree)
            manager.sync()
            seconds.append(time.process_time() - start)
            tree["table"][::10] += 1
    return seconds


def report_manager():
    for shards in (300, 3000):
        full, reusing = time_copies(shards)
        print(
            f"{shards:,} shards, mirrored: full {full:.1f} s, reusing {reusing:.1f} s", flush=True
        )
    port = loopback.free_port()
    server = [sys.executable, "-m", "moto.server", "-H127.0.0.1", f"-p{port}"]
    with loopback.serving(server, port) as url:
        for kept in (10, 1000):
            start, restore, save = count_requests(url, kept)
            print(
                f"{kept:,} kept, requests: start {start}, restore {restore}, save {save}",
                flush=True,
            )


if __name__ == "__main__":
    # Collecting what imports made costs more than a small trial, and would fall on some by chance.
    gc.freeze()
    if sys.argv[1:] != ["manager"]:
        for case in CASES:
            report(case)
        gc.disable()
        report("tensors (2,000)", ", collector off")
        gc.enable()
    report_manager()
