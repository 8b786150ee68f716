"""The callback beside Keras's `OrbaxCheckpoint`, on JAX. Run: python -m benchmarks.keras_orbax

Each trial is a real `fit` of one step in a fresh process. Contenders take turns.
"""

import collections
import functools
import os
import pathlib
import statistics
import tempfile

os.environ["KERAS_BACKEND"] = "jax"

import jax
import keras
import numpy as np
from absl import app, flags, logging

import checkpoint_io as cio
from harness.measuring import in_fresh_process, measure

WIDTH, VOCABULARY = 768, 50_304
OURS, ORBAX = "ShardedCheckpoint", "OrbaxCheckpoint"
ROUNDS = flags.DEFINE_integer("rounds", 3, "Trials of each contender.")
LAYERS = flags.DEFINE_integer("layers", 12, "Blocks; 12 give the weights of GPT-2 small.")
FOLDER = flags.DEFINE_string("folder", None, "A folder on the disk to measure.")


def make_model():
    """Its weights, and after a step Adam's slots, are as random as trained ones."""
    layers = [keras.Input((4,), dtype="int32"), keras.layers.Embedding(VOCABULARY, WIDTH)]
    for _ in range(LAYERS.value):
        layers.append(keras.layers.LayerNormalization())
        layers += [keras.layers.Dense(n * WIDTH) for n in (3, 1, 3, 1)]
    model, rng = keras.Sequential(layers), np.random.default_rng(0)
    model.compile("adam", "mse")
    model.optimizer.build(model.trainable_variables)
    for slot in model.optimizer.variables[2:]:
        slot.assign(jax.numpy.array(rng.random(slot.shape, "f")))
    return model


def fit(model, callback, hook):
    """Trains one epoch, and gives the seconds and MiB that one of the callback's hooks took."""
    callbacks = keras.callbacks.CallbackList([callback], True, model=model, epochs=1, steps=1)
    call, found = getattr(callbacks, hook), []

    def measured(*arguments):
        jax.block_until_ready([variable.value for variable in state_of(model)])
        found.extend(measure(lambda: call(*arguments)))

    setattr(callbacks, hook, measured)
    model.fit(np.ones((1, 4), "i"), np.ones((1, 4, WIDTH), "f"), callbacks=callbacks, verbose=0)
    return found


def state_of(model):
    return [*model.variables, *model.optimizer.variables]


def sample(model):
    return [np.asarray(variable.value).ravel()[-9:].tolist() for variable in state_of(model)]


def save_trial(name, folder, in_background):
    model = make_model()
    if name == OURS:
        callback = cio.ShardedCheckpoint(folder, enable_async=in_background)
    else:
        callback = keras.callbacks.OrbaxCheckpoint(folder, save_on_background=in_background)
    seconds, mib = fit(model, callback, "on_epoch_end")
    figures = {"pause_s": seconds} if in_background else {"save_s": seconds, "save_mib": mib}
    return figures, sample(model)


def restore_trial(name, folder):
    """Both restore the weights and the optimizer into a built model, from the page cache."""
    model = make_model()
    jax.block_until_ready([variable.value for variable in state_of(model)])
    for path in filter(pathlib.Path.is_file, pathlib.Path(folder).rglob("*")):
        with path.open("rb", buffering=0) as file:
            collections.deque(iter(functools.partial(file.read, 1 << 20), b""), 0)
    if name == OURS:  # The run has finished, so `fit` resumes it and trains nothing.
        seconds, mib = fit(model, cio.ShardedCheckpoint(folder), "on_train_begin")
    else:
        keras.callbacks.OrbaxCheckpoint(folder)  # Importing Orbax is not part of the time.
        seconds, mib = measure(lambda: model.load_weights(folder))
    return {"restore_s": seconds, "restore_mib": mib}, sample(model)


def main(_):
    logging.set_verbosity(logging.ERROR)
    trials = {name: collections.defaultdict(list) for name in (OURS, ORBAX)}
    for _ in range(ROUNDS.value):
        for name, figures in trials.items():
            with tempfile.TemporaryDirectory(dir=FOLDER.value) as folder:
                pausing, _ = in_fresh_process(save_trial, name, folder, True)
            with tempfile.TemporaryDirectory(dir=FOLDER.value) as folder:
                saving, saved = in_fresh_process(save_trial, name, folder, False)
                restoring, restored = in_fresh_process(restore_trial, name, folder)
            if restored != saved:
                raise RuntimeError(f"{name} restored other values than it saved")
            for figure, value in (saving | pausing | restoring).items():
                figures[figure].append(value)
    for figure in trials[OURS]:
        ours, theirs = (statistics.median(trials[name][figure]) for name in (OURS, ORBAX))
        ratio = f", {theirs / ours:.1f} times as long" if figure.endswith("_s") else ""
        print(f"{figure}: {OURS} {ours:.2f}, {ORBAX} {theirs:.2f}{ratio}")


if __name__ == "__main__":
    app.run(main)
