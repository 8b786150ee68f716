"""The `Backend` of tf_keras, and of Keras 3 on TensorFlow."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from checkpoint_io.fit.non_finite import ABOVE, BELOW, NAN, WITH_INFINITY, odd_in_array
from checkpoint_io.fit.private.fit_loop import FitLoop
from checkpoint_io.fit.private.loop_tensorflow import Keras3OnTensorFlow
from checkpoint_io.fit.private.loop_tf_keras import TfKerasLoop
from checkpoint_io.keras.graph.completeness import require_complete
from checkpoint_io.keras.private.layers import is_layer
from checkpoint_io.options import CheckpointOptions
from checkpoint_io.pairing.report import RestoreReport
from checkpoint_io.restore.reader import BundleReader
from checkpoint_io.tf.checkpoint import Checkpoint
from checkpoint_io.tf.errors import as_stock_errors
from checkpoint_io.tf.graph.object_graph import Item, variable_items
from checkpoint_io.tf.graph.restorer import restore_graph, restore_variables
from checkpoint_io.tf.manager import CheckpointManager, open_manager
from checkpoint_io.tf.options import own_copy
from checkpoint_io.tf.private import holdings, internals
from checkpoint_io.tf.private.checkpoints import graph_view
from checkpoint_io.tf.state import GraphState, why_stock_ops
from checkpoint_io.tf.variables import tensors

__all__ = ["Checkpoint", "CheckpointManager", "open_manager", "restore_variables"]


def errors() -> contextlib.AbstractContextManager[object]:
    return as_stock_errors()


def fit_loop(model: Any, directory: str, options: CheckpointOptions) -> FitLoop:
    loop = Keras3OnTensorFlow(model) if is_layer(model) else TfKerasLoop(model)
    if reason := why_stock_ops(directory, own_copy(options)):
        raise ValueError(f"ShardedCheckpoint does not work {reason}. Use a CheckpointManager.")
    return loop


def is_stepwise(model: Any) -> bool:
    return not internals.uses_coordinator(model.distribute_strategy)


def on_any_worker(model: Any, flags: Sequence[bool]) -> Sequence[bool]:
    strategy = model.distribute_strategy
    if not is_stepwise(model) or not internals.has_several_workers(strategy):
        return flags
    counts = strategy.run(tf.identity, args=(tf.constant(flags, tf.float32),))
    return list(strategy.reduce("SUM", counts, axis=None).numpy() > 0)


def save_counter(checkpoint: Any) -> Any:
    # Made now, the counter marks the checkpoint as a cluster's before any weight exists.
    strategy = checkpoint.model.distribute_strategy
    with contextlib.nullcontext() if tf.distribute.has_strategy() else strategy.scope():
        return checkpoint.save_counter


def state(
    checkpoint: Any,
    options: CheckpointOptions,
    extra: Mapping[str, Any] | None = None,
    read: Callable[[str], object] | None = None,
) -> GraphState:
    items: list[Item] = []
    for key, value in (extra or {}).items():
        is_variable = hasattr(value, "assign")
        items += variable_items(key, value) if is_variable else [Item(key, "", value, None)]
    return GraphState(checkpoint, own_copy(options), items, read)


def restore_whole(
    checkpoint: Any,
    reader: BundleReader,
    options: CheckpointOptions,
    prefix: str,
    weights_of: str | None = None,
) -> RestoreReport:
    approve = functools.partial(require_complete, prefix=prefix, weights_of=weights_of)
    view, weights_only = graph_view(checkpoint), weights_of is not None
    return restore_graph(view, reader, own_copy(options), weights_only, approve).report


def read(variables: Sequence[Any]) -> list[Any]:
    held = [holdings.of_trackable(each) or holdings.of_variable(each) for each in variables]
    shared = iter(holdings.read_together([h for h in held if isinstance(h, holdings.Holding)]))
    return [
        next(shared) if isinstance(holding, holdings.Holding) else tf.convert_to_tensor(variable)
        for variable, holding in zip(variables, held, strict=True)
    ]


def same(earlier: Any, later: Any) -> bool:
    if _is_on_host(earlier) and _is_on_host(later):
        first, second = (tensors.to_array(each).ctypes.data for each in (earlier, later))
        if first == second:
            return True
    with tf.device(earlier.device):
        equal = earlier == later
        if earlier.dtype.is_floating:
            equal |= tf.math.is_nan(earlier) & tf.math.is_nan(later)
        return bool(tf.reduce_all(equal))


def odd_values(variables: Sequence[Any]) -> list[Callable[[], set[str]]]:
    return [functools.partial(_odd_values, tensor) for tensor in read(variables)]


def _odd_values(tensor: Any) -> set[str]:
    if tensor.dtype.name not in WITH_INFINITY:
        return set()
    if _is_on_host(tensor):
        return odd_in_array(tensors.to_array(tensor).reshape(-1))
    with tf.device(tensor.device):
        if math.isfinite(tf.reduce_sum(tensor)):
            return set()
        tests = {NAN: tf.math.is_nan, ABOVE: lambda t: t == math.inf}
        tests[BELOW] = lambda t: t == -math.inf
        return {kind for kind, test in tests.items() if tf.reduce_any(test(tensor))}


def _is_on_host(tensor: Any) -> bool:
    """Whether NumPy can view a tensor."""
    return tensors.on_host(tensor.backing_device, internals.local_task())
