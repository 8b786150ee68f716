"""Three Keras scripts. As a script, this writes a callback's folder for each in the current one.

Beside each folder, a JSON file has the values that the model's variables had at the last save.
"""

import contextlib
import json
import pathlib

import keras
import numpy as np

import checkpoint_io as cio

X = np.arange(16, dtype="f").reshape(8, 2) / 16


class Interrupted(Exception):
    pass


def make_model():
    dense = keras.layers.Dense
    layers = [dense(2, name="body"), keras.layers.Dropout(0.5, seed=1), dense(2, name="head")]
    model = keras.Sequential([keras.Input((2,)), *layers])
    rng = np.random.default_rng(0)
    model.set_weights([rng.uniform(-1, 1, weight.shape) for weight in model.weights])
    model.compile(keras.optimizers.Adam(0.01), "mse", metrics=["mae"], jit_compile=False)
    return model


def fit(model, epochs, callbacks, **settings):
    """An epoch has 4 steps. Returns each epoch's loss by its number."""
    history = model.fit(X, X, 2, epochs, shuffle=False, verbose=0, callbacks=callbacks, **settings)
    return dict(zip(history.epoch, history.history.get("loss", []), strict=True))


def one_fit(model, *callbacks):
    return fit(model, 3, [*callbacks])


def two_fits(model, *callbacks):
    fit(model, 1, [*callbacks])
    model.compile(keras.optimizers.SGD(0.1, momentum=0.5), "mse", jit_compile=False)
    return fit(model, 3, [*callbacks], initial_epoch=1)


def early_stop(model, *callbacks):
    """Stops after two epochs, and ends with the weights of the first."""
    rising = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update(s=epoch))
    stopper = keras.callbacks.EarlyStopping("s", 0, 1, mode="min", restore_best_weights=True)
    return fit(model, 9, [rising, stopper, *callbacks])


def saver(folder):
    return cio.ShardedCheckpoint(folder, save_freq=2, max_to_keep=1, enable_async=False)


def values_of(model):
    groups = {"weights": model.weights, "optimizer": model.optimizer.variables}
    return {name: [v.numpy().tolist() for v in group] for name, group in groups.items()}


class Recorder(keras.callbacks.Callback):
    """Records the values before each step. It interrupts the run once `limit` steps are done."""

    def __init__(self, limit=None):
        super().__init__()
        self.limit, self.values = limit, []

    def on_train_batch_begin(self, batch, logs=None):
        if len(self.values) == self.limit:
            raise Interrupted
        self.values.append(values_of(self.model))


if __name__ == "__main__":
    for script, limit in [(one_fit, 7), (two_fits, 7), (early_stop, None)]:
        folder = pathlib.Path(f"fit_{keras.backend.backend()}", script.__name__)
        model, recorder = make_model(), Recorder(limit)
        with contextlib.suppress(Interrupted):
            script(model, recorder, saver(folder))
        values = recorder.values[6] if limit else values_of(model)
        folder.with_suffix(".json").write_text(json.dumps(values) + "\n")
