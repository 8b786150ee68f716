"""Tensors and variables that are saved by name, outside an object graph."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from checkpoint_io.tf.graph.capture import detached, sources_of
from checkpoint_io.tf.graph.object_graph import Item, variable_items
from checkpoint_io.tf.traces import outside_traces
from checkpoint_io.transfer import blocks
from checkpoint_io.transfer.sources import Source


@outside_traces
def value_sources(key: str, value: Any, stock_compatible: bool, snapshot: bool) -> list[Source]:
    """The sources for a tensor or any kind of variable, as it is now."""
    if not tf.executing_eagerly():
        raise TypeError(f"Cannot save {key!r} from a graph; use checkpoint_io.Checkpoint.")
    if isinstance(value, tf.SparseTensor | tf.RaggedTensor | tf.IndexedSlices):
        raise TypeError(f"Cannot save {key!r}: save the parts of a {type(value).__name__}.")
    with tf.device(None):
        is_tensor = isinstance(value, tf.Tensor)
        items = [Item(key, "", value, None)] if is_tensor else variable_items(key, value)
        sources = list(sources_of(detached(items) if snapshot else items, stock_compatible))
    if not sources:
        raise ValueError(f"Cannot save {key!r}: the variable is not initialized.")
    return (
        list(blocks.block_sources(sources, None, stock_compatible)) if len(items) > 1 else sources
    )
