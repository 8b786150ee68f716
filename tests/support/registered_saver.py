"""A class that TensorFlow saves with a registered saver."""

import tensorflow as tf
from tensorflow.python.saved_model import registration


class Stack(tf.__internal__.tracking.AutoTrackable):
    def __init__(self, values):
        self.values = tf.constant(values)


def save_stacks(trackables, file_prefix):
    names, tensors = list(trackables), [stack.values for stack in trackables.values()]
    tf.raw_ops.SaveV2(
        prefix=file_prefix, tensor_names=names, shape_and_slices=[""] * len(names), tensors=tensors
    )
    return file_prefix


def restore_stacks(trackables, merged_prefix):
    for name, stack in trackables.items():
        (stack.values,) = tf.raw_ops.RestoreV2(
            prefix=merged_prefix, tensor_names=[name], shape_and_slices=[""], dtypes=[tf.float32]
        )


registration.register_checkpoint_saver(
    name="stacks",
    predicate=lambda obj: isinstance(obj, Stack),
    save_fn=save_stacks,
    restore_fn=restore_stacks,
)
