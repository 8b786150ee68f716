import threading

import numpy as np
import pytest
import tensorflow as tf

import checkpoint_io as cio
import sharding_policies as sp
from checkpoint_io.storage.local.store import LocalStorage
from tests.support.arrays import bits, random_array
from tests.support.files import file_sizes
from tests.support.processes import run_python
from tests.support.stock import stock_read

jax = pytest.importorskip("jax")
P, Like = jax.sharding.PartitionSpec, jax.ShapeDtypeStruct
MESH = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 4), ("x", "y"))
SPECS = [P(), P("x"), P(None, "y"), P("y", "x"), P(("y", "x"))]


def on(spec, **settings):
    return jax.sharding.NamedSharding(MESH, spec, **settings)


@pytest.mark.parametrize("as_accelerator", [False, True])
@pytest.mark.parametrize("saved", SPECS, ids=str)
def test_any_sharding_into_any_other(saved, as_accelerator, prefix, monkeypatch):
    if as_accelerator:
        monkeypatch.setattr("checkpoint_io.jax.sources.on_host", lambda _: False)
    array = random_array("float32", (640, 1024))
    cio.save(
        prefix,
        {"layer": {"w": jax.device_put(array, on(saved))}},
        policy=sp.MaxShardSizePolicy("1MB"),
    )
    assert sum(file_sizes(prefix)) == array.nbytes
    assert bits(stock_read(prefix, "layer/w", "float32")) == bits(array)
    for spec in SPECS:
        like = {"layer": {"w": Like(array.shape, array.dtype, sharding=on(spec))}}
        loaded = cio.load(prefix, like, memory_budget="1MiB")["layer"]["w"]
        assert loaded.sharding == on(spec)
        assert all(
            bits(shard.data) == bits(array[shard.index]) for shard in loaded.addressable_shards
        )


@pytest.mark.parametrize(
    ("dtype", "shape", "spec"),
    [
        ("int32", (), P()),
        ("float32", (0, 4), P(None, "y")),
        ("bfloat16", (8, 2), P("y")),
        ("int4", (8, 2), P("y")),
        ("float16", (8, 2), P("y", "x")),
    ],
)
def test_odd_arrays(dtype, shape, spec, prefix):
    array = jax.device_put(random_array(dtype, shape), on(spec))
    loaded = cio.load(cio.save(prefix, {"a": array}), {"a": array})["a"]
    assert (loaded.dtype, loaded.sharding) == (array.dtype, array.sharding)
    assert bits(loaded) == bits(array) == bits(stock_read(prefix, "a", dtype))


@pytest.mark.parametrize("as_accelerator", [False, True])
def test_a_background_save_outlasts_a_donation(as_accelerator, prefix, monkeypatch):
    if as_accelerator:
        monkeypatch.setattr("checkpoint_io.jax.sources.on_host", lambda _: False)
    gate, begin = threading.Event(), LocalStorage.begin
    monkeypatch.setattr(LocalStorage, "begin", lambda *args: gate.wait(60) and begin(*args))
    state = jax.jit(lambda: jax.numpy.ones((64, 64)), out_shardings=on(P("x")))()
    future = cio.save(prefix, {"a": state}, enable_async=True)
    jax.jit(lambda x: x + 1, donate_argnums=0)(state).block_until_ready()
    gate.set()
    assert (cio.load(future.result())["a"] == 1).all()


