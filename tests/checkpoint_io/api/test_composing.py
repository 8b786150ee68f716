"""What one part of the library returns, the others take."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import checkpoint_io as cio
import sharding_policies as sp
from checkpoint_io.bundle.variants import Variant
from tests.support.arrays import bits, random_array
from tests.support.layouts import LAYOUTS, make
from tests.support.stock import DTYPES, save_with

KINDS = {
    **{name: lambda array, name=name: make(name, array) for name in LAYOUTS},
    "keras": keras.Variable,
    "tf_keras": tf_keras.backend.variable,
    "tensor": tf.constant,
}


@pytest.mark.parametrize("kind", KINDS)
def test_like_takes_any_variable(kind, prefix):
    present = np.arange(12 * 24, dtype="f").reshape(12, 24)
    like = {"w": KINDS[kind](present)}
    cio.save(prefix, {"w": -present}, durable=False)
    assert bits(cio.load(prefix, like)["w"]) == bits(-present)
    assert cio.plan_restore(prefix, like).loaded == ("w",)
    assert sum(cio.plan(like).file_sizes) == present.nbytes

    cio.save(prefix, {"w": -present[:5, :7]}, durable=False)
    rules, expected = cio.RestoreRules(resize="keep"), present.copy()
    expected[:5, :7] *= -1
    assert bits(cio.load(prefix, like, rules=rules)["w"]) == bits(expected)
    assert cio.plan_restore(prefix, like, rules=rules).resized == {"w": ((5, 7), (12, 24))}


LOADERS = {
    "load": cio.load,
    "load_variables": cio.load_variables,
    "tensors": lambda prefix: cio.open_checkpoint(prefix).tensors,
    "read": lambda prefix: {k: r.read(k) for r in [cio.open_checkpoint(prefix)] for k in r},
}


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("content", ["arrays", "objects"])
def test_like_takes_what_a_loader_returns(loader, content, prefix):
    if content == "objects":
        save_with("ours", prefix, None, s=tf.Variable("a"), it=iter(tf.data.Dataset.range(2)))
    else:
        # TensorFlow makes no CPU variable of some narrow floats and quantized types.
        unfit = ("float8", "qint16", "quint16") if loader == "load_variables" else ()
        names = [name for name in DTYPES if not name.startswith(unfit)]
        arrays = {name: random_array(name, (3, 2)) for name in names}
        arrays |= {"none": np.empty((0, 2), object), "v": np.array([Variant(b"x")], object)}
        cio.save(prefix, arrays | {"step": 7, "text": "a"})
    like, stored = LOADERS[loader](prefix), cio.load(prefix)
    for rules in (None, cio.RestoreRules(resize="keep")):
        loaded = cio.load(prefix, like, rules=rules)
        assert {k: bits(v) for k, v in loaded.items()} == {k: bits(stored[k]) for k in like}
    assert cio.plan_restore(prefix, like).loaded == tuple(like)
    tensors = cio.open_checkpoint(prefix).tensors
    assert sum(cio.plan(like).file_sizes) == sum(tensors[key].nbytes for key in like)


def test_strings_keep_their_present_values_and_are_not_variants(prefix):
    cio.save(prefix, {"s": np.array([b"new"], object), "v": np.array([Variant(b"x")], object)})
    like = {"s": tf.Variable(["a", "b\0"])}
    loaded = cio.load(prefix, like, rules=cio.RestoreRules(resize="keep"))
    assert loaded["s"].tolist() == [b"new", b"b\0"]
    with pytest.raises(cio.MismatchError, match="saved as variant, but wanted as string"):
        cio.load(prefix, {"v": np.array([b"x"], object)})


NESTINGS = {
    "group": lambda inner: sp.GroupByPolicy({"w*": inner}),
    "within": lambda inner: sp.GroupByPolicy(["w*"], within=inner),
    "rest": lambda inner: sp.GroupByPolicy({"b": sp.ShardByTaskPolicy()}, within=inner),
    "label": lambda inner: sp.GroupByPolicy(lambda tensor: tensor.dtype, within=inner),
    "deep": lambda inner: NESTINGS["label"](NESTINGS["group"](NESTINGS["within"](inner))),
}


@pytest.mark.parametrize("stock_compatible", [True, False])
@pytest.mark.parametrize("nesting", NESTINGS)
def test_a_nested_policy_records_what_it_would_alone(nesting, stock_compatible, prefix):
    def recorded(wrap):
        rules = {"w*": sp.PartitionSpec("x")}
        inner = sp.MeshPolicy(sp.Mesh({"x": 2}), rules, stock_compatible=stock_compatible)
        arrays = {"b": np.ones(4), "w": np.ones((4, 4), "f"), "w16": np.ones((4, 4), "e")}
        reader = cio.open_checkpoint(cio.save(prefix, arrays, policy=wrap(inner), durable=False))
        pieces = {piece for shard in reader.plan.shards for piece in shard.pieces}
        return {key: reader.sharding(key) for key in reader}, pieces

    shardings, pieces = recorded(NESTINGS[nesting])
    assert (shardings, pieces) == recorded(lambda inner: inner)
    assert shardings["w"].spec == sp.PartitionSpec("x") and shardings["b"] is None
    assert len(pieces) == 5 - stock_compatible


def test_a_policy_records_nothing_outside_its_group(prefix):
    mesh = sp.MeshPolicy(sp.Mesh({"x": 2}), lambda _: sp.PartitionSpec("x"))
    cio.save(prefix, {"a": np.ones(4), "b": np.ones(4)}, policy=sp.GroupByPolicy({"b": mesh}))
    reader = cio.open_checkpoint(prefix)
    assert reader.sharding("a") is None and reader.sharding("b") is not None
