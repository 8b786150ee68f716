"""Seeded models, edited after their save, and restored through every entry point."""

import random

import pytest
import tensorflow as tf

import checkpoint_io as cio
from tests.support.edited_models import (
    both,
    by_callback,
    by_checkpoint,
    by_manager,
    has_names,
    make,
    values,
)

KINDS = ["sequential", "nested", "functional", "branches", "subclassed"]


def cases(quick, count):
    """Each kind of model has `quick` seeds in a default run. Half the seeds name no layer."""
    rng = random.Random(0)
    for number, kind in enumerate(KINDS):
        for seed in range(count):
            named = (seed + number) % 2
            names = [name if named and rng.random() < 0.7 else None for name in "abcd"]
            marks = [pytest.mark.slow] * (seed >= quick)
            yield pytest.param(kind, names, 100 * seed + number, id=f"{kind}-{seed}", marks=marks)


@both
@pytest.mark.parametrize(("kind", "names", "seed"), list(cases(1, 2)))
def test_every_weight_of_a_checkpoint_goes_to_its_own_layer(tmp_path, k, kind, names, seed):
    old, saved = make(k, kind, names, seed)
    path = cio.CheckpointManager(cio.Checkpoint(model=old), tmp_path / "managed", 1).save()
    untrained = values(saved)
    by_callback(old, run := str(tmp_path / "run"))
    ways = [(by_checkpoint, path), (by_manager, path), (cio.load_weights, path), (by_callback, run)]
    for edit, (restore, source) in enumerate(ways, 1):
        new, layers = make(k, kind, names, seed + 10 * edit)
        restore(new, source)
        assert values(layers) == (values(saved) if source is run else untrained), restore.__name__


@both
@pytest.mark.parametrize("kind", ["sequential", "nested", "functional"])
def test_a_stock_checkpoint_is_matched_in_the_same_way(prefix, k, kind):
    names = "abcd" if kind == "nested" else [None] * 4
    (old, saved), (new, layers) = (make(k, kind, names, seed) for seed in range(2))
    cio.load_weights(new, tf.train.Checkpoint(model=old).write(prefix))
    assert values(layers) == values(saved)


@both
@pytest.mark.parametrize(("kind", "names", "seed"), list(cases(1, 4)))
def test_a_keras_file_gives_right_values_wherever_keras_does(tmp_path, k, kind, names, seed):
    old, saved = make(k, kind, names, seed)
    old.save_weights(path := str(tmp_path / "m.weights.h5"))
    old.save(archive := str(tmp_path / "m.keras"))
    by_keras, theirs = make(k, kind, names, seed + 10)
    by_keras.optimizer = None  # Keras would want it to fit as well.
    by_keras.load_weights(path)

    new, layers = make(k, kind, names, seed + 10)
    before = values(layers)
    try:
        cio.load_weights(new, path)
    except cio.MismatchError:
        assert values(layers) == before and values(theirs) != values(saved)
    else:
        assert values(layers) == values(saved if has_names(path) else theirs)

    new, layers = make(k, kind, names, seed + 10)
    cio.load_weights(new, archive)
    assert values(layers) == values(saved)
