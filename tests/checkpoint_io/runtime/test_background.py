import concurrent.futures
import gc
import os
import signal
import threading
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf

import checkpoint_io as cio
import sharding_policies as sp
from checkpoint_io.storage.local.store import LocalStorage
from tests.support.arrays import bits
from tests.support.files import VALUE
from tests.support.processes import run_python
from tests.support.stock import stock_load

ASYNC = cio.CheckpointOptions(enable_async=True)


@pytest.fixture
def gate(monkeypatch):
    """Holds every save before it writes, until it is set."""
    opened, begin = threading.Event(), LocalStorage.begin

    def held(*args):
        assert opened.wait(60)
        return begin(*args)

    monkeypatch.setattr(LocalStorage, "begin", held)
    yield opened
    opened.set()
    cio.Checkpoint().sync()


UPDATES = {
    "dense": lambda v: v.assign_add(tf.ones_like(v)),
    "sparse": lambda v: v.scatter_add(tf.IndexedSlices(tf.ones([1, 300]), [7])),
    "slice": lambda v: v[3].assign(v[3] + 1),
    "xla": tf.function(lambda v: v.assign(v + 1), jit_compile=True, autograph=False),
}


@pytest.mark.parametrize("before", UPDATES)
@pytest.mark.parametrize("after", UPDATES)
def test_the_file_holds_the_values_from_the_time_of_the_call(before, after, prefix, gate):
    v = tf.Variable(tf.zeros([300, 300]))
    UPDATES[before](v)
    expected, checkpoint = v.numpy(), cio.Checkpoint(v=v)
    checkpoint.write(prefix, ASYNC)
    UPDATES[after](v)
    assert not os.path.exists(prefix + ".index")
    gate.set()
    checkpoint.sync()
    np.testing.assert_array_equal(stock_load(prefix)["v" + VALUE], expected)
    assert (v.numpy() != expected).any()


def test_arrays_are_copied(prefix, gate):
    array = np.zeros(5)
    future = cio.save(prefix, {"a": array}, enable_async=True)
    array += 1
    assert not future.done()
    gate.set()
    assert future.result() == prefix
    assert not cio.load(prefix)["a"].any()


@pytest.mark.parametrize("call", ["restore", "load", "save"])
def test_the_next_call_waits(call, prefix, gate):
    checkpoint = cio.Checkpoint(v=tf.Variable(1))
    checkpoint.write(prefix, ASYNC)
    threading.Timer(0.2, gate.set).start()
    if call == "restore":
        cio.Checkpoint(v=tf.Variable(0)).read(prefix).assert_consumed()
    elif call == "load":
        cio.load(prefix)
    else:
        checkpoint.write(prefix + "2", ASYNC)
    assert stock_load(prefix)["v" + VALUE] == 1


def test_write_callbacks_run_once_after_the_commit(prefix, tmp_path):
    seen = []
    callbacks = [
        lambda path: seen.append(cio.load(path)["v" + VALUE]),
        lambda: seen.append("plain"),
    ]
    options = tf.train.CheckpointOptions(enable_async=True, experimental_write_callbacks=callbacks)
    checkpoint = cio.Checkpoint(v=tf.Variable(4))
    paths = [checkpoint.save(prefix, options) for _ in range(2)]
    checkpoint.sync()
    assert seen == [4, "plain"] * 2
    assert tf.train.latest_checkpoint(tmp_path) == paths[1] == prefix + "-2"


def test_a_failure_is_raised_once_at_the_next_call(prefix, tmp_path):
    (tmp_path / "file").touch()
    bad, checkpoint = str(tmp_path / "file" / "ckpt"), cio.Checkpoint(v=tf.Variable(1))
    checkpoint.write(bad, ASYNC)
    with pytest.raises(cio.CheckpointError, match="file/ckpt"):
        checkpoint.save(prefix)
    assert checkpoint.save(prefix).endswith("-1")
    with pytest.raises(cio.CheckpointError):
        cio.save(bad, {"a": 1}, enable_async=True).result()
    cio.save(prefix, {"a": 1})


def test_exit_waits_and_reports(prefix):
    script = """
        import sys, time, numpy as np, checkpoint_io as cio
        slowly = lambda *_: time.sleep(0.05)
        cio.save(sys.argv[1], {"a": np.ones(3 << 20)}, enable_async=True, progress=slowly)
    """
    run_python(script, prefix)
    assert cio.load(prefix)["a"].all()
    failed = run_python(script, prefix + ".index/x", check=False)
    assert failed.returncode == 1 and "the last background save failed" in failed.stderr


