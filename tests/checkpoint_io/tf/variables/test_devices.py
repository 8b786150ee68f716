import json
import sys

import numpy as np
import pytest
import tensorflow as tf

import checkpoint_io as cio
import sharding_policies as sp
from checkpoint_io.cli.doctor.checks import paused_save
from checkpoint_io.tf.private import internals
from checkpoint_io.tf.variables import cutting, links
from checkpoint_io.transfer.links import random_bits
from tests.support.arrays import bits, random_array
from tests.support.files import VALUE
from tests.support.processes import run_python
from tests.support.stock import stock_read

XLA = "/device:XLA_CPU:0"
TIGHT = cio.CheckpointOptions(memory_budget="1MiB", durable=False)
WITH_XLA = """
        import glob, json, os, sys
        os.environ["TF_XLA_FLAGS"] = "--tf_xla_enable_xla_devices"
        os.environ["XLA_FLAGS"] = f"--xla_dump_to={sys.argv[1]}-hlo"
        import numpy as np, tensorflow as tf
        import checkpoint_io as cio
"""


def round_trip(array, prefix):
    cio.Checkpoint(v=cio.place(array, XLA)).write(prefix, TIGHT)
    assert bits(stock_read(prefix, "v" + VALUE, array.dtype)) == bits(array)
    fresh = cio.place(np.zeros_like(array), XLA)
    cio.Checkpoint(v=fresh).read(prefix, TIGHT).assert_consumed()
    assert bits(fresh) == bits(array)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_compiles_and_memory_do_not_grow_with_size(prefix):
    script = f"""{WITH_XLA}
        from harness.measuring import measure

        def cost(action):
            count = lambda: len(glob.glob(f"{{sys.argv[1]}}-hlo/*before_optimizations.txt"))
            before = count()
            _, peak = measure(lambda: action(sys.argv[1], options))
            return count() - before, peak

        options, costs = cio.CheckpointOptions(memory_budget="16MiB", durable=False), []
        for rows in (2048, 49152):
            with tf.device("{XLA}"):
                small = [tf.Variable(np.ones(rows + n, "f")) for n in range(20)]
                checkpoint = cio.Checkpoint(v=tf.Variable(np.ones((rows, 1024), "f")), small=small)
            costs.append([cost(action) for action in (checkpoint.write, checkpoint.read) * 2])
        print(json.dumps(costs))
    """
    first, later = np.array(json.loads(run_python(script, prefix).stdout))
    assert first[:2, 0].sum() <= 6 and not first[2:, 0].any()  # With those of the self-check.
    assert all(later[:, 0] <= [1, 2, 0, 0])
    assert later[:, 1].max() <= 16 + 64


@pytest.mark.slow
def test_indexes_past_32_bits(prefix):
    script = f"""{WITH_XLA}
        array = np.zeros(2**31 + 5000, "u1")
        array[[5, 2**31 - 1, -1]] = 1, 2, 3
        v = cio.place(array, "{XLA}")
        cio.Checkpoint(v=v).write(sys.argv[1], cio.CheckpointOptions(durable=False))
        v.assign(np.zeros(array.shape, "u1"))
        cio.Checkpoint(v=v).read(sys.argv[1], cio.CheckpointOptions(verify_first=False))
        found = v.numpy()
        print(np.count_nonzero(found), found[[5, 2**31 - 1, -1]])
    """
    assert run_python(script, prefix).stdout.strip() == "3 [1 2 3]"


