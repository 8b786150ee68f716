"""`CheckpointManager` for Keras objects on JAX."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from checkpoint_io.api.checkpoint import count_save
from checkpoint_io.api.manager import CountedManager, open_manager
from checkpoint_io.keras.choosing import instead_of
from checkpoint_io.keras.private.layers import is_keras_variable, is_uninitialized
from checkpoint_io.keras.private.tracking import Root
from checkpoint_io.keras.private.variables import value_of
from checkpoint_io.keras.state import KerasState, is_distributed
from checkpoint_io.keras.walk import walk
from checkpoint_io.manager.manager import Manager, State
from checkpoint_io.manager.retention import Retention
from checkpoint_io.options import own_copy
from checkpoint_io.storage import PathLike


class CheckpointManager(CountedManager):
    __doc__ = CountedManager.__doc__

    def __new__(cls, checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        other = instead_of(cls, checkpoint)
        return other(checkpoint, *args, **kwargs) if other else object.__new__(cls)

    def _open(self, name: str, retention: Retention, mirror: PathLike | None) -> Manager:
        if not isinstance(self._checkpoint, Root):
            raise TypeError(
                f"A manager needs a checkpoint_io.Checkpoint, not {self._checkpoint!r}."
            )
        return open_manager(self._directory, name, retention, self._options, mirror)

    def _in_cluster(self) -> bool:
        return is_distributed()

    def _evaluate(self, value: Any) -> Any:
        if is_keras_variable(value):
            if is_uninitialized(value):  # A step counter may be a running model's.
                walk(self._checkpoint)
            value = value_of(value)
        return super()._evaluate(value)

    def _count_save(self) -> int:
        return count_save(self._checkpoint)

    def _write(self, number: int, options: Any, commit: Callable[[State], str]) -> str:
        return commit(KerasState(self._checkpoint, own_copy(options)))

    def _state_to_restore(self) -> State:
        return KerasState(self._checkpoint, self._options)
