"""A checkpoint object as a state, for itself and for the manager."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from checkpoint_io.bundle.entries import OBJECT_GRAPH_KEY, Label
from checkpoint_io.cluster.team import Team
from checkpoint_io.formats.labels import stored_labels
from checkpoint_io.jax.variables import stored_value
from checkpoint_io.keras.graph import missed
from checkpoint_io.keras.loader import KerasLoader
from checkpoint_io.keras.private.layers import is_keras_variable, is_uninitialized
from checkpoint_io.keras.private.optimizers import variables_in
from checkpoint_io.keras.private.tracking import is_optimizer
from checkpoint_io.keras.private.variables import value_of
from checkpoint_io.keras.walk import require_all_reached, variable_items, walk
from checkpoint_io.manager.manager import Teams
from checkpoint_io.options import CheckpointOptions, settings_of
from checkpoint_io.restore.reader import BundleReader
from checkpoint_io.save.job import run_save
from checkpoint_io.storage import locate
from checkpoint_io.trees.state import TreeSaver, teams_of
from sharding_policies.base import require_policy


def is_distributed() -> bool:
    """Whether this process is one of several under `jax.distributed`."""
    jax = sys.modules.get("jax")
    return jax is not None and bool(jax.distributed.is_initialized())


def values_of(checkpoint: Any, extra: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Label]]:
    """All that a checkpoint of the objects holds by key, with `extra`, and the labels."""
    require_all_reached(checkpoint)
    graph = walk(checkpoint)
    missed.add_missed(graph, variable_items)
    counters = {id(vars(checkpoint).get("save_counter"))}
    for optimizer in filter(is_optimizer, graph.objects):
        counters.update(id(variable) for variable in variables_in(optimizer) if not variable.shape)
    values = {item.key: item.value for item in graph.items}
    values[OBJECT_GRAPH_KEY] = np.array(graph.proto.SerializeToString(), object)
    return {
        key: stored_value(value, id(value) in counters) if is_keras_variable(value) else value
        for key, value in (values | dict(extra)).items()
    }, missed.labels_in(graph)


class KerasState:
    """The objects of a checkpoint, and `extra` variables and arrays to save beside them.

    `read` restores from a prefix, for a caller that does more than the loader alone.
    """

    def __init__(
        self,
        checkpoint: Any,
        options: CheckpointOptions,
        extra: Mapping[str, Any] | None = None,
        read: Callable[[str], object] | None = None,
    ) -> None:
        if options.experimental_io_device:
            raise ValueError("experimental_io_device needs the TensorFlow backend of Keras.")
        self._checkpoint, self._options, self._extra = checkpoint, options, extra or {}
        self._read = read
        self.durable, self.in_background = options.durable, bool(options.enable_async)

    def capture(self, prefix: str) -> Callable[[str], None]:
        """Takes the present arrays, in a way that outlasts their donation to the next step."""
        options = self._options
        saver = TreeSaver(
            require_policy(options.policy, "policy"),
            settings_of(options),
            options.cluster_timeout,
            self.in_background,
            options.incremental,
            None if options.base is None else locate(options.base, options.storage_options),
        )
        job = saver.job(prefix, *values_of(self._checkpoint, self._extra))
        return functools.partial(run_save, job)

    def saved(self, prefix: str) -> None:
        """Runs the write callbacks, which take the prefix or nothing."""
        for callback in self._options.experimental_write_callbacks or ():
            callback(*[prefix] * bool(inspect.signature(callback).parameters))

    def restore(self, prefix: str) -> object:
        """Restores, and returns the status."""
        if self._read is not None:
            return self._read(prefix)
        options = self._options
        place = locate(prefix, options.storage_options)
        loader = KerasLoader(BundleReader(place, settings_of(options), stored_labels), options)
        return loader.restore(self._checkpoint)

    def teams(self) -> Teams:
        """All of JAX's processes if they share a variable, and else this process alone."""
        if not is_distributed():
            return Team.alone
        graph = walk(self._checkpoint)
        missed.add_missed(graph, variable_items, with_extras=False)
        variables = (item.value for item in graph.items)
        arrays = (value_of(variable) for variable in variables if not is_uninitialized(variable))
        return teams_of(arrays, self._options.cluster_timeout)
