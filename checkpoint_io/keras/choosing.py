"""Picks between TensorFlow's checkpoint classes and those of Keras's JAX backend.

A public name is TensorFlow's class, unless that would import TensorFlow into a program on another
backend. Either class hands over to the other if it is given the other's objects.
"""

from __future__ import annotations

import importlib
import os
import sys
from typing import Any

from checkpoint_io.keras.private.tracking import Root, is_keras_state, is_trackable, leaves_in
from checkpoint_io.keras.private.variables import backend_name, require_supported_backend

# The module with TensorFlow's class, and the one with the other.
_MODULES = {
    "Checkpoint": ("tf.checkpoint", "api.checkpoint"),
    "CheckpointManager": ("tf.manager", "keras.on_jax.manager"),
    "CheckpointOptions": ("tf.options", "options"),
}


def _class(name: str, on_tensorflow: bool) -> Any:
    module = _MODULES[name][not on_tensorflow]
    return getattr(importlib.import_module(f"checkpoint_io.{module}"), name)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    backend = backend_name() or os.environ.get("KERAS_BACKEND") or "tensorflow"
    return _class(name, backend == "tensorflow" or sys.modules.get("tensorflow") is not None)


def instead_of(kind: type, given: Any) -> Any:
    """The other class of a public class's name, if the objects `given` need that. Else None."""
    modules = [f"checkpoint_io.{module}" for module in _MODULES.get(kind.__name__, ())]
    if kind.__module__ not in modules:  # A user's subclass has methods that must not get lost.
        return None
    if kind.__module__ == modules[1]:
        leaves = list(leaves_in(given))
        is_foreign = any(map(is_trackable, leaves)) and not any(map(_is_off_tensorflow, leaves))
        return _class(kind.__name__, on_tensorflow=True) if is_foreign else None
    if backend_name() in (None, "tensorflow") or not any(map(_is_off_tensorflow, leaves_in(given))):
        return None
    require_supported_backend()
    return _class(kind.__name__, on_tensorflow=False)


def _is_off_tensorflow(obj: Any) -> bool:
    return (isinstance(obj, Root) or is_keras_state(obj)) and not is_trackable(obj)
