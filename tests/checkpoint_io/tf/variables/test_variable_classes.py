"""Classes of variable that we take no short cut for, with stock TensorFlow as the oracle."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.distribute import sharded_variable, tpu_util, tpu_values
from tensorflow.python.distribute.tpu_replicated_variable import TPUReplicatedVariable
from tensorflow.python.tpu.tpu_embedding_v3 import TPUEmbeddingShardedVariable

import checkpoint_io as cio
from tests.support.files import VALUE
from tests.support.stock import restore_with, stock_load

NONE = tf.VariableAggregation.NONE
Plain = type(tf.Variable(0))


def on_each(strategy, make):
    parts = []
    for number, device in enumerate(strategy.extended.worker_devices):
        with tf.device(device):
            parts.append(make(number))
    return parts


def lazy(strategy, values):
    tracker = tpu_util.LazyVariableTracker()
    parts = on_each(
        strategy, lambda _: tpu_util.TPUUninitializedVariable(shape=values.shape, dtype=tf.float32)
    )
    whole = tpu_values.TPULazyDistributedVariable(
        strategy, parts, NONE, tpu_values.TPUOnWritePolicy(NONE)
    )
    for each in (whole, *parts):
        each._lazy_scope = tracker
    for part in parts:
        part._initial_value = tf.constant(values)
        tracker.add_uninitialized_var(part)
    return whole


def tpu_mirrored(strategy, values):
    parts = on_each(strategy, lambda _: tf.Variable(values))
    return tpu_values.TPUMirroredVariable(strategy, parts, NONE, None)


def tpu_distributed(strategy, values):
    parts = on_each(strategy, lambda _: tf.Variable(values))
    return tpu_values.TPUDistributedVariable(
        strategy, parts, NONE, tpu_values.TPUOnWritePolicy(NONE)
    )


def tpu_on_read(strategy, values):
    parts = on_each(strategy, lambda _: tf.Variable(values / 2))
    return tpu_values.TPUSyncOnReadVariable(strategy, parts, tf.VariableAggregation.SUM, None)


def embedding(strategy, values):
    parts = on_each(strategy, lambda number: tf.Variable(np.split(values, 2)[number]))
    return TPUEmbeddingShardedVariable(strategy, parts, NONE, None)


class Negated(Plain):
    """It holds the negative of its value."""

    def read_value_no_copy(self):
        return -super().read_value_no_copy()

    def _restore_from_tensors(self, tensors):
        return self.assign(-tensors["VARIABLE_VALUE"])


class NegatedKeras(keras.Variable):
    def _serialize_to_tensors(self):
        return {"VARIABLE_VALUE": -self.value}

    def _restore_from_tensors(self, tensors):
        self.assign(-tensors["VARIABLE_VALUE"])


class Unchanged(Plain):
    pass


MAKERS = {
    "lazy": lazy,
    "tpu_mirrored": tpu_mirrored,
    "tpu_distributed": tpu_distributed,
    "tpu_on_read": tpu_on_read,
    "tpu_replicated": lambda s, x: TPUReplicatedVariable(on_each(s, lambda _: tf.Variable(x))[:1]),
    "embedding": embedding,
    "negated": lambda _, x: Negated(-x),
    "negated_keras": lambda _, x: NegatedKeras(-x),
    "keras_over_lazy": lambda s, x: keras.Variable(lazy(s, x), shape=x.shape),
    "unchanged": lambda _, x: Unchanged(x),
    "partitioned": lambda _, x: sharded_variable.ShardedVariable([*map(Unchanged, np.split(x, 2))]),
}
# Large enough for the way into a listed class to be in place.
VALUES = np.arange(1 << 18, dtype="f4").reshape(-1, 4)


@pytest.fixture(params=MAKERS)
def make(request, cpus):
    strategy = tf.distribute.MirroredStrategy(cpus[:2])
    return lambda values: MAKERS[request.param](strategy, values)


def used(variable):
    """A lazy variable gets its initial value at its first use, unless it has been restored."""
    if isinstance(
        inner := getattr(variable, "_value", variable), tpu_values.TPULazyDistributedVariable
    ):
        inner.read_value()
    return variable


def value_of(variable, prefix):
    return stock_load(tf.train.Checkpoint(v=used(variable)).write(prefix + "-oracle"))["v" + VALUE]


@pytest.mark.parametrize("in_place", [True, False])
def test_restoring(make, in_place, prefix):
    tf.train.Checkpoint(v=tf.Variable(VALUES)).write(prefix)
    v = make(VALUES * 0)
    cio.Checkpoint(v=v).read(prefix, cio.CheckpointOptions(in_place=in_place)).assert_consumed()
    np.testing.assert_array_equal(value_of(v, prefix), VALUES)


def test_saving_in_a_graph_and_by_name(make, prefix):
    v, plain = used(make(VALUES)), tf.Variable(VALUES * 0)
    restore_with("stock", cio.Checkpoint(v=v).write(prefix), v=plain)
    np.testing.assert_array_equal(plain, VALUES)
    np.testing.assert_array_equal(stock_load(cio.save(prefix, {"v": v}))["v"], VALUES)


@pytest.mark.parametrize("name", ["lazy", "embedding", "unchanged", "partitioned"])
def test_another_shape_is_refused_first_or_resized(name, cpus, prefix):
    cio.Checkpoint(a=tf.Variable(1.0), v=tf.Variable(VALUES[:2])).write(prefix)
    v = used(MAKERS[name](tf.distribute.MirroredStrategy(cpus[:2]), -VALUES[:6]))
    checkpoint = cio.Checkpoint(a=tf.Variable(0.0), v=v)
    with pytest.raises(cio.MismatchError, match="saved with shape"):
        checkpoint.read(prefix)
    assert checkpoint.a == 0
    checkpoint.read(prefix, cio.CheckpointOptions(rules=cio.RestoreRules(resize="keep")))
    np.testing.assert_array_equal(value_of(v, prefix), [*VALUES[:2], *-VALUES[2:6]])


def test_a_variable_of_several_tensors_has_no_one_name(prefix):
    class Pair(Plain):
        def _serialize_to_tensors(self):
            return {"low": self[0], "high": self[1]}

    with pytest.raises(TypeError, match="does not save itself as one tensor"):
        cio.save(prefix, {"v": Pair([1, 2])})