def test_rules_memory_kind_and_layout(prefix):
    from jax.experimental.layout import Format, Layout

    cio.save(prefix, {"w": np.ones((3, 4))})
    present = jax.device_put(np.full((8, 4), 7, "f"), on(P("y")))
    loaded = cio.load(prefix, {"w": present}, rules=cio.RestoreRules(cast=True, resize="keep"))["w"]
    assert np.asarray(loaded)[:, 0].tolist() == [1, 1, 1, 7, 7, 7, 7, 7]
    assert float(present[0, 0]) == 7
    rules = cio.RestoreRules(cast=True)
    pinned = on(P(None, "y"), memory_kind="pinned_host")
    assert (
        cio.load(prefix, {"w": Like((3, 4), "f", sharding=pinned)}, rules=rules)["w"].sharding
        == pinned
    )
    columns_first = Like((3, 4), "f", sharding=Format(Layout((1, 0)), on(P())))
    assert cio.load(prefix, {"w": columns_first}, rules=rules)[
        "w"
    ].format.layout.major_to_minor == (1, 0)
    with pytest.raises(cio.MismatchError, match="jax_enable_x64"):
        cio.load(prefix, {"w": Like((3, 4), np.float64, sharding=on(P()))})


@pytest.mark.parametrize("spec", SPECS, ids=str)
def test_shardings_convert_and_come_back(spec, prefix):
    def blocks(sharding):
        boxes = cio.convert_sharding(sharding).boxes((8, 8))
        return {sp.mesh.device_number(device): box for device, box in boxes.items()}

    original = on(spec)
    cio.save(prefix, {"w": jax.device_put(np.ones((8, 8), "f"), original)})
    recorded = cio.open_checkpoint(prefix).sharding("w")
    assert cio.convert_sharding(recorded, "jax") == original
    annotation = cio.convert_sharding(original, "xla", rank=2)
    assert blocks(cio.convert_sharding(annotation, devices=range(8))) == blocks(original)
    theirs = type(annotation.proto).FromString(
        original._to_xla_hlo_sharding(2).to_proto().SerializeToString()
    )
    assert blocks(cio.convert_sharding(theirs, devices=range(8))) == blocks(original)
    if spec == P(("y", "x")):
        with pytest.raises(ValueError, match="several axes"):
            cio.convert_sharding(original, "dtensor")
    else:
        assert blocks(cio.convert_sharding(original, "dtensor", rank=2)) == blocks(original)


def test_from_a_sharded_jax_function_to_tensorflow(prefix):
    from jax.experimental import jax2tf

    sharding, x = on(P("x", "y")), np.linspace(0, 1, 32, dtype="f").reshape(4, 8)
    weights = jax.jit(
        lambda: jax.random.normal(jax.random.key(0), (8, 16)), out_shardings=sharding
    )()
    cio.save(prefix, {"w": weights})
    recorded = cio.open_checkpoint(prefix).sharding("w")
    blocks = cio.load_variables(prefix, recorded)["w"]
    assert [v.device[-5:] for v in blocks] == [f"CPU:{i}" for i in range(8)]

    def joined():
        return tf.concat([tf.concat(list(blocks[row : row + 4]), 1) for row in (0, 4)], 0)

    def forward(w, x):
        return jax.numpy.tanh(x @ w)

    run = tf.function(jax2tf.convert(forward), jit_compile=True, autograph=False)
    np.testing.assert_allclose(run(joined(), x), jax.jit(forward)(weights, x), rtol=1e-5)

    sharded = jax2tf.convert(
        jax.jit(forward, in_shardings=(cio.convert_sharding(recorded, "jax"), None))
    )
    annotation = cio.convert_sharding(recorded, "xla")
    for function in (sharded, lambda w, x: x @ annotation.apply_to_tensor(w, use_sharding_op=True)):
        compiled = tf.function(function, jit_compile=True, autograph=False)
        assert "devices=[2,4]" in compiled.experimental_get_compiler_ir(joined(), tf.constant(x))(
            stage="hlo"
        )


def test_jax_needs_no_tensorflow(prefix):
    script = """
        import sys, jax, checkpoint_io as cio
        arrays = {"a": jax.numpy.ones(3)}
        cio.load(cio.save(sys.argv[1], arrays), arrays)
        print("tensorflow" in sys.modules)
    """
    assert run_python(script, prefix).stdout.strip() == "False"
