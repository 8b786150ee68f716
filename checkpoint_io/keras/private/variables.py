"""The values of Keras variables on the JAX backend, where a running model takes them away."""

from __future__ import annotations

import sys
from typing import Any

_SUPPORTED = ("tensorflow", "jax")


def backend_name() -> str | None:
    """The backend of Keras 3, if that has been imported."""
    config = getattr(sys.modules.get("keras"), "config", None)
    return None if config is None else str(config.backend())


def require_supported_backend() -> str:
    """The backend of Keras 3, unless Shardwright cannot read its variables."""
    name = backend_name() or _SUPPORTED[0]
    if name not in _SUPPORTED:
        raise RuntimeError(
            f"Shardwright works on the TensorFlow and JAX backends of Keras, not on {name}. Set "
            "KERAS_BACKEND before importing Keras, or move the weights with model.save_weights."
        )
    return name


def sync_jax_state(model: Any) -> None:
    """Puts the state of a model that is running into its variables, as a callback's access does."""
    state = getattr(model, "_jax_state", None)
    if not state or model._jax_state_synced:
        return
    if any(array.is_deleted() for arrays in state.values() for array in arrays):
        raise RuntimeError(
            f"{model.name!r} is in the middle of a step, which has used up its values. "
            "Save and restore from a Keras callback, not from a signal handler or another thread."
        )
    model.jax_state_sync()


def value_of(variable: Any) -> Any:
    """A variable's array. Where it has none, its `value` would be a new draw of its initializer."""
    require_supported_backend()
    if variable._value is None:
        raise ValueError(
            f"{variable.path!r} has no value now. While fit, evaluate or predict runs, "
            "pass the model itself, or first get it from a callback's `self.model`."
        )
    return variable._value


def release_value(variable: Any) -> None:
    """Frees a variable's array, unless something else holds it. An assignment must follow."""
    variable._value = None
