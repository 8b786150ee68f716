"""What an incremental save reuses, and that each checkpoint stands alone."""

import concurrent.futures
import errno
import json
import os
import pathlib
import shutil
import sys

import numpy as np
import pytest
import tensorflow as tf

import checkpoint_io as cio
import sharding_policies as sp
from checkpoint_io.bundle import checksums, index_reader, index_writer
from checkpoint_io.cluster import shares
from checkpoint_io.cluster.team import Team
from checkpoint_io.runtime.settings import Settings
from checkpoint_io.save.reuse import comparing
from checkpoint_io.save.running import SaveJob, run_save
from checkpoint_io.storage import locate
from checkpoint_io.storage.objects import s3
from checkpoint_io.transfer.sources import array_source
from harness import loopback
from sharding_policies.validation import lay_out
from tests.support.arrays import MIB, bits, noise, random_array
from tests.support.board import MemoryBoard
from tests.support.files import VALUE, data_files, file_sizes, inodes
from tests.support.incremental import assert_holds, model, plan_of, reused, save
from tests.support.processes import run_python
from tests.support.stock import DTYPES, stock_read


@pytest.mark.parametrize("first", [save, cio.save], ids=["incremental", "full"])
def test_only_changed_rows_and_tensors_are_written(first, tmp_path):
    arrays, totals = model(6000), []
    a = first(str(tmp_path / "a"), arrays)
    arrays["table"][2600:2610] += 1
    arrays["trained"] += 1
    planned = cio.plan(arrays, base=a)
    b = save(tmp_path / "b", arrays, a, progress=lambda _, total: totals.append(total))
    assert inodes(a) < inodes(b)
    assert planned.file_sizes == file_sizes(b)
    assert planned.written_bytes == plan_of(b).written_bytes == totals[-1] == 2 * MIB + 4000
    assert "1 reused" in str(planned)
    assert [{*s.pieces} for s in planned.shards] == [{*s.pieces} for s in plan_of(b).shards]
    (tmp_path / "away").mkdir()
    for path in tmp_path.glob("b.*"):
        shutil.copy(path, tmp_path / "away")
    for path in tmp_path.glob("a.*"):
        path.unlink()
    assert_holds(b, arrays)
    assert_holds(str(tmp_path / "away" / "b"), arrays)
    part = cio.open_checkpoint(b).read("table", np.s_[4000:4003])
    np.testing.assert_array_equal(part, arrays["table"][4000:4003])


def test_a_change_that_keeps_the_checksum_is_found(tmp_path):
    old = noise([4096], "u1")
    new = old.copy()
    new[100:105] ^= np.frombuffer(bytes.fromhex("f176ec0501"), "u1")  # The CRC's polynomial.
    assert checksums.crc(old) == checksums.crc(new)
    assert_holds(save(tmp_path / "b", {"w": new}, save(tmp_path / "a", {"w": old})), {"w": new})


@pytest.mark.parametrize(
    "change",
    [
        lambda w: w.view("f4"),
        lambda w: w.reshape(1024, -1),
        lambda w: w.reshape(-1),
        lambda w: w[:-700],
        lambda w: np.concatenate([w, w[:9]]),
        lambda w: w[:, :-1],
        lambda w: w.astype(">i4"),
        np.asfortranarray,
        lambda w: w[:0],
    ],
)
def test_the_same_bytes_in_another_form(change, tmp_path):
    arrays = model(2048)
    a = save(tmp_path / "a", arrays)
    arrays["table"] = change(arrays["table"])
    b = save(tmp_path / "b", arrays, a)
    assert_holds(b, {**arrays, "table": arrays["table"].astype(arrays["table"].dtype.name)})


def test_every_dtype_is_reused_and_stock_reads_it(tmp_path):
    arrays = {name: random_array(name, [7, 5]) for name in DTYPES}
    arrays |= {"empty": np.zeros([0, 3]), "scalar": np.float32(2)}
    b = save(tmp_path / "b", arrays, save(tmp_path / "a", arrays))
    assert (reused(b), plan_of(b).written_bytes) == ([True, False], 0)
    for name in DTYPES:
        assert bits(cio.load(b)[name]) == bits(arrays[name])
        assert stock_read(b, name, sp.dtypes.BY_NAME[name].code).shape == (7, 5)


