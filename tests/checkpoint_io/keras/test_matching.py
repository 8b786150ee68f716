"""Restores into models that were edited after their save."""

import random

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import checkpoint_io as cio

X = np.random.default_rng(0).normal(size=(8, 4)).astype("f")
both = pytest.mark.parametrize("k", [keras, tf_keras], ids=["keras3", "tf_keras"])


def make(k, kind, named, rng):
    """A model and its same-shaped layers. `rng` chooses what must not matter to a restore."""
    dense = [k.layers.Dense(4, name=name if named else None) for name in "abcd"]
    steps = [s for layer in dense for s in [*[k.layers.ReLU()] * rng.randint(0, 1), layer]]

    class Net(k.Model):
        def __init__(self):
            super().__init__()
            self.steps = steps

        def call(self, x):
            for step in self.steps:
                x = step(x)
            return x

    if kind == "sequential":
        model = k.Sequential([k.Input((4,)), *steps])
    elif kind == "nested":
        inner = k.Sequential([k.Input((4,)), *steps[: steps.index(dense[2]) + 1]])
        model = k.Sequential([k.Input((4,)), inner, dense[3]])
    elif kind == "functional":
        x = inputs = k.Input((4,))
        for step in [*steps, dense[1]]:
            x = step(x)
        model = k.Model(inputs, x)
    else:
        model = Net()
    model(X)
    for layer in dense:
        layer.bias.assign([rng.random() for _ in range(4)])
    for layer in rng.sample(dense, rng.randint(0, 3)):
        layer.trainable = False
    if rng.random() < 0.7:
        model.compile("adam", "mse")
        model.optimizer.build(model.trainable_variables)
    return model, dense


def values(layers):
    return [w.tolist() for layer in layers for w in layer.get_weights()]


def by_checkpoint(model, path):
    cio.Checkpoint(model=model).restore(path).expect_partial()


def by_manager(model, path):
    folder = path.rpartition("/")[0]
    cio.CheckpointManager(cio.Checkpoint(model=model), folder, 1).restore_or_initialize()


@both
@pytest.mark.parametrize("kind", ["sequential", "nested", "functional", "subclassed"])
@pytest.mark.parametrize("seed", range(6))
def test_every_weight_goes_to_its_own_layer(tmp_path, k, kind, seed):
    rng = random.Random(seed)
    old, saved = make(k, kind, seed % 2, rng)
    path = cio.CheckpointManager(cio.Checkpoint(model=old), tmp_path, 1).save()
    for restore in (by_checkpoint, by_manager, cio.load_weights):
        new, layers = make(k, kind, seed % 2, rng)
        restore(new, path)
        assert values(layers) == values(saved), restore.__name__


@both
@pytest.mark.parametrize("seed", range(3))
def test_a_stock_checkpoint_is_matched_in_the_same_way(prefix, k, seed):
    rng = random.Random(seed)
    (old, saved), (new, layers) = (make(k, "sequential", seed % 2, rng) for _ in range(2))
    cio.load_weights(new, tf.train.Checkpoint(model=old).write(prefix))
    assert values(layers) == values(saved)


def test_load_weights_reads_what_keras_saved(tmp_path):
    rng = random.Random(0)
    (old, saved), (new, layers) = (make(keras, "nested", True, rng) for _ in range(2))
    old.save_weights(tmp_path / "m.weights.h5")
    assert len(cio.load_weights(new, tmp_path / "m.weights.h5").report.loaded) == 8
    assert values(layers) == values(saved)


def stack(k, names, last=4):
    sizes = [*[4] * (len(names) - 1), last]
    layers = [k.layers.Dense(size, name=name) for size, name in zip(sizes, names, strict=True)]
    return k.Sequential([k.Input((4,)), *layers])


@both
def test_names_outrank_order(prefix, k):
    old, new = stack(k, "abc"), stack(k, "cab")
    cio.load_weights(new, cio.Checkpoint(model=old).write(prefix))
    assert values(map(new.get_layer, "abc")) == values(old.layers)


