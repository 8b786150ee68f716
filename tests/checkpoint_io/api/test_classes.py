"""`Checkpoint`, its manager and its options are each one class, whatever has been imported."""

import copy
import pickle

import pytest
import tensorflow as tf

import checkpoint_io as cio
from tests.support.processes import run_python


class Counting(cio.Checkpoint):
    def __init__(self, early, late):
        self.early = early
        super().__init__()
        self.late = late


def test_instances_are_ours_and_tensorflows(tmp_path):
    checkpoint = cio.Checkpoint(v=tf.Variable(1))
    made = checkpoint, cio.CheckpointManager(checkpoint, tmp_path, 1), cio.CheckpointOptions()
    for instance in made:
        name = type(instance).__name__
        assert isinstance(instance, getattr(cio, name))
        assert isinstance(instance, getattr(tf.train, name))


def test_a_subclass_may_set_objects_before_and_after_our_constructor(prefix):
    Counting(tf.Variable(1), tf.Variable(2)).write(prefix)
    stock = tf.train.Checkpoint(early=tf.Variable(0), late=tf.Variable(0))
    stock.read(prefix).assert_consumed()
    assert (stock.early.numpy(), stock.late.numpy()) == (1, 2)


def test_a_checkpoint_can_be_part_of_a_stock_one(prefix):
    tf.train.Checkpoint(inner=cio.Checkpoint(v=tf.Variable(5))).write(prefix)
    assert cio.load(prefix)["inner/v/.ATTRIBUTES/VARIABLE_VALUE"] == 5


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda o: pickle.loads(pickle.dumps(o))]
)
def test_options_survive_a_copy(clone):
    cloned = clone(cio.CheckpointOptions(enable_async=True, durable=False))
    assert isinstance(cloned, cio.CheckpointOptions)
    assert isinstance(cloned, tf.train.CheckpointOptions)
    assert (cloned.enable_async, cloned.durable) == (True, False)


def test_the_same_classes_serve_both_frameworks_on_the_jax_backend(prefix):
    pytest.importorskip("jax")
    script = """
        import sys, pytest, checkpoint_io as cio
        before = cio.Checkpoint, cio.CheckpointManager, cio.CheckpointOptions
        early_options = cio.CheckpointOptions(durable=False)

        class Mine(cio.Checkpoint):
            def __init__(self, v):
                super().__init__(v=[v])

        import keras, tensorflow as tf
        assert before == (cio.Checkpoint, cio.CheckpointManager, cio.CheckpointOptions)
        for variable in (tf.Variable(1.0), keras.Variable(1.0)):
            for checkpoint in (cio.Checkpoint(v=[variable]), Mine(variable)):
                manager = cio.CheckpointManager(checkpoint, sys.argv[1], 1, options=early_options)
                assert isinstance(checkpoint, cio.Checkpoint)
                assert isinstance(manager, cio.CheckpointManager)
                assert manager.checkpoint is checkpoint
                manager.save()
                variable.assign(2.0)
                manager.restore_or_initialize()
                assert variable.numpy() == 1
        empty = cio.Checkpoint()
        empty.v = keras.Variable(3.0)
        assert list(cio.load(empty.write(sys.argv[1] + "/late")).values()).count(3.0) == 1
        with pytest.raises(ValueError, match="cannot reach the state in 'v/1'"):
            cio.Checkpoint(v=[keras.Variable(1.0), tf.Variable(1.0)])
        module = tf.Module()
        module.dense = keras.layers.Dense(1)
        with pytest.raises(ValueError, match="cannot reach the state in 'module/dense'"):
            cio.Checkpoint(module=module).write(sys.argv[1])
    """
    run_python(script, prefix, env={"KERAS_BACKEND": "jax"})
