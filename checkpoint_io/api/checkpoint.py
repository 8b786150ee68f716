"""`Checkpoint` for Keras objects on JAX."""

from __future__ import annotations

import functools
import os
from typing import Any

from checkpoint_io.api import frameworks
from checkpoint_io.bundle.entries import NO_LABEL
from checkpoint_io.keras.choosing import instead_of
from checkpoint_io.keras.graph.completeness import report_of
from checkpoint_io.keras.loader import KerasLoader
from checkpoint_io.keras.private.tracking import ANY_CONTAINER, Root, is_node_on_jax
from checkpoint_io.keras.private.variables import require_supported_backend, value_of
from checkpoint_io.keras.state import KerasState, values_of
from checkpoint_io.keras.status import LoadStatus
from checkpoint_io.keras.walk import require_all_reached
from checkpoint_io.manager import unmanaged
from checkpoint_io.options import CheckpointOptions, own_copy
from checkpoint_io.pairing.report import RestoreReport
from checkpoint_io.pairing.rules import RestoreRules
from checkpoint_io.restore.reader import BundleReader
from checkpoint_io.runtime import background
from checkpoint_io.runtime.settings import Settings
from checkpoint_io.save.reuse.increments import preview
from checkpoint_io.storage import Location, PathLike, locate
from sharding_policies import Plan, ShardingPolicy
from sharding_policies.validation import lay_out


class Checkpoint(Root):
    """Saves Keras layers, optimizers and variables as `tf.train.Checkpoint` does on TensorFlow.

    They may be in plain lists, tuples and dicts. A layer must be built before it is restored.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        other = instead_of(cls, [args, kwargs])
        return other(*args, **kwargs) if other else object.__new__(cls)

    def __init__(self, root: Any = None, **kwargs: Any) -> None:
        require_supported_backend()
        given = kwargs if root is None else {**kwargs, "root": root}
        vars(self).update(sorted(given.items()))
        require_all_reached(self)
        for name, value in given.items():
            if not is_node_on_jax(value) and not isinstance(value, ANY_CONTAINER):
                raise ValueError(
                    f"{name} must be a Keras layer, optimizer or variable, or a list, tuple or "
                    f"dict of such, but is a {type(value).__name__}."
                )

    @functools.cached_property
    def save_counter(self) -> Any:
        """The variable that numbers the checkpoints of `save`."""
        import keras

        return keras.Variable("zeros", (), "int32", trainable=False, name="save_counter")

    def save(self, file_prefix: PathLike, options: Any = None) -> str:
        """Saves to `file_prefix` with the next `save_counter` appended, and returns that prefix."""
        background.wait()  # Before the counter moves, since this may raise.
        own = own_copy(options)
        prefix = f"{os.fsdecode(file_prefix)}-{count_save(self)}"
        place = locate(prefix, own.storage_options)
        own.experimental_write_callbacks = [
            *(own.experimental_write_callbacks or ()),
            lambda: unmanaged.list_alone(place, own.durable),
        ]
        return self.write(prefix, own)

    def write(self, file_prefix: PathLike, options: Any = None) -> str:
        """Saves to the prefix as it is, and returns it."""
        own, prefix = own_copy(options), os.fsdecode(file_prefix)
        unmanaged.save(KerasState(self, own), prefix, own.storage_options)
        return prefix

    def read(self, save_path: PathLike | None, options: Any = None) -> Any:
        """Restores from a prefix that `write` or `save` returned, and returns a status."""
        state = KerasState(self, own_copy(options))
        background.wait()
        return LoadStatus(None) if save_path is None else state.restore(os.fsdecode(save_path))

    def restore(self, save_path: PathLike | None, options: Any = None) -> Any:
        """The same as `read`."""
        return self.read(save_path, options)

    def sync(self) -> None:
        """Waits for the background save, if there is one, and raises its failure."""
        background.wait(insist=True)

    def dry_save(self, policy: ShardingPolicy, base: Location | None, settings: Settings) -> Plan:
        values, labels = values_of(self, {})
        sources = frameworks.sources(values, policy.stock_compatible, snapshot=False)
        for source in sources:
            source.info = labels.get(source.info.key, NO_LABEL).on(source.info)
        layout = lay_out(policy, [source.info for source in sources])
        return layout.to_plan() if base is None else preview(layout, sources, base, settings)

    def dry_restore(self, reader: BundleReader, rules: RestoreRules | None) -> RestoreReport:
        loader = KerasLoader(reader, CheckpointOptions(rules=rules))
        loader.gather(self)
        return report_of(loader)


def count_save(checkpoint: Checkpoint) -> int:
    """Moves `save_counter` on, and gives a number that no other thread gets."""
    with unmanaged.counting:
        checkpoint.save_counter.assign_add(1)
        return int(value_of(checkpoint.save_counter))