def test_what_stock_cannot_join_is_reused_only_whole(tmp_path):
    words = np.array([bytes([n]) * 30_000 for n in range(200)], object)
    arrays = {"half": noise([6000, 512], "f2"), "words": words, **model(12_000)}
    a = save(tmp_path / "a", arrays)
    arrays["half"][0, 0], words[-1] = 1, b"x" * 30_000
    b = save(tmp_path / "b", arrays, a)
    assert [piece.key for piece in plan_of(b).shards[1].pieces] == ["half", "words"]
    c = save(tmp_path / "c", arrays, b)
    assert reused(c) == [True, True]
    assert_holds(c, arrays)


def test_frozen_and_trained_weights_are_split_after_one_save(prefix):
    arrays, written = {"frozen": noise([1000]), "trained": np.zeros(1000, "f4")}, []
    for _ in range(4):
        arrays["trained"] += 1
        written.append(plan_of(save(prefix, arrays)).written_bytes)
    assert (written, file_sizes(prefix)) == ([8000, 8000, 4000, 4000], [4000, 4000])
    assert_holds(prefix, arrays)


def test_scattered_updates_give_a_full_save_after_a_sample(prefix, monkeypatch):
    monkeypatch.setattr(comparing, "_SMALLEST_SAMPLED", MIB)
    arrays = {"table": model()["table"]}
    save(prefix, arrays)
    arrays["table"][::100] += 1
    monkeypatch.delattr(comparing, "changed_blocks")
    assert plan_of(save(prefix, arrays)) == cio.plan(arrays)
    assert_holds(prefix, arrays)


def test_caps_and_groups_hold_for_every_file(prefix, warnings_logged):
    policy = sp.GroupByPolicy(["t*"], within=sp.MaxShardSizePolicy("9MiB"))
    arrays = model(6000)
    save(prefix, arrays, policy=policy)
    for row in range(0, 6000, 700):
        arrays["table"][row] += 1
        arrays["trained"] += 1
        arrays["frozen"][0, 0] = row // 2000
        shards = plan_of(save(prefix, arrays, policy=policy)).shards
        assert any(shard.reused for shard in shards)
        assert max(file_sizes(prefix)) <= 9 * MIB
        assert all(len({piece.key[0] for piece in shard.pieces}) == 1 for shard in shards)
    assert_holds(prefix, arrays)
    assert len(warnings_logged()) == 1  # That the first save had no base.


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (sp.MaxShardSizePolicy("1GB"), sp.MaxShardSizePolicy("2GB")),
        (sp.GroupByPolicy(lambda t: t.key == "a"), sp.GroupByPolicy(lambda t: 0)),
    ],
)
def test_another_policy_gives_a_full_save(old, new, tmp_path):
    arrays = {key: noise([99]) for key in "abc"}
    b = save(tmp_path / "b", arrays, save(tmp_path / "a", arrays, policy=old), policy=new)
    assert plan_of(b) == cio.plan(arrays, new)


def test_a_plan_with_a_base_needs_values(prefix):
    with pytest.raises(TypeError, match="needs the values"):
        cio.plan([sp.TensorInfo("a", "int8", [3])], base=prefix)


def test_refused_links_mean_a_full_write_and_one_warning(tmp_path, monkeypatch, warnings_logged):
    def refuse(*_):
        raise OSError(errno.EXDEV, "other device")

    arrays = model()
    last = cio.save(str(tmp_path / "step-0" / "ckpt"), arrays)
    monkeypatch.setattr(os, "link", refuse)
    for step in (1, 2):
        arrays["table"][step] += 1
        last = save(tmp_path / f"step-{step}" / "ckpt", arrays, last)
        assert not any(reused(last))
        assert_holds(last, arrays)
    (warning,) = warnings_logged()
    assert "cannot be linked or copied (other device)" in warning


def test_symbolic_links_in_the_base_are_resolved(tmp_path):
    arrays = model(9)
    save(tmp_path / "real" / "a", arrays)
    for path in (tmp_path / "real").iterdir():
        (tmp_path / path.name).symlink_to(path)
    b = save(tmp_path / "b", arrays, tmp_path / "a")
    shutil.rmtree(tmp_path / "real")
    assert reused(b) == [True]
    assert_holds(b, arrays)


