"""A `fit` on several processes of `jax.distributed`, one of which gets SIGTERM."""

import functools
import hashlib
import json
import signal
import sys
from unittest import mock

import jax
import numpy as np
from jax._src.lib import _jax

import checkpoint_io as cio

X = np.random.default_rng(0).normal(size=(32, 4)).astype("f")


def train(folder, sigterm_at=None):
    """Returns a digest of this process's blocks, their layouts, and the steps that it took."""
    import keras

    mesh = keras.distribution.DeviceMesh((2, 2), ["batch", "model"])
    layouts = keras.distribution.LayoutMap(mesh)
    layouts[".*body/kernel"] = ("batch", "model")
    spread = keras.distribution.ModelParallel(layout_map=layouts, auto_shard_dataset=False)
    keras.distribution.set_distribution(spread)
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(8, name="body"), keras.layers.Dropout(0.2), keras.layers.Dense(4)]
    model, steps = keras.Sequential([keras.Input((4,)), *layers]), []
    model.compile(keras.optimizers.Adam(use_ema=True), "mse")

    def count(batch, logs):
        steps.append(batch)
        if len(steps) == sigterm_at:
            signal.raise_signal(signal.SIGTERM)

    callbacks = [keras.callbacks.LambdaCallback(on_batch_end=count)]
    callbacks += [cio.ShardedCheckpoint(folder, save_freq=3)] if folder else []
    own = X[jax.process_index() :: 2]
    model.fit(own, own, 4, 2, verbose=0, shuffle=False, callbacks=callbacks)
    arrays = [variable.value for variable in model.variables + model.optimizer.variables]
    blocks = (np.asarray(s.data).tobytes() for array in arrays for s in array.addressable_shards)
    shapes = [array.addressable_data(0).shape for array in arrays]
    return hashlib.sha256(b"".join(blocks)).hexdigest(), shapes, len(steps)


if __name__ == "__main__":
    folder, address, rank = sys.argv[1:]
    # Left to itself, Gloo listens on the address of the host's name.
    gloo = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    with mock.patch.object(_jax, "make_gloo_tcp_collectives", gloo):
        jax.distributed.initialize(
            address,
            2,
            int(rank),
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
        signal.signal(signal.SIGTERM, lambda *_: None)
        found = {"unbroken": train(None), "stopped": train(folder, 5 if rank == "1" else None)}
        print("FOUND", json.dumps(found | {"resumed": train(folder)}), flush=True)
