"""The commands know a weight by its own path."""

import pathlib

import keras
import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf
import tf_keras

import checkpoint_io as cio
from tests.support.arrays import bits


def stack(frozen="", names="abc", library=keras, like=None):
    layers = [library.layers.Dense(4, name=name, bias_initializer="normal") for name in names]
    model = library.Sequential([library.Input((4,)), *layers], name="net")
    for letter, layer in zip("abc", layers, strict=True):
        layer.trainable = letter not in frozen
    if like is not None:
        model.set_weights(like.get_weights())
    model.compile(library.optimizers.Adam(), "mse")
    with tf.name_scope("Adam" if library is tf_keras else ""):  # As in a training step.
        model.optimizer.build(model.trainable_variables)
    return model


def differences(run, a, b):
    found = run("diff", a, b, "--json", code=1)["differences"]
    return {one["name"]: one["kind"] for one in found}


@pytest.mark.parametrize("saver", [tf.train.Checkpoint, cio.Checkpoint])
def test_inspect_and_plan_show_and_select_by_name(run, saver):
    model = stack()
    model.layers[1].enable_lora(2)
    model.compile("sgd", "mse")
    model.optimizer.build(model.trainable_variables)
    saver(model=model).write("ckpt")
    found = run("inspect", "ckpt", "--filter", "*lora*", "--json")["tensors"]
    assert [t["name"].removeprefix("net/") for t in found] == ["b/lora_kernel_a", "b/lora_kernel_b"]
    text = run("inspect", "ckpt", "--filter", "c", "--plot", "shards.svg")
    assert "net/\n  c/\n    bias" in text and "_trainable_variables" in text
    assert "net/" in pathlib.Path("shards.svg").read_text()
    one = run("inspect", "ckpt", "--tensor", "net/c/bias", "--json")
    assert one["first_values"] == model.layers[2].bias.numpy().tolist()
    assert "Did you mean net/c/bias?" in run("inspect", "ckpt", "--tensor", "net/c/bais", code=2)
    (shard,) = run("plan", "ckpt", "--num-shards", 1, "--drop-optimizer", "--json")["shards"]
    names = {piece["name"].removeprefix("net/") for piece in shard["pieces"]}
    weights = {weight.path.removeprefix("net/") for weight in model.weights}
    assert names == {"_CHECKPOINTABLE_OBJECT_GRAPH", *weights}


@pytest.mark.parametrize("library", [keras, tf_keras])
@pytest.mark.parametrize("names", ["abc", [None] * 3], ids=["given", "default"])
def test_diff_compares_each_weight_with_its_own_whatever_is_frozen(run, library, names):
    first = stack("", names, library)
    second = stack("a", names, library, like=first)
    second.layers[1].bias.assign_add(np.ones(4, "f"))
    tf.train.Checkpoint(model=first).write("first")
    tf.train.Checkpoint(model=second).write("second")
    found = differences(run, "first", "second")
    (changed,) = (name for name, kind in found.items() if kind != "missing")
    assert changed.endswith(f"{first.layers[1].name}/bias")
    slots = found.keys() - {changed}
    assert len(slots) == 4
    assert all(s.startswith("optimizer/") and f"/{first.layers[0].name}/" in s for s in slots)


def test_diff_pairs_renamed_layers_by_place_and_moved_layers_by_name(run):
    first = stack()
    cio.Checkpoint(model=first).write("first")
    cio.Checkpoint(model=stack(names="xyz", like=first)).write("renamed")
    run("diff", "first", "renamed")
    cio.Checkpoint(model=stack(names="bac", like=first)).write("moved")
    expected = {f"net/{layer}/{word}" for layer in "ab" for word in ("kernel", "bias")}
    assert differences(run, "first", "moved") == dict.fromkeys(expected, "values")


class Mixed(keras.Model):
    def __init__(self):
        super().__init__()
        self.attention = keras.layers.MultiHeadAttention(2, 2)
        self.blocks = [keras.layers.Dense(4), keras.layers.Dense(4)]
        self.by_batch = keras.layers.BatchNormalization(name="scaled")

    def call(self, x):
        return self.by_batch(self.blocks[1](self.blocks[0](self.attention(x, x))))


def test_diff_pairs_a_keras_file_with_a_checkpoint(run):
    first, second = Mixed(), Mixed()
    for model in (first, second):
        model(np.ones((1, 2, 4)))
        rng = np.random.default_rng(0)
        model.set_weights([rng.normal(size=w.shape) for w in model.weights])
        model.compile("adam", "mse")
        model.optimizer.build(model.trainable_variables)
    first.save_weights("first.weights.h5")
    second.by_batch.beta.assign(np.zeros(4))
    tf.train.Checkpoint(model=second).write("stock")
    found = differences(run, "first.weights.h5", "stock")
    assert found[f"{first.name}/scaled/1"] == "values"
    assert not [name for name in found if "attention" in name]
    cio.Checkpoint(model=second).write("second")
    assert differences(run, "second", "first.weights.h5") == {second.by_batch.beta.path: "values"}
    assert list(differences(run, "first.weights.h5", "second").values()) == ["values"]


def test_convert_takes_the_callbacks_checkpoints_and_writes_names(run):
    model, x = stack("a"), np.ones((4, 4), "f")
    model.fit(x, x, verbose=0, callbacks=[cio.ShardedCheckpoint("run")])
    run("convert", "run", "keys.npz")
    assert not [key for key in np.load("keys.npz") if key.startswith("_")]
    run("convert", "run", "named.safetensors", "--names", "--drop-optimizer", "--rename", "net=m")
    found = safetensors.numpy.load_file("named.safetensors")
    expected = {w.path.replace("net", "m"): bits(w) for w in model.weights}
    assert {key: bits(value) for key, value in found.items()} == expected
    run("convert", "run", "named", "--names", "--exclude", "_TRAINING_STATE")
    assert bits(cio.load("named")["net/b/kernel"]) == bits(model.layers[1].kernel)
    assert "optimizer/net/b/kernel/momentum" in cio.load("named")


def test_convert_keeps_apart_tensors_of_one_name(run):
    teacher, student = stack(), stack()
    cio.Checkpoint(teacher=teacher, student=student).write("both")
    run("convert", "both", "both.npz", "--names", "--drop-optimizer")
    expected = sorted(bits(w) for w in teacher.weights + student.weights)
    assert sorted(map(bits, np.load("both.npz").values())) == expected


def test_convert_leaves_out_a_vocabulary_with_a_warning(run):
    lookup = keras.layers.StringLookup(name="words")
    lookup.adapt(["a", "b"])
    model = keras.Sequential([keras.Input((1,), dtype="string"), lookup])
    model.add(keras.layers.Embedding(3, 2))
    cio.Checkpoint(model=model).write("text")
    assert "warning: Leaving out" in run("convert", "text", "text.safetensors", "--names")
    assert list(safetensors.numpy.load_file("text.safetensors")) == [model.weights[0].path]