def test_stores_copy_on_their_side(remote, tmp_path, monkeypatch, warnings_logged):
    monkeypatch.setattr(s3, "_COPY_PART_BYTES", 5 * MIB)
    arrays, where = model(), {"storage_options": remote.options}
    a = save(remote.folder + "/a", arrays, cio.save(str(tmp_path / "a"), arrays), **where)
    assert "another storage" in warnings_logged()[0]
    arrays["table"][0] += 1
    b = save(remote.folder + "/b", arrays, a, **where)
    locate(a, remote.options).storage.delete(a)
    assert reused(b, **where) == [True, False]
    assert reused(save(b, arrays, **where), **where) == [True, True]
    loaded = cio.load(b, **where)
    assert all(bits(loaded[key]) == bits(arrays[key]) for key in arrays)


@pytest.mark.parametrize("status", [403, 501])
def test_a_store_that_refuses_copies(status, moto_store, warnings_logged):
    arrays, puts = model(9), []

    def meddle(method, path):
        if method == "PUT" and "/b.data" in path:
            puts.append(path)
            return status if len(puts) == 1 else None
        return None

    a = cio.save(moto_store.folder + "/a", arrays, storage_options=moto_store.options)
    with loopback.Proxy(moto_store.options["endpoint_url"], meddle) as proxy:
        where = {"storage_options": moto_store.through(proxy.url).options}
        b = save(moto_store.folder + "/b", arrays, a, **where)
        assert (reused(b, **where), cio.verify(b, **where).ok) == ([False], True)
    assert "cannot be linked or copied" in warnings_logged()[0]


def test_each_worker_reuses_its_share_and_another_team_writes_in_full(tmp_path):
    table = noise([9000, 1024], "i4")

    def save_together(number, size):
        prefix, boards = str(tmp_path / f"ckpt-{number}"), MemoryBoard.for_team(size)

        def work(rank):
            sources = shares.share_of([array_source("a", table, False)], rank, size, True)
            layout = lay_out(sp.ShardByTaskPolicy(), [source.info for source in sources])
            team, settings = Team(boards[rank], 60), Settings.of(durable=False)
            run_save(SaveJob(locate(prefix), layout, sources, settings, team, incremental=True))

        with concurrent.futures.ThreadPoolExecutor(size) as pool:
            list(pool.map(work, range(size)))
        assert_holds(prefix, {"a": table})
        return reused(prefix)

    assert save_together(1, 2) == [False, False]
    table[0] += 1
    assert save_together(2, 2) == [True, False, True]
    assert save_together(3, 3) == [False] * 3


@pytest.mark.parametrize(
    ("manager_class", "device"),
    [(cio.CheckpointManager, "/device:XLA_CPU:0"), (tf.train.CheckpointManager, "CPU:0")],
)
def test_managers_reuse_across_a_restart_and_in_the_background(manager_class, device, tmp_path):
    table, options = noise([3072, 1024], "i4"), cio.CheckpointOptions(incremental=True)
    options.enable_async = manager_class is cio.CheckpointManager
    for _ in range(2):
        with tf.device(device):
            variable = tf.Variable(table)
        checkpoint = cio.Checkpoint(table=variable, data=iter(tf.data.Dataset.range(9)))
        manager = manager_class(checkpoint, str(tmp_path), 1)
        manager.restore_or_initialize()
        table[5] += 1
        variable.assign(table)
        last = manager.save(options=options)
        variable.assign(table * 0)
        checkpoint.sync()
    assert reused(last) == [True, False]
    assert plan_of(last).written_bytes < 3 * MIB
    assert data_files(str(tmp_path / "ckpt-1")) == []
    assert cio.plan(checkpoint, base=last).written_bytes > table.nbytes
    fresh = tf.train.Checkpoint(table=variable, data=iter(tf.data.Dataset.range(9)))
    fresh.restore(last).assert_consumed()
    assert bits(variable) == bits(table)


