"""`Checkpoint`, its manager and its options are each one class, whatever has been imported."""

import copy
import gc
import inspect
import pickle
import weakref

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


def test_the_options_show_their_arguments():
    assert "memory_budget" in inspect.signature(cio.CheckpointOptions).parameters


class Stock(tf.train.Checkpoint):
    def __init__(self, **objects):
        super().__init__(own=tf.Variable(1), **objects)


def test_a_stock_subclass_may_be_a_later_base(prefix):
    class Both(cio.Checkpoint, Stock):
        pass

    assert len(Both(v=tf.Variable(2)).read(Both(v=tf.Variable(3)).write(prefix)).report.loaded) == 2
    with pytest.raises(TypeError, match="first among the bases"):
        type("Hidden", (Stock, cio.Checkpoint), {})


def test_a_subclass_is_announced_once_and_is_freed():
    announced = []

    class Registering(cio.Checkpoint):
        def __init_subclass__(cls, tag):
            announced.append(tag)

    class Mine(Registering, tag="mine"):
        pass

    Mine()
    reference = weakref.ref(Mine)
    del Mine
    gc.collect()
    assert (announced, reference()) == (["mine"], None)


def test_another_format_is_refused_by_name(tmp_path):
    (tmp_path / "model.keras").write_bytes(b"PK")
    with pytest.raises(cio.CheckpointError, match="in the Keras format"):
        cio.Checkpoint().restore(tmp_path / "model.keras")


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
        for make in (keras.Variable, tf.Variable):
            outer = cio.Checkpoint()
            manager = cio.CheckpointManager(outer, f"{sys.argv[1]}/{make.__module__}", 1)
            outer.title, outer.step = "text", make(1.0)
            outer.inner = inner = cio.Checkpoint(w=make(3.0))
            saved = cio.load(manager.save())
            assert (saved["inner/w/.ATTRIBUTES/VARIABLE_VALUE"], outer.title) == (3, "text")
        outer.empty = cio.Checkpoint()
        outer.empty.w = tf.Variable(4.0)
        prefix = outer.write(sys.argv[1] + "/nested")
        assert cio.load(prefix)["empty/w/.ATTRIBUTES/VARIABLE_VALUE"] == 4
        deferred = cio.Checkpoint()
        deferred.read(prefix).expect_partial()
        deferred.step = tf.Variable(0.0)
        assert deferred.step.numpy() == 1
        outer.inner = cio.Checkpoint(w=keras.Variable(1.0))
        with pytest.raises(ValueError, match="cannot reach the state in 'inner'"):
            outer.write(prefix)
        with pytest.raises(ValueError, match="cannot reach the state in 'v/1'"):
            cio.Checkpoint(v=[keras.Variable(1.0), tf.Variable(1.0)])
        module = tf.Module()
        module.dense = keras.layers.Dense(1)
        with pytest.raises(ValueError, match="cannot reach the state in 'module/dense'"):
            cio.Checkpoint(module=module).write(sys.argv[1])
    """
    run_python(script, prefix, env={"KERAS_BACKEND": "jax"})
