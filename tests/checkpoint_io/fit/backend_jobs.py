"""What test_backends.py runs on each of Keras's backends, for the other one to read."""

import contextlib
import json
import pathlib
import sys

import keras
import numpy as np

import checkpoint_io as cio
from tests.support.training import Interrupted, X, Y, make_model

WORDS = np.array(["b a", "c", "d c"], object)


def functional():
    inputs, shared = keras.Input((6,)), keras.layers.Dense(6)
    inner = keras.Sequential([keras.layers.Dense(6, trainable=False), keras.layers.Dense(1)])
    return keras.Model(inputs, inner(shared(shared(inputs) * 2)))


def compiled(name):
    model = make_model(keras) if name == "subclassed" else functional()
    optimizer = keras.optimizers.Adam(0.01)
    wrapped = optimizer if name == "subclassed" else keras.optimizers.LossScaleOptimizer(optimizer)
    model.compile(wrapped, "mse", metrics=["mae"])
    return model


def vectorizer(words):
    layer = keras.layers.TextVectorization(6, output_mode="tf_idf", pad_to_max_tokens=True)
    layer.adapt(words)
    return layer


def state_of(model):
    state = [*model.variables, *model.optimizer.variables, *model.metrics_variables]
    return [variable.numpy().tolist() for variable in state]


def fit(model, folder, stop_at=None):
    """Returns the state before each step that it took."""
    states = []

    class Note(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            states.append(state_of(self.model))
            if len(states) == stop_at:
                raise Interrupted

    saver = cio.ShardedCheckpoint(folder, None, 7, enable_async=False)
    with contextlib.suppress(Interrupted):
        model.fit(X, Y, 14, 2, verbose=0, shuffle=False, callbacks=[Note(), saver])
    return states


def write(folder):
    """Leaves runs that were stopped at step 7 of 10, and notes their state then and after."""
    states = {name: fit(compiled(name), folder / name, 9)[7:] for name in NAMES}
    cio.Checkpoint(text=vectorizer(WORDS)).write(folder / "text")
    (folder / "states.json").write_text(json.dumps(states))


def check(folder):
    """Goes on from what the other backend wrote."""
    for name, (saved, after) in json.loads((folder / "states.json").read_text()).items():
        first, second, _ = fit(compiled(name), folder / name)
        assert first == saved, name
        if name == "functional":  # Backends draw other dropout masks from the same seed.
            for found, expected in zip(second, after, strict=True):
                np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-5)
    text = vectorizer(WORDS[:1])
    status = cio.Checkpoint(text=text).read(folder / "text").assert_consumed()
    assert not status.report.unused
    np.testing.assert_array_equal(text(WORDS), vectorizer(WORDS)(WORDS))


NAMES = ("subclassed", "functional")

if __name__ == "__main__":
    theirs, ours = map(pathlib.Path, sys.argv[1:])
    assert keras.backend.backend() == "jax"
    check(theirs)
    write(ours)
