"""Registered savers use TensorFlow's ops, which never see the bucket."""

import tempfile

import numpy as np
import tensorflow as tf

import checkpoint_io as cio
import sharding_policies as sp
from tests.support.registered_saver import Stack
from tests.support.stores import names


def test_a_saver_that_writes_no_file_round_trips(moto_store):
    def embedding():
        api = tf.tpu.experimental.embedding
        table = api.TableConfig(vocabulary_size=4, dim=2)
        made = api.TPUEmbedding(api.FeatureConfig(table), api.SGD(0.1))
        made.build()
        return made, made.embedding_tables[table]

    options = cio.CheckpointOptions(storage_options=moto_store.options)
    (saved, values), (fresh, restored) = embedding(), embedding()
    prefix = cio.Checkpoint(e=saved).write(f"{moto_store.folder}/ckpt", options)
    cio.Checkpoint(e=fresh).read(prefix, options).assert_consumed()
    np.testing.assert_array_equal(restored, values)


def test_a_saver_that_writes_a_bundle_round_trips(moto_store, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    options = cio.CheckpointOptions(
        storage_options=moto_store.options, policy=sp.MaxShardSizePolicy(3000)
    )
    values = np.arange(999.0, dtype="f")
    saved = cio.Checkpoint(stack=Stack(values), v=tf.Variable(-values))
    prefix = saved.write(f"{moto_store.folder}/ckpt", options)
    fresh = cio.Checkpoint(stack=Stack([]), v=tf.Variable(0 * values))
    fresh.read(prefix, options).assert_consumed()
    np.testing.assert_array_equal([fresh.stack.values, -fresh.v], [values, values])
    assert {name.split(".")[0] for name in names(moto_store)} == {"ckpt"}
    assert not list(tmp_path.glob("*/saver*"))
