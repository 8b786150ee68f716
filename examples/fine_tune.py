"""Trains a head on a real sentence encoder, and warm-starts an edited model from that run.

It downloads sentence-transformers/all-MiniLM-L6-v2 (90 MB, Apache 2.0), and needs:
pip install huggingface_hub safetensors
"""

import pathlib
import tempfile

import keras
import numpy as np
from huggingface_hub import hf_hub_download
from keras import layers
from safetensors.numpy import load_file

import checkpoint_io as cio

REPOSITORY, WIDTH, HEADS, LENGTH = "sentence-transformers/all-MiniLM-L6-v2", 384, 12, 8


def make_encoder():
    """BERT for unpadded input. Layers have the names of the published weights."""

    def dense(name, units=WIDTH, activation=None):
        return layers.Dense(units, activation, name=name)

    def norm(name):
        return layers.LayerNormalization(epsilon=1e-12, name=f"{name}.LayerNorm")

    tokens = keras.Input((LENGTH,), dtype="int32")
    zeros = tokens * 0
    x = layers.Embedding(30522, WIDTH, name="embeddings.word_embeddings")(tokens)
    positions = zeros + np.arange(LENGTH, dtype="int32")
    x += layers.Embedding(512, WIDTH, name="embeddings.position_embeddings")(positions)
    x += layers.Embedding(2, WIDTH, name="embeddings.token_type_embeddings")(zeros)
    x = norm("embeddings")(x)
    for block in (f"encoder.layer.{number}" for number in range(6)):
        parts = (dense(f"{block}.attention.self.{part}")(x) for part in ("query", "key", "value"))
        q, k, v = (layers.Reshape((LENGTH, HEADS, -1))(part) for part in parts)
        mixed = layers.Reshape((LENGTH, WIDTH))(keras.ops.dot_product_attention(q, k, v))
        x = norm(f"{block}.attention.output")(x + dense(f"{block}.attention.output.dense")(mixed))
        inner = dense(f"{block}.intermediate.dense", 4 * WIDTH, "gelu")(x)
        x = norm(f"{block}.output")(x + dense(f"{block}.output.dense")(inner))
    return keras.Model(tokens, layers.GlobalAveragePooling1D()(x), name="encoder")


encoder = make_encoder()
published = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
for layer in encoder.layers:
    for weight, part in zip(layer.weights, ("weight", "bias"), strict=False):
        value = published[f"{layer.name}.{part}"]
        weight.assign(value.T if isinstance(layer, layers.Dense) else value)

vocabulary = pathlib.Path(hf_hub_download(REPOSITORY, "vocab.txt")).read_text("utf-8").split("\n")
texts = ["the cat sleeps all day .", "my dog chased a ball .", "interest rates rose again today ."]
x = np.array([[*map(vocabulary.index, f"[CLS] {text} [SEP]".split())] for text in texts])
y = np.array([0, 0, 1])

with tempfile.TemporaryDirectory() as folder:
    encoder.trainable = False
    model = keras.Sequential([encoder, layers.Dense(2, "softmax", name="head")])
    model.compile("adam", "sparse_categorical_crossentropy")
    model.fit(x, y, epochs=3, verbose=0, callbacks=[cio.ShardedCheckpoint(folder)])

    tuned = keras.Sequential([make_encoder(), layers.Dropout(0.1), layers.Dense(5, name="head")])
    tuned(x)
    options = cio.CheckpointOptions(rules=cio.RestoreRules(skip_mismatch=True))
    print(cio.load_weights(tuned, folder, options=options).report)

np.testing.assert_array_equal(tuned.layers[0](x), encoder(x))
print("The edited model's encoder gives the same embeddings.")
