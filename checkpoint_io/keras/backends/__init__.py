"""All that the callback and `load_weights` ask of a framework. Only the one in use is imported."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, cast

from checkpoint_io.fit.private.fit_loop import FitLoop
from checkpoint_io.keras.private.layers import is_layer
from checkpoint_io.keras.private.variables import require_supported_backend
from checkpoint_io.manager.manager import Manager, State
from checkpoint_io.manager.retention import Retention
from checkpoint_io.options import CheckpointOptions
from checkpoint_io.pairing.report import RestoreReport
from checkpoint_io.pairing.rules import RestoreRules
from checkpoint_io.restore.reader import BundleReader


class Backend(Protocol):
    """What each module of this folder that is named after a framework has."""

    @property
    def Checkpoint(self) -> Any:
        """The class of checkpoint objects."""

    @property
    def CheckpointManager(self) -> Any:
        """The class of their managers."""

    def errors(self) -> contextlib.AbstractContextManager[object]:
        """Raises our errors as the framework's users would catch them."""

    def fit_loop(self, model: Any, directory: str, options: CheckpointOptions) -> FitLoop:
        """The `fit` under way, unless the callback cannot save to the folder from it."""

    def is_stepwise(self, model: Any) -> bool:
        """Whether callbacks hear of each step before the next one begins."""

    def on_any_worker(self, model: Any, flags: Sequence[bool]) -> Sequence[bool]:
        """Whether each flag is set on any of the processes that train the model together."""

    def save_counter(self, checkpoint: Any) -> Any:
        """That of a `Checkpoint(model=...)`, made as the model's workers need it."""

    def open_manager(
        self, directory: str, name: str, retention: Retention, options: CheckpointOptions
    ) -> Manager:
        """The manager of a folder on any file system that we or the framework know."""

    def state(
        self,
        checkpoint: Any,
        options: CheckpointOptions,
        extra: Mapping[str, Any] | None = None,
        read: Callable[[str], object] | None = None,
    ) -> State:
        """A checkpoint object, with `extra` variables and values by key. `read` restores it."""

    def restore_whole(
        self,
        checkpoint: Any,
        reader: BundleReader,
        options: CheckpointOptions,
        prefix: str,
        weights_of: str | None = None,
    ) -> RestoreReport:
        """Restores all that no rule excuses, or nothing. See `require_complete`."""

    def restore_variables(
        self,
        reader: BundleReader,
        variables: Mapping[str, Any],
        rules: RestoreRules | None,
        in_place: bool,
    ) -> RestoreReport:
        """Restores each variable from the key that it is listed under."""

    def read(self, variables: Sequence[Any]) -> list[Any]:
        """The value of each variable, on its own device and without a copy."""

    def same(self, earlier: Any, later: Any) -> bool:
        """Whether two such values of one shape are equal, NaN for NaN."""

    def odd_values(self, variables: Sequence[Any]) -> list[Callable[[], set[str]]]:
        """For each variable, a function for any thread that says what in it is not finite now."""


def backend_of(model: Any) -> Backend:
    """The framework under a model or layer of Keras 3 or tf_keras."""
    if is_layer(model) and require_supported_backend() == "jax":
        from checkpoint_io.keras.backends import jax

        return cast(Backend, jax)
    from checkpoint_io.keras.backends import tensorflow

    return cast(Backend, tensorflow)
