"""Stock TensorFlow's reader and saver, which the tests take as the reference."""

import tensorflow as tf

import checkpoint_io as cio
from sharding_policies import dtypes

# Every fixed-size dtype that this TensorFlow has, and strings.
DTYPES = [name for name in dtypes.BY_NAME if name != "variant" and hasattr(tf.dtypes, name)]
DTYPES += [name for name in dtypes.BY_NAME if hasattr(tf.dtypes.experimental, name)]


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
