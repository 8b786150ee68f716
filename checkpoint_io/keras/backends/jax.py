"""The `Backend` of Keras 3 on JAX."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from checkpoint_io.api.checkpoint import Checkpoint
from checkpoint_io.api.manager import open_manager
from checkpoint_io.fit.non_finite import WITH_INFINITY, odd_in_array
from checkpoint_io.fit.private.fit_loop import FitLoop
from checkpoint_io.fit.private.loop_jax import Keras3OnJax
from checkpoint_io.jax.sources import on_host
from checkpoint_io.keras.graph.completeness import require_complete
from checkpoint_io.keras.loader import KerasLoader
from checkpoint_io.keras.on_jax.manager import CheckpointManager
from checkpoint_io.keras.private.variables import value_of
from checkpoint_io.keras.state import KerasState
from checkpoint_io.options import CheckpointOptions
from checkpoint_io.pairing.report import RestoreReport
from checkpoint_io.pairing.rules import RestoreRules
from checkpoint_io.restore.reader import BundleReader
from sharding_policies import log

__all__ = ["Checkpoint", "CheckpointManager", "open_manager"]

_extremes = jax.jit(lambda array: jnp.stack([array.min(), array.max()]))


def errors() -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext()


def fit_loop(model: Any, directory: str, options: CheckpointOptions) -> FitLoop:
    return Keras3OnJax(model)


def is_stepwise(model: Any) -> bool:
    return True


def on_any_worker(model: Any, flags: Sequence[bool]) -> Sequence[bool]:
    if jax.process_count() == 1:
        return flags
    return list(multihost_utils.process_allgather(np.array(flags)).any(axis=0))


def save_counter(checkpoint: Any) -> Any:
    return checkpoint.save_counter


def state(
    checkpoint: Any,
    options: CheckpointOptions,
    extra: Mapping[str, Any] | None = None,
    read: Callable[[str], object] | None = None,
) -> KerasState:
    return KerasState(checkpoint, options, extra, read)


def restore_whole(
    checkpoint: Any,
    reader: BundleReader,
    options: CheckpointOptions,
    prefix: str,
    weights_of: str | None = None,
) -> RestoreReport:
    approve = functools.partial(require_complete, prefix=prefix, weights_of=weights_of)
    return KerasLoader(reader, options).restore(checkpoint, weights_of is not None, approve).report


def restore_variables(
    reader: BundleReader, variables: Mapping[str, Any], rules: RestoreRules | None, in_place: bool
) -> RestoreReport:
    loader = KerasLoader(reader, CheckpointOptions(rules=rules, in_place=in_place))
    loader.claim(variables)
    loader.load()
    return loader.matcher.report()


def read(variables: Sequence[Any]) -> list[Any]:
    return [value_of(variable) for variable in variables]


def same(earlier: Any, later: Any) -> bool:
    if earlier.is_deleted():
        log.warning(
            "As fit ended, another model ran on this one's weights. If a callback has changed them "
            "too, the last checkpoint lacks that change.",
            once=True,
        )
        return True
    return earlier is later or bool(jnp.array_equal(earlier, later, equal_nan=True))


def odd_values(variables: Sequence[Any]) -> list[Callable[[], set[str]]]:
    return [functools.partial(_odd_among, _telling_values(array)) for array in read(variables)]


def _telling_values(array: Any) -> list[Any]:
    """Arrays that have whatever is not finite in this one, and that outlast its donation."""
    if array.dtype.name not in WITH_INFINITY or not array.size:
        return []
    if array.is_fully_addressable and all(map(on_host, array.devices())):
        # While NumPy views a buffer, JAX copies it instead of taking it as a donation.
        return [np.asarray(s.data) for s in array.addressable_shards if not s.replica_id]
    return [_extremes(array)]


def _odd_among(arrays: Sequence[Any]) -> set[str]:
    return {kind for array in arrays for kind in odd_in_array(np.asarray(array).reshape(-1))}
