"""Callbacks written for stock TensorFlow, and the dry run."""

import os

import numpy as np
import pytest
import tensorflow as tf

import checkpoint_io as cio
import sharding_policies as sp
from tests.support.arrays import bits
from tests.support.files import VALUE, file_sizes
from tests.support.stock import restore_with, save_with, stock_load

stock = tf.train.experimental


class Edited(stock.ShardingCallback):
    """One file per tensor, with the entry for "w" replaced by what a function returns."""

    description = "edited"

    def __init__(self, edit):
        self.edit = edit

    def __call__(self, shardable_tensors):
        return [
            {
                s.checkpoint_key: self.edit(s.tensor)
                if s.checkpoint_key[0] == "w"
                else {s.slice_spec: s.tensor}
            }
            for s in shardable_tensors
        ] + [{}]


@pytest.mark.parametrize("callback", [stock.ShardByTaskPolicy(), stock.MaxShardSizePolicy(400)])
def test_tensorflows_own_policies_give_the_same_files(callback, tmp_path):
    w = tf.Variable(tf.random.normal([50, 10]))
    sizes = [file_sizes(save_with(s, str(tmp_path / s), callback, w=w)) for s in ("stock", "ours")]
    assert sizes[0] == sizes[1]
    restore_with("stock", str(tmp_path / "ours"), w=(copy := tf.Variable(tf.zeros([50, 10]))))
    assert bits(copy) == bits(w)


@pytest.mark.parametrize("in_function", [False, True])
@pytest.mark.parametrize(
    ("callback", "value", "message"),
    [
        (Edited(lambda t: {}), np.ones(4), "Edited leaves out w/"),
        (Edited(lambda t: {"4 0,3": t[:3], "4 2,2": t[2:]}), np.ones(4), r"\[2:3\] more than once"),
        (Edited(lambda t: {"": tf.cast(t, tf.float32)}), np.ones(4), "from float64 to float32"),
        (Edited(lambda t: {"": tf.reshape(t, [2, 2])}), np.ones(4), "reshapes w/"),
        (Edited(lambda t: {"nonsense": t}), np.ones(4), "not a slice spec"),
        (stock.MaxShardSizePolicy(400), np.ones(1000, "f2"), "cannot reassemble float16"),
        (stock.MaxShardSizePolicy(400), np.ones(0), "leaves out w/"),
        (stock.MaxShardSizePolicy(4), np.ones((2, 2), "f4"), "never finish"),
        (stock.MaxShardSizePolicy(0), np.ones(2), "cannot use the size 0"),
    ],
)
def test_they_get_the_same_validation(callback, value, message, in_function, prefix, tmp_path):
    checkpoint, options = (
        cio.Checkpoint(w=tf.Variable(value)),
        cio.CheckpointOptions(policy=callback),
    )

    def write():
        checkpoint.write(prefix, options)

    with pytest.raises(sp.PolicyError, match=message):
        (tf.function(write, autograph=False) if in_function else write)()
    assert os.listdir(tmp_path) == []


def test_the_values_that_a_callback_returns_are_saved(prefix):
    save_with("ours", prefix, Edited(lambda t: {"": tf.round(t)}), w=tf.Variable([1.2]))
    assert stock_load(prefix)["w" + VALUE].tolist() == [1.0]


@pytest.mark.parametrize(
    "policy", [None, sp.MaxShardSizePolicy(500), stock.MaxShardSizePolicy(5000)]
)
def test_a_dry_run_gives_the_real_file_sizes(policy, prefix, tmp_path):
    checkpoint = cio.Checkpoint(
        w=tf.Variable(tf.ones([300])), s=tf.Variable(["a" * 200]), it=iter(tf.data.Dataset.range(3))
    )
    if isinstance(policy, stock.MaxShardSizePolicy):
        del checkpoint.it  # That policy cannot take an iterator.
    plan = cio.plan(checkpoint, policy)
    assert os.listdir(tmp_path) == []
    checkpoint.write(prefix, cio.CheckpointOptions(policy=policy))
    assert plan.file_sizes == file_sizes(prefix)
    assert f"w{VALUE} [0:" in str(plan)


def test_a_dry_run_on_metadata_allocates_nothing():
    huge = {"layer": {"w": tf.TensorSpec((1 << 20, 1 << 18), tf.float32)}, "b": np.ones(3, "i1")}
    plan = cio.plan(huge, sp.MaxShardSizePolicy("256GiB"))
    assert (len(plan.shards), sum(plan.file_sizes)) == (5, (1 << 40) + 3)
