"""What a late resume costs beside an early one, and what the check for a blow-up adds to a save.

Run: python -m benchmarks.resume
"""

import json
import os
import statistics
import tempfile
import time

import keras
import numpy as np
import tensorflow as tf

import checkpoint_io as cio
from checkpoint_io.fit.divergence import DivergenceCheck
from checkpoint_io.fit.private.inputs import position_of
from checkpoint_io.fit.private.loop_tensorflow import Keras3OnTensorFlow

EARLY, LATE, EPOCH = 100, 100_000, 100
LATE_REPLAYED = 10_000  # A replay to LATE would take most of a minute.


def endless():
    x = np.ones((64, 4), "f")
    return tf.data.Dataset.from_tensor_slices((x, x)).shuffle(64, seed=1).repeat().batch(2)


def fit(folder, epochs, *others, **settings):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)])
    model.compile("sgd", "mse")
    callbacks = [cio.ShardedCheckpoint(folder, **settings), *others]
    model.fit(
        endless(),
        epochs=epochs,
        steps_per_epoch=EPOCH,
        callbacks=callbacks,
        shuffle=False,
        verbose=0,
    )


@tf.function
def draw(iterator, batches):
    for _ in tf.range(batches):
        iterator.get_next()


def folder_at(root, step):
    """A run's folder at a step. To save the training, one epoch's state is counted forward."""
    folder = os.path.join(root, str(step))
    fit(folder, 1, save_iterator=True)
    prefix = tf.train.latest_checkpoint(folder)
    stored, iterator = cio.load(prefix), iter(endless())
    state = json.loads(stored["_TRAINING_STATE"].item())
    draw(iterator, tf.constant(step))
    state["drawn"] = step
    state["progress"].update(step=step, epoch=step // EPOCH, history=[[EPOCH, step // EPOCH]])
    stored["_TRAINING_STATE"] = json.dumps(state)
    stored["_TRAINING_STATE/iterator"] = position_of(iterator)
    cio.save(prefix, stored)
    return folder


class Reached(Exception):
    pass


def seconds_to_first_step(folder, save_iterator):
    def stop(batch, logs):
        raise Reached

    start = time.perf_counter()
    try:
        fit(
            folder,
            LATE,
            keras.callbacks.LambdaCallback(on_batch_end=stop),
            save_iterator=save_iterator,
        )
    except Reached:
        return time.perf_counter() - start
    raise AssertionError("The resume took no step.")


def share_of_check(root, optimizer):
    """The time of the check over that of a synced save, for 256 MiB of weights."""
    layers = [keras.layers.Dense(2048, kernel_initializer="ones") for _ in range(16)]
    model, divergence = keras.Sequential([keras.Input((2048,)), *layers]), DivergenceCheck()
    model.compile(optimizer, "mse")
    model.optimizer.build(model.trainable_variables)
    divergence.set_baseline(model, Keras3OnTensorFlow.non_finite)
    checkpoint, ratios = cio.Checkpoint(model=model), []
    for _ in range(5):
        start = time.perf_counter()
        assert divergence.check(model, Keras3OnTensorFlow.non_finite)()
        checked = time.perf_counter()
        checkpoint.write(os.path.join(root, optimizer))
        ratios.append((checked - start) / (time.perf_counter() - checked))
    return statistics.median(ratios)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        first = folder_at(root, EARLY)
        for stored, step, repeats in ((True, LATE, 3), (False, LATE_REPLAYED, 1)):
            folders = first, folder_at(root, step)
            runs = [[seconds_to_first_step(f, stored) for f in folders] for _ in range(repeats)]
            early, late = np.median(runs, axis=0)
            print(
                f"save_iterator={stored}: step {step:,} takes {late / early:.1f} times step {EARLY}"
            )
        for optimizer in ("sgd", "adam"):
            print(
                f"With {optimizer}, the check adds {share_of_check(root, optimizer):.0%} to a save"
            )
