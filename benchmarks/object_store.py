"""Saves to and loads from MinIO, 20 ms away, beside going through a local copy.

Run: python -m benchmarks.object_store --minio PROGRAM
"""

import collections
import statistics
import tempfile

import numpy as np
import s3fs
from absl import app, flags

import checkpoint_io as cio
import sharding_policies as sp
from harness import loopback
from harness.measuring import measure

MINIO = flags.DEFINE_string("minio", "minio", "The MinIO server program.")
ROUNDS = flags.DEFINE_integer("rounds", 3, "Trials of each way.")
POLICY = sp.MaxShardSizePolicy("128MiB")


def trial(options, folder, arrays):
    """The copies use s3fs's own concurrent put and get."""
    fs, local, fetched = s3fs.S3FileSystem(**options), f"{folder}/out", f"{folder}/in"
    ways = {
        "save directly": lambda: cio.save(
            "s3://bench/direct/ckpt", arrays, policy=POLICY, storage_options=options
        ),
        "save, then upload": lambda: (
            cio.save(f"{local}/ckpt", arrays, policy=POLICY, durable=False),
            fs.put(local, "bench/copied", recursive=True),
        ),
        "load directly": lambda: cio.load("s3://bench/direct/ckpt", storage_options=options),
        "download, then load": lambda: (
            fs.get("bench/copied", fetched, recursive=True),
            cio.load(f"{fetched}/ckpt"),
        ),
    }
    found = {name: measure(action) for name, action in ways.items()}
    fs.invalidate_cache()
    fs.rm(["bench/direct", "bench/copied"], recursive=True)
    return found


def main(_):
    rng = np.random.default_rng(0)
    arrays = {f"w{n}": rng.random((1024, 2048), np.float32) for n in range(64)}
    figures = collections.defaultdict(list)
    with (
        tempfile.TemporaryDirectory() as data,
        loopback.minio(MINIO.value, data) as url,
        loopback.delayed(url, 0.02) as slow,
    ):
        options = loopback.s3_options(slow)
        s3fs.S3FileSystem(**options).call_s3("create_bucket", Bucket="bench")
        for _ in range(ROUNDS.value):
            with tempfile.TemporaryDirectory() as folder:
                for name, found in trial(options, folder, arrays).items():
                    figures[name].append(found)
    for name, runs in figures.items():
        seconds, mib = zip(*runs, strict=True)
        spread = f"{min(seconds):.2f}-{max(seconds):.2f}"
        print(f"{name}: {statistics.median(seconds):.2f} s ({spread}), +{max(mib):.0f} MiB")


if __name__ == "__main__":
    app.run(main)