def test_only_an_unseen_failure_changes_the_exit_status_and_other_handlers_still_run(prefix):
    script = """
        import atexit, multiprocessing, sys
        atexit.register(print, "handled")
        import checkpoint_io as cio

        def job(looks):
            future = cio.save(sys.argv[1], {"a": 1}, enable_async=True, progress=lambda *_: 1 / 0)
            if looks:
                future.exception()

        for looks in (True, False):
            child = multiprocessing.get_context("fork").Process(target=job, args=(looks,))
            child.start()
            child.join()
            print(child.exitcode, flush=True)
        job(False)
    """
    done = run_python(script, prefix, check=False)
    assert (done.returncode, done.stdout.split()) == (1, ["0", "1", "handled"])


def test_each_snapshot_is_let_go_once_written(prefix, monkeypatch):
    copies, alive, real = [], [], cio.arrays.array_source

    def watching(*args):
        source = real(*args)
        copies.append(weakref.ref(source._array))
        return source

    def count(*_):
        gc.collect()
        alive.append(sum(ref() is not None for ref in copies))

    monkeypatch.setattr(cio.arrays, "array_source", watching)
    monkeypatch.setattr(LocalStorage, "write_threads", 1)
    arrays = {key: np.ones(100) for key in "abc"}
    cio.save(
        prefix, arrays, policy=sp.MaxShardSizePolicy(800), enable_async=True, progress=count
    ).result()
    assert alive == [2, 1, 0]


def test_a_progress_callback_does_not_wait_for_its_own_save(prefix):
    """It runs on the threads that write."""
    script = """
        import sys, numpy as np, checkpoint_io as cio
        old, seen = cio.save(sys.argv[1] + "-old", {"a": 7}), []
        cio.save(sys.argv[1], {"a": np.zeros(8 << 20)}, enable_async=True,
                 progress=lambda *_: seen.append(int(cio.load(old)["a"]))).result(60)
        assert seen == [7] * 16
    """
    assert not run_python(script, prefix).stdout
    assert cio.verify(prefix)


class OwnArray(tf.Module):
    def __init__(self, convert=lambda rows: rows):
        spare = np.zeros(4096, "u1")  # TensorFlow shares an array that is aligned like this.
        self.rows, self.convert = spare[-spare.ctypes.data % 64 :][:1024].view("f4"), convert

    def _serialize_to_tensors(self):
        return {"rows": self.convert(self.rows)}


class Subclassed(type(tf.Variable(0))):
    pass


def table(kind, keys, **more):
    made = getattr(tf.lookup.experimental, kind)(keys.dtype, tf.int64, -1, **more)
    made.insert(keys[:1], tf.constant([1], tf.int64))
    return made, lambda: made.insert(keys, tf.constant([2, 3], tf.int64))


def every_kind_of_state(cpus):
    """Each object with a function that changes it, by name."""
    numbers, words = tf.constant([1, 2], tf.int64), tf.constant(["a", "b"])
    mesh = sp.Mesh({"x": 2}, cpus[:2]).shard(sp.PartitionSpec("x"))
    with tf.distribute.MirroredStrategy(cpus[:2]).scope():
        mirrored = tf.Variable([0.0])
        on_read = tf.Variable([0.0], False, **ON_READ)
    variables = {
        "plain": tf.Variable([0.0]),
        "keras": keras.Variable([0.0]),
        "subclassed": Subclassed([0.0]),
        "mirrored": mirrored,
        "on_read": on_read,
        "dtensor": cio.place(np.zeros(2, "f4"), cio.convert_sharding(mesh, "dtensor")),
    }
    state = {name: (v, lambda v=v: v.assign(v + 1)) for name, v in variables.items()}
    text, blocks = tf.Variable(["old"]), cio.place(np.zeros(2, "f4"), mesh)
    iterator, generator = (
        iter(tf.data.Dataset.range(9).shuffle(4)),
        tf.random.Generator.from_seed(1),
    )
    array, aliased, python = OwnArray(), OwnArray(lambda x: tf.raw_ops.Identity(input=x)), Notes()
    return state | {
        "text": (text, lambda: text.scatter_update(tf.IndexedSlices(["new"], [0]))),
        "mesh": (blocks, lambda: blocks[1].assign([1.0])),
        "mutable": table("MutableHashTable", numbers),
        "mutable_words": table("MutableHashTable", words),
        "dense": table("DenseHashTable", numbers, empty_key=-1, deleted_key=-2),
        "dense_words": table("DenseHashTable", words, empty_key="", deleted_key="?"),
        "iterator": (iterator, lambda: next(iterator)),
        "generator": (generator, lambda: generator.normal([2])),
        "array": (array, lambda: array.rows.fill(1)),
        "aliased": (aliased, lambda: aliased.rows.fill(1)),
        "python": (python, lambda: setattr(python, "text", "new")),
    }