@pytest.mark.slow
def test_a_keras_fit_with_frozen_layers(tmp_path):
    import keras

    def fit(epochs):
        keras.utils.set_random_seed(epochs)
        layers = [keras.layers.Dense(500, trainable=False), keras.layers.Dense(1)]
        network = keras.Sequential([keras.Input([500]), *layers])
        network.compile("adam", "mse")
        callback = cio.ShardedCheckpoint(tmp_path, options=cio.CheckpointOptions(incremental=True))
        network.fit(np.ones([4, 500]), np.ones(4), epochs=epochs, callbacks=[callback], verbose=0)
        return network.layers[0].kernel

    assert bits(fit(1)) == bits(fit(2))
    assert plan_of(tmp_path).written_bytes < sum(plan_of(tmp_path).file_sizes) / 50


def test_tensorflows_own_ops_write_in_full_and_say_so(prefix, warnings_logged):
    checkpoint, options = (
        cio.Checkpoint(w=tf.Variable(1.0)),
        cio.CheckpointOptions(incremental=True),
    )
    tf.function(lambda: checkpoint.write(prefix, options), autograph=False)()
    assert not any(reused(prefix))
    assert "written in full" in warnings_logged()[0]


def test_a_base_starts_off_an_incremental_run_and_stock_can_overwrite_it(tmp_path):
    checkpoint = cio.Checkpoint(frozen=tf.Variable(noise([9999])), other=tf.Variable([0.0] * 999))
    start = checkpoint.write(str(tmp_path / "start"))
    options = cio.CheckpointOptions(incremental=True, base=pathlib.Path(start))
    checkpoint.other.assign([1.0] * 999)
    first, second = (checkpoint.save(str(tmp_path / "run" / "ckpt"), options) for _ in range(2))
    assert inodes(start) < inodes(first) < inodes(second)
    tf.train.Checkpoint(frozen=tf.Variable(1)).write(start)
    assert bits(cio.load(second)["frozen" + VALUE]) == bits(checkpoint.frozen)


def test_partitions_and_stock_callbacks(tmp_path):
    def partitioned(scale):
        parts = [tf.Variable(tf.fill([50, 8], np.float16(n * scale))) for n in range(1, 9)]
        return tf.__internal__.distribute.ShardedVariable(parts)

    policy = tf.train.experimental.ShardByTaskPolicy()
    checkpoint = cio.Checkpoint(w=partitioned(1))
    for _ in range(2):
        checkpoint.w.variables[3].assign_add(tf.ones([50, 8], tf.float16))
        options = cio.CheckpointOptions(policy=policy, incremental=True)
        last = checkpoint.write(str(tmp_path / "ckpt"), options)
    assert reused(last) == [True, False]
    other = tf.train.Checkpoint(w=partitioned(0))
    other.read(last).assert_consumed()
    assert list(map(bits, other.w.variables)) == list(map(bits, checkpoint.w.variables))


def test_other_saves_store_no_digests_and_odd_digests_are_refused(prefix):
    path = pathlib.Path(cio.save(prefix, {"w": noise([9])}) + ".index")
    index = index_reader.parse_index(path.read_bytes())
    (piece,) = index.tensors["w"].pieces
    assert (piece.digests, index.header.lineage) == (b"", None)
    piece.digests = b"short"
    path.write_bytes(index_writer.IndexWriter(index.tensors.values(), "").encode(1))
    with pytest.raises(cio.CorruptCheckpointError, match="digests that do not fit"):
        cio.load(prefix)


def test_what_this_release_stored_is_read_and_reused(tmp_path):
    stored = pathlib.Path(__file__).with_name("format1")
    base = str(shutil.copytree(stored, tmp_path / "old") / "ckpt")
    arrays = {"frozen": np.arange(50, dtype="i4"), "step": np.int32(2), "name": b"run"}
    assert_holds(base, arrays)
    assert (reused(base), reused(save(tmp_path / "new", arrays, base))) == (
        [True, False],
        [True] * 2,
    )


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_memory_bound(prefix):
    script = """
        import json, sys, numpy as np, checkpoint_io as cio
        from harness.measuring import measure

        arrays, prefix = {"w": np.ones((1 << 16, 1024), "f").T}, sys.argv[1]
        cio.save(prefix, arrays, durable=False)
        step = lambda: cio.save(prefix, arrays, base=prefix, memory_budget="8MiB", durable=False)
        print(json.dumps([(arrays["w"][n].fill(2), measure(step))[1][1] for n in (0, 500)]))
    """
    assert max(json.loads(run_python(script, prefix).stdout)) <= 8 + 64
    assert reused(prefix) == [True, True, False]
