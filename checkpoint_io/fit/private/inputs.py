"""Describes a `fit`'s input without drawing from it, and reads and sets an iterator's position.

It imports no TensorFlow: whoever passes a `tf.data` input has done so.
"""

from __future__ import annotations

import sys
from typing import SupportsInt

import msgspec

from checkpoint_io.fit.progress import Input
from checkpoint_io.fit.types import BatchIterator, Dataset
from sharding_policies import log

# Stages that give one element for each that they take, in the same order.
_ONE_FOR_ONE = ("MapDataset", "PrefetchDataset", "OptionsDataset", "CacheDataset")


class NoPositionError(Exception):
    """The input has no position that could be stored."""


def is_dataset(given: object) -> bool:
    """Whether an input is a `tf.data.Dataset`."""
    tf = sys.modules.get("tensorflow")
    return tf is not None and isinstance(given, tf.data.Dataset)


def described(
    found: Input,
    steps_per_call: SupportsInt,
    dataset: Dataset | None,
    shuffle: object,
    size: int | None,
    examples: int | None,
) -> Input:
    """Completes `found` from the dataset, or else from the arrays' batch size and length."""
    in_order = size is not None and not shuffle
    if dataset is not None:
        size, examples, in_order = _batching(dataset)
    numbers = (size, examples, found.batches, found.steps_per_epoch)
    size, examples, batches, steps = (None if n is None else int(n) for n in numbers)
    return msgspec.structs.replace(
        found,
        batch_size=size,
        examples=examples,
        batches=batches,
        steps_per_epoch=steps,
        steps_per_call=int(steps_per_call),
        in_order=in_order,
    )


def _batching(dataset: Dataset) -> tuple[int | None, int | None, bool]:
    """The batch size, the number of examples, and whether their order is fixed."""
    stages = [dataset]
    while len(below := stages[-1]._inputs()) == 1:
        stages.append(below[0])
    for number, stage in enumerate(stages[:-1]):
        if type(stage).__name__.endswith("BatchDataset") and hasattr(stage, "_batch_size"):
            examples = int(stages[number + 1].cardinality())
            in_order = all(
                type(later).__name__.endswith(_ONE_FOR_ONE) for later in stages[:number]
            ) and not _has_unseeded_shuffle(stage)
            return int(stage._batch_size), examples if examples >= 0 else None, in_order
    shape = getattr(sys.modules["tensorflow"].nest.flatten(dataset.element_spec)[0], "shape", None)
    return shape[0] if shape is not None and shape.rank else None, None, False


def _has_unseeded_shuffle(stage: Dataset) -> bool:
    """Whether there is a shuffle with no seed, in this stage or before it."""
    if type(stage).__name__.endswith("ShuffleDataset") and not (stage._seed or stage._seed2):
        return True
    return any(map(_has_unseeded_shuffle, stage._inputs()))


def position_of(iterator: BatchIterator) -> bytes:
    """An iterator's state. Raises `NoPositionError` if TensorFlow cannot give it."""
    tf = sys.modules["tensorflow"]
    if not isinstance(iterator, tf.data.Iterator) or not hasattr(iterator, "_iterator_resource"):
        raise NoPositionError("the input is distributed")
    try:
        (state,) = iterator._serialize_to_tensors().values()
        return bytes(tf.io.serialize_tensor(state).numpy())
    except tf.errors.OpError as error:
        raise NoPositionError(error.message.rstrip(".")) from None


def move_to(iterator: BatchIterator, position: bytes | None) -> bool:
    """Restores an iterator's stored position, and returns whether that worked."""
    if position is None:
        return False
    problem = "the input is distributed"
    if hasattr(iterator, "_iterator_resource"):
        tf = sys.modules["tensorflow"]
        try:
            state = tf.io.parse_tensor(position, tf.variant)
            tf.raw_ops.DeserializeIterator(
                resource_handle=iterator._iterator_resource, serialized=state
            )
            return True
        except tf.errors.OpError as error:
            problem = error.message
            # The attempt has cancelled the iterator.
            tf.raw_ops.MakeIterator(
                dataset=iterator._dataset._variant_tensor, iterator=iterator._iterator_resource
            )
    log.warning("Replaying the input, since the stored position does not fit it: %s", problem)
    return False
