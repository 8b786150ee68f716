"""Planning on metadata alone, and the commit of 1,024 simulated workers.

Run: python -m benchmarks.planning
"""

import json
import os
import tempfile
import time
import timeit

import numpy as np

import checkpoint_io as cio
import sharding_policies as sp
from checkpoint_io.bundle.checksums import BLOCK_BYTES
from checkpoint_io.bundle.index_writer import IndexWriter
from checkpoint_io.cluster import shares
from checkpoint_io.runtime.settings import Settings
from checkpoint_io.save import writer
from checkpoint_io.save.reports import by_tensor, encode, merge
from checkpoint_io.storage import locate
from checkpoint_io.transfer.sources import ArraySource
from sharding_policies.validation import lay_out

WORKERS = 1024


def policies():
    mesh = sp.Mesh({"x": 4})
    for count in (10_000, 100_000):
        tensors = [sp.TensorInfo(f"layer{n}/w", "float32", (16 + n % 50, 64)) for n in range(count)]
        for policy in (
            sp.MaxShardSizePolicy("1MB"),
            sp.BalancedPolicy(64),
            sp.MeshPolicy(mesh, {"w": sp.PartitionSpec("x")}),
        ):
            yield f"{count:,} tensors", tensors, policy
    for count in (2_500, 25_000):
        yield (
            f"{count:,} slices of one",
            [sp.TensorInfo("w", "float32", (count, 256))],
            sp.MaxShardSizePolicy(1024),
        )


def plan_one_worker(sources, rank):
    own = shares.share_of(sources, rank, WORKERS, stock_compatible=True)
    return own, lay_out(sp.MaxShardSizePolicy("500MB"), [source.info for source in own])


def cluster(folder):
    """All but the tensor bytes and the network: data files are empty, and checksums are zeros."""
    infos = [sp.TensorInfo(f"layer{n}/w", "float32", (16384, 8192)) for n in range(1863)]
    sources = [ArraySource(info, np.broadcast_to(np.float32(0), info.shape)) for info in infos]
    planning = min(timeit.repeat(lambda: plan_one_worker(sources, 7), number=1, repeat=3))
    location, reports, loads, files = locate(os.path.join(folder, "ckpt")), [], [], 0
    for rank in range(WORKERS):
        own, layout = plan_one_worker(sources, rank)
        pieces = []
        for cuts in layout.shards:
            for entry in writer._arrange(files, cuts, own, location.storage, Settings()).entries:
                piece = entry.stored
                blocks = (
                    piece.offset + piece.size - 1
                ) // BLOCK_BYTES - piece.offset // BLOCK_BYTES
                piece.block_bytes, piece.block_crcs = BLOCK_BYTES, bytes(4 * blocks)
                pieces.append((entry.tensor, piece))
            files += 1
        loads.append(sum(piece.size for _, piece in pieces))
        reports.append(json.dumps(encode(by_tensor(layout.tensors, pieces), phases=())))
    transaction = location.storage.begin(location.path, files, durable=True)
    for shard in range(files):
        transaction.create(shard, 0).discard()
    start = time.perf_counter()
    transaction.commit(IndexWriter(merge(list(map(json.loads, reports))), "").encode)
    transaction.close()
    committing, even = time.perf_counter() - start, sum(loads) / WORKERS
    print(f"{WORKERS:,} workers, {sum(loads) / 1e12:.2f} TB in {files:,} files")
    print(f"Each writes {min(loads) / even:.3f} to {max(loads) / even:.3f} of an even share")
    print(f"Each plans in {planning:.2f} s; the leader checks and commits in {committing:.2f} s")


if __name__ == "__main__":
    for label, tensors, policy in policies():
        seconds = timeit.timeit(lambda: cio.plan(tensors, policy), number=1)  # noqa: B023
        print(f"{label}, {type(policy).__name__}: planned and validated in {seconds:.2f} s")
    with tempfile.TemporaryDirectory() as scratch:
        cluster(scratch)