class Notes(tf.train.experimental.PythonState):
    text = "old"

    def serialize(self):
        return self.text

    def deserialize(self, string_value):
        self.text = string_value


ON_READ = {
    "synchronization": tf.VariableSynchronization.ON_READ,
    "aggregation": tf.VariableAggregation.SUM,
}


@pytest.mark.parametrize(
    "policy", [None, tf.train.experimental.ShardByTaskPolicy()], ids=["ours", "stock"]
)
def test_every_kind_of_state_and_the_path_are_those_of_the_call(
    policy, cpus, gate, tmp_path, monkeypatch
):
    def stored(prefix):
        return {key: bits(value) for key, value in cio.load(tmp_path / prefix).items()}

    state, told = every_kind_of_state(cpus), []
    checkpoint = cio.Checkpoint(**{name: obj for name, (obj, _) in state.items()})
    monkeypatch.chdir(tmp_path)
    checkpoint.save_counter.assign(1)
    gate.set()
    checkpoint.write("before", cio.CheckpointOptions(policy=policy))
    checkpoint.save_counter.assign(0)
    gate.clear()
    options = cio.CheckpointOptions(None, True, [lambda path: told.append(path)], policy=policy)
    assert checkpoint.save("run/ckpt", options) == "run/ckpt-1"
    for _, change in state.values():
        change()
    os.mkdir("elsewhere")
    os.chdir("elsewhere")
    gate.set()
    checkpoint.write(tmp_path / "after")
    before, after = stored("before"), stored("after")
    assert stored("run/ckpt-1") == before
    assert {key.split("/")[0] for key in before if before[key] != after[key]} >= set(state)
    assert told == [tf.train.latest_checkpoint(tmp_path / "run")] == [str(tmp_path / "run/ckpt-1")]
    assert os.listdir() == []


def test_a_tensor_that_is_saved_by_name_is_copied_too(prefix, gate):
    dense, change = table(
        "DenseHashTable", tf.range(2, dtype="int64"), empty_key=-1, deleted_key=-2
    )
    expected = dense.export()[1].numpy()
    future = cio.save(prefix, {"values": dense.export()[1]}, enable_async=True)
    change()
    gate.set()
    np.testing.assert_array_equal(cio.load(future.result())["values"], expected)


@pytest.mark.parametrize("enabled", [True, False])
def test_the_cycle_collector_is_left_alone(enabled, prefix):
    seen, checkpoint = set(), cio.Checkpoint(**{f"v{n}": tf.Variable(1) for n in range(50)})
    options = cio.CheckpointOptions(enable_async=True, progress=lambda *_: seen.add(gc.isenabled()))
    (gc.enable if enabled else gc.disable)()
    try:
        checkpoint.read(checkpoint.write(prefix, options), options)
        assert seen == {gc.isenabled()} == {enabled}
    finally:
        gc.enable()


def test_the_future_works_with_the_standard_library(prefix, gate):
    future, called = cio.save(prefix, {"a": 1}, enable_async=True), threading.Event()
    future.add_done_callback(lambda _: called.set())
    with pytest.raises(concurrent.futures.TimeoutError):
        future.result(0.01)
    assert future.running() and not future.cancel()
    gate.set()
    assert concurrent.futures.wait([future], 60).done == {future}
    assert called.wait(60) and future.exception() is None


def test_a_failure_is_kept_from_other_threads_and_from_a_handler_that_interrupts_a_trace(tmp_path):
    (tmp_path / "file").touch()
    checkpoint, saved = cio.Checkpoint(v=tf.Variable(7)), []
    manager = cio.CheckpointManager(checkpoint, tmp_path / "run", 1)
    sound = cio.save(tmp_path / "sound", {"a": 1})
    checkpoint.write(tmp_path / "file" / "ckpt", ASYNC)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert pool.submit(cio.load, sound).result() == {"a": 1}

    def handler(*_):
        saved.extend([manager.save(), checkpoint.save(tmp_path / "a"), checkpoint.write(sound)])
        saved.append(cio.save(tmp_path / "b", {"v" + VALUE: checkpoint.v}))

    earlier = signal.signal(signal.SIGUSR1, handler)
    try:
        tf.function(lambda: signal.raise_signal(signal.SIGUSR1), autograph=False)()
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    assert [stock_load(path)["v" + VALUE] for path in saved] == [7] * 4
    with pytest.raises(cio.CheckpointError, match="file/ckpt"):
        checkpoint.sync()
