"""Any saved layout restores into any other."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tensorflow.experimental import dtensor

import checkpoint_io as cio
import sharding_policies as sp
from sharding_policies import geometry
from tests.support.arrays import bits, random_array
from tests.support.devices import CPUS
from tests.support.files import VALUE, file_sizes
from tests.support.layouts import CUBE, LAYOUTS, PLACEMENTS, XLA, P, ShardedVariable, layout, make
from tests.support.stock import stock_read

SHAPE = (512, 1200)
TIGHT = cio.CheckpointOptions(policy=sp.MaxShardSizePolicy("200KB"), memory_budget="1MiB")


def blocks_of(name, variable, shape):
    """Each component, with the box and the device that it should have."""
    whole = geometry.whole(shape)
    if "partitions" in name:
        return [(tf.concat(variable.variables, 0), whole, CPUS[0])]
    placement = PLACEMENTS[name]()
    if name == "mirrored":
        return [(v, whole, device) for v, device in zip(variable.values, CPUS[2:5], strict=True)]
    if isinstance(placement, str):
        return [(variable, whole, placement)]
    parts = dtensor.unpack(variable.read_value()) if "dtensor" in name else variable
    boxes = cio.convert_sharding(placement).boxes(shape).items()
    return [(part, box, device) for part, (device, box) in zip(parts, boxes, strict=True)]


def assert_holds(name, variable, array):
    for part, box, device in blocks_of(name, variable, array.shape):
        assert part.device.endswith(device)
        assert bits(part) == bits(array[geometry.index_in(box, geometry.whole(array.shape))])


@pytest.mark.parametrize("saved", LAYOUTS)
def test_every_layout_into_every_other(saved, prefix):
    array = random_array("float32", SHAPE)
    cio.Checkpoint(v=make(saved, array)).write(prefix, TIGHT)
    assert max(file_sizes(prefix)) <= 200_000
    assert sum(file_sizes(prefix)) < array.nbytes + 1000  # Replicas are written once.
    assert bits(stock_read(prefix, "v" + VALUE, "float32")) == bits(array)
    for name in LAYOUTS:
        variable = make(name, np.zeros_like(array))
        cio.Checkpoint(v=variable).read(prefix, TIGHT).assert_consumed()
        assert_holds(name, variable, array)
        if name in PLACEMENTS:
            (loaded,) = cio.load_variables(prefix, PLACEMENTS[name]()).values()
            assert_holds(name, loaded, array)


@pytest.mark.parametrize("name", ["dtensor rows", "mesh", "3 partitions"])
def test_float16_blocks_stay_readable_by_stock(name, prefix):
    array = random_array("float16", (8, 12))
    cio.save(prefix, {"v": make(name, array)})
    assert bits(stock_read(prefix, "v", "float16")) == bits(array)
    cio.Checkpoint(v=make(name, array)).write(prefix)
    # Stock TensorFlow reads float16 only as it was written: in its partitions, or else whole.
    for_stock = name if "partitions" in name else "cpu"
    tf.train.Checkpoint(v=(variable := make(for_stock, np.zeros_like(array)))).read(prefix)
    assert_holds(for_stock, variable, array)
    cio.Checkpoint(v=(other := make("5 partitions", np.zeros_like(array)))).read(prefix)
    assert_holds("5 partitions", other, array)


@pytest.mark.parametrize("mode", ["zeros", "keep"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_resize_and_cast_into_every_layout(name, mode, prefix):
    saved = np.arange(300 * 1500, dtype="f8").reshape(300, 1500)
    cio.Checkpoint(v=tf.Variable(saved)).write(prefix)
    variable = make(name, expected := np.full(SHAPE, -1, "f"))
    rules = cio.RestoreRules(resize=mode, cast=True)
    cio.Checkpoint(v=variable).read(
        prefix, cio.CheckpointOptions(rules=rules, memory_budget="1MiB")
    )
    expected = expected * (mode == "keep") + 0
    expected[:300] = saved[:, :1200]
    assert_holds(name, variable, expected)


def test_slots_of_another_partition_count(prefix):
    def make_trained(count, rate):
        table = ShardedVariable(
            [tf.Variable(p) for p in np.array_split(np.ones((10, 2), "f"), count)]
        )
        optimizer = tf_keras.optimizers.legacy.Adam()
        gradients = np.array_split(np.arange(20, dtype="f").reshape(10, 2) * rate, count)
        optimizer.apply_gradients(zip(map(tf.constant, gradients), table.variables, strict=True))
        return cio.Checkpoint(table=table, optimizer=optimizer)

    def slot(checkpoint):
        return bits(
            tf.concat(
                [checkpoint.optimizer.get_slot(v, "m") for v in checkpoint.table.variables], 0
            )
        )

    saved, restored = make_trained(2, 1), make_trained(3, 0)
    restored.read(saved.write(prefix)).expect_partial()
    assert slot(restored) == slot(saved)


def test_sync_on_read_variables_are_reduced_as_stock_does(prefix):
    def summed(count):
        with tf.distribute.MirroredStrategy(CPUS[:count]).scope():
            return tf.Variable(
                3.0,
                synchronization=tf.VariableSynchronization.ON_READ,
                aggregation=tf.VariableAggregation.SUM,
            )

    cio.Checkpoint(v=summed(4)).write(prefix)
    cio.Checkpoint(v=(restored := summed(2))).read(prefix).assert_consumed()
    assert [float(v) for v in restored.values] == [6, 6]


def test_placement_by_pattern_and_slice_info(prefix):
    cio.save(prefix, {"w": np.ones((5, 8), "f"), "b": np.ones(2, "f"), "step": 7, "name": "é"})
    variables = cio.load_variables(prefix, {"w": CUBE.shard(P("x", ("y", "z"))), "b": XLA})
    assert [v._get_save_slice_info().spec for v in variables["w"][3:5]] == [
        "5 8 0,3:6,2",
        "5 8 3,2:0,2",
    ]
    assert [variables[key].device[-9:] for key in ("b", "step")] == ["XLA_CPU:0", "ice:CPU:0"]
    assert (variables["b"].trainable, variables["step"].trainable) == (True, False)
    assert variables["name"].numpy().decode() == "é"
    by_function = cio.load_variables(
        prefix, lambda t: CUBE.shard(P("x")) if t.dtype != "string" else None
    )
    assert [int(v) for v in by_function["step"]] == [7] * 8


@pytest.mark.parametrize(
    ("placement", "message"),
    [
        ("/GPU:99", "no device '/GPU:99'.*device:CPU:7"),
        ("TPU:99", "no device"),
        ("nonsense", "no device"),
        (sp.Mesh({"x": 2}, ["CPU:0", "CPU:8"]).shard(P("x")), "no device 'CPU:8'"),
        (CUBE.shard(P("x", "y")), "more dimensions"),
        (CUBE, r"Mesh\.shard"),
        (lambda _: layout({"x": 2}, "x"), "cannot divide"),
    ],
)
def test_bad_placements(placement, message, prefix):
    cio.save(prefix, {"w": np.ones(3, "f")})
    with pytest.raises((TypeError, ValueError), match=f"Cannot place 'w': .*{message}"):
        cio.load_variables(prefix, placement)


def test_zeros_on_a_mesh_of_the_devices_at_hand():
    mesh = cio.device_mesh(
        {"data": -1, "model": 2} if not tf.config.list_logical_devices("GPU") else None
    )
    variables = cio.place(
        tf.TensorSpec((mesh.axes.get("data", 1) * 3, 2), tf.bfloat16), mesh.shard(P())
    )
    assert [v.device for v in variables] == list(mesh.devices)
    assert not any(np.any(v) for v in variables)
    with pytest.raises(ValueError, match="does not fit"):
        cio.device_mesh({"x": 999})


@pytest.mark.parametrize("kind", ["GPU", "TPU"])
def test_real_hardware(kind, prefix):
    if not tf.config.list_logical_devices(kind):
        pytest.skip(f"no {kind}")
    array, mesh = random_array("float32", SHAPE), cio.device_mesh()
    strategy = tf.distribute.TPUStrategy() if kind == "TPU" else tf.distribute.MirroredStrategy()
    for placement in (f"{kind}:0", mesh.shard(P("x")), strategy):
        cio.Checkpoint(v=cio.place(array, placement)).write(prefix, TIGHT)
        assert bits(stock_read(prefix, "v" + VALUE, "float32")) == bits(array)
        (loaded,) = cio.load_variables(prefix, placement, memory_budget="1MiB").values()
        assert (
            kind in (loaded[0] if isinstance(placement, type(mesh.shard(P()))) else loaded).device
        )
        assert bits(cio.load(cio.save(prefix, {"v": loaded}))["v"]) == bits(array)
