"""A small KerasHub transformer within and across backends, beside Keras's own `.keras` file."""

import importlib.util

import pytest

from tests.support.processes import run_python

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("keras_hub"), reason="It needs KerasHub."),
]

SAVE_AND_COMPARE = """
    import pathlib, sys
    import keras, keras_hub, numpy as np
    import checkpoint_io as cio

    folder, ids = pathlib.Path(sys.argv[1]), np.arange(8, dtype="int32").reshape(2, 4)
    x, y = {"token_ids": ids, "segment_ids": ids % 2, "padding_mask": ids * 0 + 1}, np.arange(2)

    def backbone():
        sizes = {"num_layers": 2, "num_heads": 1, "hidden_dim": 4, "intermediate_dim": 4}
        return keras_hub.models.BertBackbone(8, max_sequence_length=4, dropout=0, **sizes)

    def task():
        model = keras_hub.models.BertTextClassifier(backbone(), 2, dropout=0)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.Adam(0.01), loss, metrics=None, jit_compile=False)
        model.optimizer.build(model.trainable_variables)
        return model

    def assert_equal(ours, theirs):
        for a, b in zip(ours, theirs, strict=True):
            np.testing.assert_array_equal(a, b)

    trained, name = task(), folder / keras.backend.backend()
    trained.train_on_batch(x, y)
    trained.save(name.with_suffix(".keras"))
    cio.Checkpoint(model=trained).write(name)
    for file in sorted(folder.glob("*.keras")):
        ours, theirs, alone = task(), task(), backbone()
        theirs.load_weights(file)  # `load_model` would give a task a new optimizer.
        cio.Checkpoint(model=ours).read(file.with_suffix("")).assert_consumed()
        cio.load_weights(alone, file.with_suffix(""), rules=cio.RestoreRules(exclude="logits"))
        assert_equal(alone.get_weights(), theirs.backbone.get_weights())
        assert_equal(ours(x), theirs(x))
        for model in (ours, theirs):
            model.train_on_batch(x, y)
        assert_equal(ours.get_weights(), theirs.get_weights())
        print(file.stem)
"""


def test_a_transformer_goes_on_as_from_keras_own_file(tmp_path):
    for backend, sources in [("jax", 1), ("tensorflow", 2), ("jax", 2)]:
        result = run_python(SAVE_AND_COMPARE, tmp_path, env={"KERAS_BACKEND": backend})
        assert result.stdout.split() == ["jax", "tensorflow"][:sources]
