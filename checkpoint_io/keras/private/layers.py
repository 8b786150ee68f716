"""The insides of Keras 3 layers and variables. It imports neither Keras nor TensorFlow."""

from __future__ import annotations

import sys
from collections.abc import Callable, Container, Iterator
from typing import Any

_LISTS = {
    "seed": "_seed_generators",
    "weight": "_trainable_variables",
    "state": "_non_trainable_variables",
}


def is_layer(obj: Any) -> bool:
    """Whether `obj` is a Keras 3 layer. It does not import Keras."""
    return isinstance(obj, getattr(sys.modules.get("keras"), "Layer", ()))


def own_state(layer: Any, skip: Container[int] = ()) -> Iterator[tuple[str, Any]]:
    """A name for each variable in a layer, leaving out inner layers with an id in `skip`."""
    for kind, attribute in _LISTS.items():
        for number, member in enumerate(getattr(layer, attribute)):
            yield f"{kind}_{number}", member.state if kind == "seed" else member
    for number, inner in enumerate(layer._layers):
        if id(inner) not in skip:
            yield from ((f"layer_{number}/{name}", v) for name, v in own_state(inner, skip))


def when_initialized(variable: Any, action: Callable[[], object]) -> None:
    """Runs `action` once Keras gives a buffer to a variable that it made while tracing.

    Restoring any sooner fails, and Keras hides the failure and builds the layer anew, at random.
    """
    initialize = variable._deferred_initialize

    def initialize_then_act() -> None:
        vars(variable).pop("_deferred_initialize", None)
        initialize()
        action()

    variable._deferred_initialize = initialize_then_act


def is_uninitialized(obj: Any) -> bool:
    """Whether `obj` is a Keras 3 variable with no buffer yet."""
    return is_keras_variable(obj) and obj._value is None


def variable_classes() -> tuple[type, ...]:
    """Keras 3's variable class, which some versions export through an empty subclass."""
    modules = (sys.modules.get("keras.src.backend"), sys.modules.get("keras"))
    return tuple(module.Variable for module in modules if hasattr(module, "Variable"))  # type: ignore[union-attr]


def is_keras_variable(obj: Any) -> bool:
    """Whether `obj` is a Keras 3 variable."""
    return isinstance(obj, variable_classes())


def all_layers(layer: Any) -> list[Any]:
    """A layer and every layer inside it."""
    return list(layer._flatten_layers())


def own_weights(layer: Any) -> list[Any]:
    """The weights that a layer made itself, and not those of its inner layers."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def direction_of(metric: Any) -> str | None:
    """Whether a metric says that it improves going "up" or "down"."""
    return getattr(metric, "_direction", None)