@both
@pytest.mark.parametrize("rules", [{"skip_mismatch": True}, {"exclude": "head"}])
def test_a_new_head(prefix, k, rules):
    old, new = stack(k, ["body", "head"]), stack(k, ["body", "head"], 7)
    cio.Checkpoint(model=old).write(prefix)
    before = values(new.layers)
    with pytest.raises(cio.MismatchError, match="head/kernel"):
        cio.load_weights(new, prefix)
    assert values(new.layers) == before
    cio.load_weights(new, prefix, options=cio.CheckpointOptions(rules=cio.RestoreRules(**rules)))
    assert values(new.layers) == values(old.layers)[:2] + before[2:]


@both
def test_a_rule_excuses_only_what_it_names(prefix, k):
    cio.Checkpoint(model=stack(k, ["body", "head"])).write(prefix)
    options = cio.CheckpointOptions(rules=cio.RestoreRules(exclude="head"))
    with pytest.raises(cio.MismatchError, match="neck"):
        cio.load_weights(stack(k, ["body", "neck", "head"]), prefix, options=options)


@both
def test_slots_follow_their_weight_across_freezing(prefix, k):
    def compiled(frozen):
        model = stack(k, "abc")
        model.get_layer(frozen).trainable = False
        model.compile(k.optimizers.SGD(momentum=0.9), "mse")
        model.optimizer.build(model.trainable_variables)
        return model

    old, new = compiled("a"), compiled("c")
    old.train_on_batch(X, X)
    by_checkpoint(new, cio.Checkpoint(model=old).write(prefix))
    a, b = (new.optimizer.momentums[at].numpy() for at in (0, 2))
    assert b.any()
    assert not a.any()
    np.testing.assert_array_equal(b, old.optimizer.momentums[0].numpy())


WORDS = np.array([["b a"], ["c"], ["c"], ["d c"]], object)
TOKENS, SERIES = np.array([[7], [3], [3], [9]]), X.reshape(2, 4, 4)
IMAGES, VOLUMES = X.reshape(1, 4, 4, 2), X.reshape(1, 2, 2, 2, 4)
# A layer's class, its arguments and its input.
STATEFUL = [
    ("Normalization", {}, X),
    ("Discretization", {"num_bins": 4}, X),
    ("StringLookup", {}, WORDS),
    ("IntegerLookup", {}, TOKENS),
    ("TextVectorization", {}, WORDS),
    (
        "TextVectorization",
        {"output_mode": "tf_idf", "max_tokens": 8, "pad_to_max_tokens": True},
        WORDS,
    ),
    ("Embedding", {"input_dim": 10, "output_dim": 2}, TOKENS),
    ("EinsumDense", {"equation": "ab,bc->ac", "output_shape": 2}, X),
    ("GroupNormalization", {"groups": 2}, X),
    *[(name, {}, X) for name in ("BatchNormalization", "LayerNormalization", "PReLU")],
    *[(name, {"units": 2}, SERIES) for name in ("Dense", "SimpleRNN", "GRU", "LSTM")],
    *[
        (name.format(rank), {"filters": 2, "kernel_size": 1}, x)
        for name in ("Conv{}D", "Conv{}DTranspose")
        for rank, x in enumerate((SERIES, IMAGES, VOLUMES), 1)
    ],
    ("SeparableConv2D", {"filters": 2, "kernel_size": 1}, IMAGES),
    ("DepthwiseConv2D", {"kernel_size": 1}, IMAGES),
    ("ConvLSTM1D", {"filters": 2, "kernel_size": 1}, IMAGES),
]


