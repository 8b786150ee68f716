"""Which bytes are copied to a mirror, and what becomes of damage."""

import functools
import itertools
import os
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

import checkpoint_io as cio
import sharding_policies as sp
from checkpoint_io.manager.mirror import reusing, sending
from tests.support.arrays import MIB, bits, noise, random_array
from tests.support.files import VALUE, data_files, flip, inodes, rot
from tests.support.incremental import reused
from tests.support.mirror import save, stalled, stock_value
from tests.support.stock import DTYPES, stock_load


@pytest.fixture
def sent():
    """A function that gives the bytes that have been copied since it was last called."""
    with mock.patch.object(sending, "_sum", wraps=sending._sum) as seen:

        def count():
            total = sum(call.args[2].size for call in seen.call_args_list)
            seen.reset_mock()
            return total

        yield count


def test_every_kind_of_value_arrives_in_every_store(places, store):
    def objects(make):
        values = {d: tf.Variable(make(d)) for d in ("float16", "string", "bool", "complex64")}
        big, empty = make("float32", (2500, 1024)), make("int32", (0, 3))
        batches = iter(tf.data.Dataset.range(9))
        return {**values, "big": tf.Variable(big), "empty": tf.Variable(empty), "it": batches}

    def manager_of(held):
        options = cio.CheckpointOptions(
            policy=sp.MaxShardSizePolicy("9MiB"), storage_options=store.options
        )
        checkpoint = cio.Checkpoint(**held)
        return cio.CheckpointManager(
            checkpoint, places.local, 1, options=options, mirror=store.folder
        )

    saved = objects(lambda dtype, shape=(7, 5): random_array(dtype, shape))
    manager = manager_of(saved)
    for _ in range(2):  # The second replaces the first, under other file names in a bucket.
        next(saved["it"])
        manager.save(1)
        manager.sync()
    places.wipe()
    other = np.random.default_rng(1)
    loaded = objects(lambda dtype, shape=(7, 5): random_array(dtype, shape, other))
    assert manager_of(loaded).restore_or_initialize() == f"{store.folder}/ckpt-1"
    assert int(next(loaded.pop("it"))) == 2
    assert [key for key in loaded if bits(loaded[key]) != bits(saved[key])] == []


def test_a_copy_has_the_same_bytes(places):
    manager = cio.TreeManager(
        places.local, 1, policy=sp.MaxShardSizePolicy(300), mirror=places.mirror
    )
    manager.save(1, {dtype: random_array(dtype, (9, 4)) for dtype in DTYPES})
    manager.sync()
    for path in places.local.glob("ckpt-*"):
        assert path.read_bytes() == (places.mirror / path.name).read_bytes()


def test_a_save_by_tensorflows_own_ops_is_copied(places):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        manager = places.manager(1)
        for step in (1, 2):
            session.run(manager.checkpoint.v.assign(step))
            manager.save()
            manager.sync()
    assert places.in_mirror() == {2: 2}


@pytest.mark.parametrize("harm", ["numbers", "strings", "short", "missing", "index"])
def test_damage_is_not_copied(places, harm, warnings_logged):
    manager = places.manager(1)
    manager.checkpoint.text = tf.Variable("some text")
    save(manager, 1)
    with stalled() as reached:
        save(manager, 2, sync=False)
        assert reached()
        save(manager, 3, sync=False)
        (path,) = data_files(f"{places.local}/ckpt-3")
        with open(path, "rb") as file:
            text = file.read().index(b"some text")
        {
            "numbers": lambda: flip(path),
            "strings": lambda: flip(path, text),
            "short": lambda: os.truncate(path, 9),
            "missing": lambda: os.unlink(path),
            "index": lambda: flip(f"{places.local}/ckpt-3.index", 30),
        }[harm]()
    for _ in range(2):
        with pytest.raises(tf.errors.DataLossError, match="ckpt-3"):
            manager.sync()
    assert places.in_mirror() == {2: 2}
    assert manager.latest_checkpoint == f"{places.mirror}/ckpt-2"
    assert sum("Not copying" in warning for warning in warnings_logged()) == 1
    save(manager, 4)
    assert places.in_mirror() == {4: 4}


def test_a_damaged_milestone_is_reported_once(places):
    save(places.manager(1, keep_every=2, mirror=None), 2, 3)
    flip(data_files(f"{places.local}/ckpt-2")[0])
    manager = places.manager(1, keep_every=2)
    with pytest.raises(cio.CheckpointError, match="lacks a checkpoint"):
        manager.sync()
    manager.sync()
    assert places.in_mirror() == {3: 3}


