"""The config in a `.keras` file must give the order of its model's connections."""

import numpy as np
import pytest
import tensorflow as tf

import checkpoint_io as cio
from tests.support.edited_models import both


def tangled(k, keywords, has_dropout=False):
    """It has shared layers and models, masks, plain operations, keywords and dicts."""
    L = k.layers
    inputs = {name: k.Input((3,), dtype="int32", name=name) for name in "zy"}
    words, drop = L.Embedding(5, 4, mask_zero=True), L.Dropout(0.1)
    inner = k.Sequential([k.Input((3, 4)), L.Dense(4)])
    nested = k.Model(x := k.Input((3, 4)), L.Dense(4)(x))
    drop(k.Input((4,)))  # A call outside the model.
    a, b = (nested(inner(drop(L.Dense(4)(words(one))))) for one in inputs.values())
    mixed = L.MultiHeadAttention(1, 2)(L.Dense(4)(b), **{w: L.Dense(4)(a) * 2 for w in keywords})
    last = L.LSTM(4)(mixed, initial_state=[L.Dense(4)(one[:, 0]) for one in (a, b)])
    outputs = {"q": L.Dropout(0.1)(last) if has_dropout else last, "p": L.Dense(4)(b + a)}
    return k.Model(inputs, outputs)


@both
@pytest.mark.filterwarnings("ignore:Layer .* mask")
@pytest.mark.parametrize(
    ("keywords", "edited"), [(["value", "key"], False), (["key", "value"], True)]
)
def test_a_tangled_model_loads_from_its_archive(tmp_path, k, keywords, edited):
    old, new = tangled(k, keywords), tangled(k, keywords, edited)
    old.save(archive := str(tmp_path / "m.keras"))
    cio.load_weights(new, archive)
    x = {"z": tf.constant([[1, 2, 0]]), "y": tf.constant([[3, 4, 1]])}
    for name, expected in old(x).items():
        np.testing.assert_array_equal(new(x)[name], expected)