@pytest.mark.parametrize("dtype", ["bfloat16", "int16", "uint32", "bool", "complex64"])
def test_dtypes_that_gpus_have_no_kernels_for(dtype, prefix, warnings_logged):
    width = random_array(dtype, ()).itemsize
    round_trip(random_array(dtype, (4099, 1100 // width)), prefix)
    assert not warnings_logged()


def test_the_way_that_gpus_take_passes_its_check_on_a_cpu(warnings_logged):
    cutter = cutting.choose_cutter(internals.local_task() + "/device:CPU:1", "float16")
    assert isinstance(cutter, cutting.Kernels) and not warnings_logged()


@pytest.fixture
def new_links():
    links._link.cache_clear()
    yield
    links._link.cache_clear()


@pytest.mark.parametrize("broken", ["xla", "all slicing", "graphs"])
def test_a_fast_path_that_is_wrong_warns_once_and_is_not_used(
    broken, prefix, monkeypatch, warnings_logged, new_links
):
    if broken == "graphs":
        monkeypatch.setattr(links, "_trace_copies", lambda *_: lambda value: [tf.zeros_like(value)])
    else:
        monkeypatch.setattr(internals, "dynamic_update_slice", lambda old, tile, start: old)
    if broken == "all slicing":
        monkeypatch.setattr(cutting.Kernels, "cut", lambda *_: 1 / 0)
    round_trip(random_array("float32", (1100, 1024)), prefix)
    warnings = warnings_logged()
    assert len(warnings) == 1 + (broken == "all slicing")
    assert "failed its check (it gave wrong values)" in warnings[0]


def test_plain_ops_make_zeros_of_float8():
    dtype = tf.as_dtype("float8_e4m3fn")
    zeros = cutting.Kernels(internals.local_task() + XLA, dtype).zeros((2, 3))
    assert bits(zeros) == bits(np.zeros((2, 3), dtype.as_numpy_dtype))


def test_a_dtype_whose_bits_xla_changes_keeps_them(prefix):
    round_trip(random_bits("float8_e5m2", (4099, 1100)), prefix)


@pytest.mark.parametrize("devices", [[XLA], [XLA, "/device:CPU:0"], ["/device:CPU:0", XLA]])
def test_a_mirrored_variable(devices, prefix):
    array = random_array("float32", (1100, 1024))
    v = cio.place(array, tf.distribute.MirroredStrategy(devices))
    cio.Checkpoint(v=v).write(prefix, TIGHT)
    v.assign(np.zeros_like(array))
    cio.Checkpoint(v=v).read(prefix, TIGHT).assert_consumed()
    assert [bits(replica) for replica in v.values] == [bits(array)] * len(devices)


@pytest.mark.parametrize("snapshot", ["auto", "device", "host"])
def test_a_background_save_under_updates(snapshot, prefix):
    array = np.arange(5 << 20, dtype="f").reshape(-1, 1024)
    v = cio.place(array, XLA)
    with tf.device(XLA):
        tree = {"v": v, "tensor": v + 0, "int": tf.identity(np.arange(5))}
    with paused_save() as progress:
        settings = {"snapshot": snapshot, "progress": progress, "memory_budget": "1MiB"}
        future = cio.save(prefix, tree, enable_async=True, **settings)
        v.assign_add(array)
    loaded = cio.load(future.result())
    assert bits(loaded["v"]) == bits(loaded["tensor"]) == bits(array)
    assert loaded["int"].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.parametrize("resize", ["keep", "zeros"])
@pytest.mark.parametrize("rows", [3, 1300])
def test_a_resize_and_a_cast(rows, resize, in_place, prefix):
    stored = np.arange(rows * 1000, dtype="f8").reshape(rows, 1000)
    cio.Checkpoint(v=tf.Variable(stored)).write(prefix, TIGHT)
    expected = np.full((rows + 9, 1024), 7 * (resize == "keep"), "f")
    expected[:rows, :1000] = stored
    v = cio.place(np.full(expected.shape, 7, "f"), XLA)
    earlier, rules = v.read_value(), cio.RestoreRules(resize=resize, cast=True)
    options = cio.CheckpointOptions(memory_budget="1MiB", rules=rules, in_place=in_place)
    cio.Checkpoint(v=v).read(prefix, options)
    assert bits(v) == bits(expected) and (earlier.numpy() == 7).all()


def test_blocks_that_are_written_as_one_entry(prefix, cpus):
    array = random_array("float16", (1200, 2000))
    mesh = sp.Mesh({"x": 2}, [cpus[0], XLA]).shard(sp.PartitionSpec(None, "x"))
    cio.Checkpoint(v=cio.place(array, mesh)).write(prefix, TIGHT)
    assert bits(stock_read(prefix, "v" + VALUE, "float16")) == bits(array)