class Training:
    """A large table, of which each step changes one row."""

    def __init__(self, places, **settings):
        options = cio.CheckpointOptions(
            incremental=True,
            policy=sp.MaxShardSizePolicy("6MiB"),
            durable=False,
            **settings.pop("options", {}),
        )
        self.manager = places.manager(1, options=options, **settings)
        self.table = self.manager.checkpoint.table = tf.Variable(noise([3000, 1000], "i4"))
        self.manager.restore_or_initialize()

    def step(self, *steps, sync=True):
        for step in steps:
            self.table[step * 7].assign(tf.fill([1000], step))
            save(self.manager, step, sync=sync)


def test_only_new_files_are_copied(places, store, sent):
    start = functools.partial(
        Training, places, mirror=store.folder, options={"storage_options": store.options}
    )
    training = start()
    there, count = places.local.with_name("links"), itertools.count()
    there.mkdir()

    def new_bytes(step):
        """Of the files that no checkpoint had that was copied before. Links keep inodes apart."""
        known = {path.stat().st_ino for path in there.iterdir()}
        new = [
            p for p in data_files(f"{places.local}/ckpt-{step}") if os.stat(p).st_ino not in known
        ]
        for path in new:
            os.link(path, there / str(next(count)))
        return sum(map(os.path.getsize, new))

    training.step(1)
    assert sent() == new_bytes(1) > 11 * MIB
    with stalled() as reached:
        training.step(2, sync=False)
        assert reached()
        second = new_bytes(2)
        training.step(3, 4, sync=False)
    training.manager.sync()
    assert sent() == second + new_bytes(4) < 11 * MIB
    Training(places, mirror=None).step(5, 6)  # The mirror's base is gone from the folder.
    training = start()
    training.manager.sync()
    assert sent() == new_bytes(6) < 6 * MIB
    assert any(reused(f"{store.folder}/ckpt-6", storage_options=store.options))
    places.wipe()
    assert bits(start().table) == bits(training.table)


def test_milestones_that_arrive_late_share_files_too(places, sent):
    training = Training(places, mirror=None, keep_every=2)
    training.step(2, 4, 5)
    Training(places, keep_every=2).manager.sync()
    assert sent() < 24 * MIB
    assert inodes(f"{places.mirror}/ckpt-2") & inodes(f"{places.mirror}/ckpt-5")
    for name in ("ckpt-2", "ckpt-4", "ckpt-5"):
        here, there = (stock_load(f"{folder}/{name}") for folder in (places.local, places.mirror))
        assert bits(here["table" + VALUE]) == bits(there["table" + VALUE])


def test_a_file_of_the_same_size_with_other_bytes_is_not_reused(places):
    training = Training(places)
    training.step(1)
    # Where the table is cut anew, the file differs only in a block that is no longer whole.
    between = Training(places, mirror=None)
    between.manager = places.manager(1, mirror=None)
    between.manager.checkpoint.table = between.table
    between.table[0].assign(tf.fill([1000], -1))
    options = cio.CheckpointOptions(incremental=True, policy=sp.MaxShardSizePolicy("6MiB"))
    for path in places.local.glob("ckpt-1.data*"):
        path.unlink()  # So that the next save is written in full.
    between.manager.save(2, options=options)
    between.table[300].assign(tf.fill([1000], -2))
    between.manager.save(3, options=options)
    Training(places).manager.sync()
    assert bits(stock_load(f"{places.mirror}/ckpt-3")["table" + VALUE]) == bits(between.table)


@pytest.mark.parametrize("found_by", ["copies", "verify"])
def test_damage_at_the_mirror_is_not_inherited_for_ever(places, found_by):
    training = Training(places)
    training.step(1)
    rot(data_files(f"{places.mirror}/ckpt-1")[1], 3 * MIB)
    if found_by == "verify":
        assert not cio.verify(places.mirror).ok
    last = 33 if found_by == "copies" else 2
    training.step(*range(2, last + 1))
    assert cio.verify(places.mirror).ok and stock_value(places.mirror) == last


def test_each_file_is_compared_with_one_of_the_mirrors(places, sent):
    tree, policy = {"table": noise([40, 256], "i4").copy()}, sp.MaxShardSizePolicy(1024)
    settings = {"incremental": True, "policy": policy, "durable": False}
    manager = cio.TreeManager(places.local, 2, mirror=places.mirror, **settings)
    with mock.patch.object(reusing, "_pairs", wraps=reusing._pairs) as compared:
        for step in (1, 2):
            tree["table"][::10] += 1
            manager.save(step, tree)
            manager.sync()
    assert (compared.call_count, sent()) == (40, 44 * 1024)
