"""Inputs on which TensorFlow's own size policy hangs, drops data or writes what it cannot read."""

import resource

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.experimental import dtensor

import checkpoint_io as cio
import sharding_policies as sp
from tests.support.arrays import bits, random_array
from tests.support.files import VALUE, file_sizes
from tests.support.stock import restore_with, save_with, stock_load

ShardedVariable = tf.__internal__.distribute.ShardedVariable
pytestmark = pytest.mark.parametrize("saver", ["stock", "ours"])
LOADERS = ("stock", "ours")


def round_trip(saver, prefix, cap, array):
    save_with(saver, prefix, sp.MaxShardSizePolicy(cap), v=tf.Variable(array))
    for loader in LOADERS:
        blank = np.full(array.shape, b"", object) if array.dtype == object else np.zeros_like(array)
        restore_with(loader, prefix, v=(variable := tf.Variable(blank)))
        assert bits(variable) == bits(array)


@pytest.mark.parametrize(
    "dtype", ["float16", "uint16", "uint32", "uint64", "float8_e4m3fn", "float8_e5m2"]
)
def test_dtypes_that_stock_cannot_reassemble(saver, prefix, dtype):
    round_trip(saver, prefix, 1 << 19, random_array(dtype, (1024, 1024)))


def test_a_table_with_string_keys(saver, prefix):
    def table():
        return tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)

    keys, full = tf.constant([f"key {i}" for i in range(500)]), table()
    full.insert(keys, tf.range(500, dtype=tf.int64))
    save_with(saver, prefix, sp.MaxShardSizePolicy(1000), t=full)
    for loader in LOADERS:
        restore_with(loader, prefix, t=(empty := table()))
        assert empty.lookup(keys).numpy().tolist() == list(range(500))


@pytest.mark.parametrize(("shape", "cap"), [((2, 2), 4), ((100, 100, 100), 39_999)])
def test_no_slab_along_one_axis_fits(saver, prefix, shape, cap):
    round_trip(saver, prefix, cap, random_array("float32", shape))
    plan = cio.open_checkpoint(prefix).plan
    assert all(s.nbytes <= cap for s in plan.shards if s.pieces[0].key == "v" + VALUE)


@pytest.mark.parametrize(
    ("dtype", "shape", "cap"),
    [
        ("float32", (1,), 3),
        ("float32", (0,), 100),
        ("string", (1, 2), 100),
        ("string", (0,), 100),
        ("int4", (30, 30), 200),
        ("float32", (2,) * 9, 200),
    ],
)
def test_tiny_empty_and_odd_tensors(saver, prefix, dtype, shape, cap):
    round_trip(saver, prefix, cap, random_array(dtype, shape))


def test_a_dataset_iterator(saver, prefix):
    data = tf.data.Dataset.range(50).shuffle(20, seed=1)
    iterator = iter(data)
    next(iterator)
    save_with(saver, prefix, sp.MaxShardSizePolicy(100), it=iterator)
    rest = [int(x) for x in iterator]
    for loader in LOADERS:
        restore_with(loader, prefix, it=(resumed := iter(data)))
        assert [int(x) for x in resumed] == rest


def test_a_dtensor_variable(saver, prefix, cpus):
    layout = dtensor.Layout(
        ["x", dtensor.UNSHARDED], dtensor.create_mesh([("x", 2)], devices=cpus[:2])
    )
    array = random_array("float32", (8, 50))

    def variable(values):
        return dtensor.DVariable(dtensor.pack(np.split(values, 2), layout))

    save_with(saver, prefix, sp.MaxShardSizePolicy(500), v=variable(array))
    for loader in LOADERS:
        restore_with(loader, prefix, v=(restored := variable(np.zeros_like(array))))
        assert bits(np.concatenate(dtensor.unpack(restored.read_value()))) == bits(array)


@pytest.mark.parametrize("policy", [sp.ShardByTaskPolicy(), sp.MaxShardSizePolicy(100)], ids=repr)
def test_an_empty_sharded_variable(saver, prefix, policy):
    def variable():
        return ShardedVariable([tf.Variable(tf.zeros([1, 0])) for _ in range(2)])

    save_with(saver, prefix, policy, v=variable())
    assert stock_load(prefix)["v" + VALUE].shape == (2, 0)
    restore_with("ours", prefix, v=variable())
    restore_with("stock", prefix, v=tf.Variable(tf.zeros([2, 0])))


def test_the_cap_counts_the_object_graph(saver, prefix):
    round_trip(saver, prefix, 1000, random_array("float32", (250,)))
    assert max(file_sizes(prefix)) <= 1000


def test_the_cap_counts_string_framing(saver, prefix, warnings_logged):
    strings = np.full(1000, b"x", object)
    round_trip(saver, prefix, 1000, strings)
    assert max(file_sizes(prefix)) == 2004
    assert "cannot reassemble string" in warnings_logged()[0]
    policy = sp.MaxShardSizePolicy(1000, stock_compatible=False)
    if saver == "stock":
        with pytest.raises(sp.PolicyError, match="refused"):
            save_with(saver, prefix, policy, v=tf.Variable(strings))
        return
    save_with(saver, prefix, policy, v=tf.Variable(strings))
    assert max(file_sizes(prefix)) <= 1000
    restore_with("ours", prefix, v=(restored := tf.Variable(np.full(1000, b"", object))))
    assert bits(restored) == bits(strings)


def test_many_strings(saver, prefix):
    round_trip(saver, prefix, "1MB", random_array("string", (100_000,)))


def test_caps_are_checked_when_the_policy_is_built(saver, prefix):
    for cap in (0, -1, "lots"):
        with pytest.raises(ValueError, match="max_shard_size"):
            sp.MaxShardSizePolicy(cap)
    round_trip(saver, prefix, "1MB", random_array("float32", (300_000,)))
    assert len(file_sizes(prefix)) == 2


def test_more_shards_than_open_files(saver, prefix):
    array = random_array("float32", (1030, 100))
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))
    try:
        save_with(saver, prefix, sp.MaxShardSizePolicy(400), v=tf.Variable(array))
        restore_with("ours", prefix, v=(variable := tf.Variable(np.zeros_like(array))))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert len(file_sizes(prefix)) > 1030
    assert bits(variable) == bits(array)
