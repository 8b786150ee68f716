"""What several test modules share."""

import glob
import os
import pathlib
import subprocess
import sys
import textwrap

import numpy as np
import tensorflow as tf

import checkpoint_io as cio
from sharding_policies import dtypes

ROOT = pathlib.Path(__file__).parent.parent
VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"
# Every fixed-size dtype that this TensorFlow has, and strings.
DTYPES = [name for name in dtypes.BY_NAME if name != "variant" and hasattr(tf.dtypes, name)]
DTYPES += [name for name in dtypes.BY_NAME if hasattr(tf.dtypes.experimental, name)]


def random_array(dtype, shape, rng=None):
    """Random bit patterns, NaNs among them."""
    rng = rng or np.random.default_rng(0)
    count = int(np.prod(shape))
    if dtype == "string":
        lengths = rng.choice([0, 1, 2, 5, 127, 128, 300], count)
        array = np.empty(count, object)
        array[:] = [rng.bytes(n) for n in lengths]
        return array.reshape(shape)
    kind = dtypes.BY_NAME[dtype]
    top = {"bool": 2, "int4": 16, "uint4": 16, "int2": 4, "uint2": 4, "float4_e2m1fn": 16}
    raw = rng.integers(0, top.get(dtype, 256), count * kind.itemsize, dtype=np.uint8)
    return raw.view(kind.numpy).reshape(shape)


def bits(value):
    """A value that compares equal just when shape and bits are."""
    array = value.numpy() if hasattr(value, "numpy") else value
    array = np.array(array, object) if isinstance(array, bytes) else np.asarray(array)
    return array.shape, array.ravel().tolist() if array.dtype == object else array.tobytes()


def stock_read(prefix, key, dtype, spec=""):
    (tensor,) = tf.raw_ops.RestoreV2(
        prefix=prefix, tensor_names=[key], shape_and_slices=[spec], dtypes=[tf.as_dtype(dtype)]
    )
    return tensor


def stock_load(prefix):
    reader = tf.train.load_checkpoint(prefix)
    return {key: reader.get_tensor(key) for key in reader.get_variable_to_shape_map()}


def save_with(saver, prefix, policy, **objects):
    """Writes objects with the "stock" saver or with "ours"."""
    kind = tf.train.Checkpoint if saver == "stock" else cio.Checkpoint
    options = tf.train.CheckpointOptions(experimental_sharding_callback=policy)
    return kind(**objects).write(prefix, options)


def restore_with(loader, prefix, **objects):
    kind = tf.train.Checkpoint if loader == "stock" else cio.Checkpoint
    return kind(**objects).read(prefix).assert_consumed()


def data_files(prefix):
    return sorted(glob.glob(glob.escape(prefix) + ".data-*"))


def file_sizes(prefix):
    return [os.path.getsize(path) for path in data_files(prefix)]


def flip(path, offset=0):
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1]))


def child_env(**extra):
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]), **extra}
    env.pop("TF_XLA_FLAGS", None)
    return env


def run_python(code, *args, check=True, env=None):
    """Runs code in a fresh interpreter."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, env=child_env(**env or {}))
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done