@both
@pytest.mark.parametrize(("name", "arguments", "x"), STATEFUL, ids=[case[0] for case in STATEFUL])
def test_a_restored_layer_predicts_as_the_saved_one(prefix, k, name, arguments, x):
    def build(data):
        layer = getattr(k.layers, name)(**arguments)
        if hasattr(layer, "adapt"):
            layer.adapt(data)
        inputs = k.Input(x.shape[1:], dtype=tf.constant(x).dtype.name)
        return k.Model(inputs, layer(inputs))

    old, new = build(x), build(x[::-1][:1])
    if not hasattr(old.layers[-1], "adapt"):
        old.set_weights([w + 0.25 for w in old.get_weights()])
    cio.load_weights(new, cio.Checkpoint(model=old).write(prefix))
    np.testing.assert_array_equal(new(tf.constant(x)), old(tf.constant(x)))


@both
def test_a_vocabulary_that_would_change_the_output_width_is_refused(prefix, k):
    def build(data):
        layer = k.layers.StringLookup(output_mode="multi_hot")
        layer.adapt(data)
        inputs = k.Input((1,), dtype="string")
        return k.Model(inputs, layer(inputs))

    cio.Checkpoint(model=build(WORDS)).write(prefix)
    with pytest.raises(cio.MismatchError, match="built to put out 2"):
        cio.load_weights(build(WORDS[:1]), prefix)


class Holder(keras.layers.Layer):
    def __init__(self, keys, frozen, named):
        super().__init__()
        self.towers = {key: [keras.layers.Dense(4)] for key in keys}
        self.gains = {key: self.add_weight(shape=(4,)) for key in keys}
        self.biases = [
            self.add_weight(shape=(4,), name=f"w{n}" if named else None, trainable=n != frozen)
            for n in range(3)
        ]

    def call(self, x):
        for key in sorted(self.towers):
            x = self.towers[key][0](x) * self.gains[key]
        return (x + self.biases[0]) * self.biases[1] + self.biases[2]


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("compiled", [False, True])
def test_what_dicts_and_lists_hold_is_found_by_key_and_position(prefix, named, compiled):
    old, new = (
        keras.Sequential([keras.Input((4,)), Holder(keys, frozen, named)])
        for keys, frozen in (("qk", None), ("kq", 0))
    )
    if compiled:
        old.compile("adam", "mse")
        old.train_on_batch(X, X)
    cio.load_weights(new, cio.Checkpoint(model=old).write(prefix))
    np.testing.assert_array_equal(new(X), old(X))


def test_layers_that_moved_by_name_must_be_built_first(prefix):
    cio.Checkpoint(model=stack(tf_keras, "ab")).write(prefix)
    new = tf_keras.Sequential([tf_keras.layers.Dense(4, name=name) for name in "ba"])
    with pytest.raises(cio.MismatchError, match="build b"):
        cio.Checkpoint(model=new).read(prefix)


OPTIMIZERS = {
    **dict.fromkeys(["Adadelta", "Adafactor", "Adagrad", "Adamax", "Ftrl", "Lion", "Nadam"], ()),
    "AdamW": (("amsgrad", True), ("use_ema", True)),
    "RMSprop": (("centered", True), ("momentum", 0.5)),
}


@both
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("saver", [cio.Checkpoint, tf.train.Checkpoint], ids=["ours", "stock"])
def test_every_slot_of_an_optimizer_comes_back(prefix, k, name, saver):
    old, new = (stack(k, [None, None]) for _ in range(2))
    for model in (old, new):
        model.compile(getattr(k.optimizers, name)(**dict(OPTIMIZERS[name])), "mse")
        model.optimizer.build(model.trainable_variables)
    for number, variable in enumerate(old.optimizer.variables):
        variable.assign(tf.cast(tf.fill(variable.shape, number + 1), variable.dtype))
    by_checkpoint(new, saver(model=old).write(prefix))
    for restored, saved in zip(new.optimizer.variables, old.optimizer.variables, strict=True):
        np.testing.assert_array_equal(restored.numpy(), saved.numpy())
