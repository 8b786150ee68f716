"""The insides of Keras layers and variables. It imports neither Keras nor TensorFlow.

A place says where a layer lists a variable or an inner layer: "weight_0", "layer_2/seed_0".
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

from checkpoint_io.keras.types import Layer, Metric, Variable
from checkpoint_io.pairing.wiring import inputs_first
from checkpoint_io.restore.object_graph import Trackable

_LISTS = {
    "seed": "_seed_generators",
    "weight": "_trainable_variables",
    "state": "_non_trainable_variables",
}
_BOOKKEEPING = {
    *_LISTS.values(),
    "_layers",
    "_self_unconditional_checkpoint_dependencies",
    "_self_unconditional_dependency_names",
}


def inherits_from(obj: object, class_name: str, any_package: bool = False) -> bool:
    """Whether the class of `obj` or a base has this name, in Keras unless `any_package`."""
    kinds = (kind for kind in type(obj).__mro__ if any_package or "keras" in kind.__module__)
    return any(kind.__name__ == class_name for kind in kinds)


def is_keras3_layer(obj: object) -> bool:
    """Whether `obj` is a Keras 3 layer. It does not import Keras."""
    return isinstance(obj, getattr(sys.modules.get("keras"), "Layer", ()))


def is_any_keras_layer(obj: object) -> bool:
    """Whether `obj` is a layer of Keras 3 or of tf_keras."""
    older = sys.modules.get("tf_keras.src.engine.base_layer")
    return is_keras3_layer(obj) or isinstance(obj, getattr(older, "Layer", ()))


def is_step(obj: object) -> bool:
    """Whether `obj` is a layer, or another operation of a functional model."""
    return is_any_keras_layer(obj) or isinstance(
        obj, getattr(sys.modules.get("keras"), "Operation", ())
    )


def has_branches(model: Layer) -> bool:
    """Whether a model is functional with layers side by side, whose order can shift."""
    depths = getattr(model, "_nodes_by_depth", None) or {}
    return any(len(nodes) > 1 for nodes in depths.values())


def wiring_of(model: Layer) -> list[str]:
    """The names of a model's layers in the order of their connections, if it has branches."""
    if not has_branches(model):
        return []
    histories = (tensor._keras_history for tensor in model.outputs)
    ends = [layer._inbound_nodes[number] for layer, number, _ in histories]
    calls = inputs_first(ends, lambda node: () if node.is_input else node.parent_nodes)
    return [(node.operation if hasattr(node, "operation") else node.layer).name for node in calls]


def own_variables(layer: Layer) -> dict[str, Variable]:
    """The variables that a layer made itself, by their place in it. tf_keras needs no places."""
    if not is_keras3_layer(layer):
        return {}
    return {
        f"{kind}_{number}": member.state if kind == "seed" else member
        for kind, attribute in _LISTS.items()
        for number, member in enumerate(getattr(layer, attribute))
    }


def inner_layers(layer: Layer) -> dict[str, Layer]:
    """The layers directly inside a Keras 3 layer, by their place in it."""
    inner = layer._layers if is_keras3_layer(layer) else ()
    return {f"layer_{number}": one for number, one in enumerate(inner)}


def routes_in(layer: Layer) -> dict[str, list[str | int]]:
    """By place, the attribute, dict keys and list positions that lead to what a layer holds."""
    members = {**own_variables(layer), **inner_layers(layer)}
    if not members or hasattr(layer, "_nodes_by_depth"):  # Its graph orders a functional model.
        return {}
    places = {id(member): place for place, member in members.items()}
    routes: dict[str, list[str | int]] = {}
    found: list[tuple[list[str | int], Any]] = [
        ([name], value) for name, value in sorted(vars(layer).items()) if name not in _BOOKKEEPING
    ]
    seen = set()
    for route, value in found:
        if id(value) in places:
            routes.setdefault(places[id(value)], route)
        elif isinstance(value, dict | list | tuple) and id(value) not in seen:
            seen.add(id(value))
            steps: Iterable[str | int] = (
                map(str, value) if isinstance(value, dict) else range(len(value))
            )
            for step, item in zip(
                steps, value.values() if isinstance(value, dict) else value, strict=True
            ):
                if id(item) in places or isinstance(item, dict | list | tuple):
                    found.append(([*route, step], item))
    return routes


def layers_within(
    layer: Layer, skip: Container[int], place: str = ""
) -> Iterator[tuple[str, Layer]]:
    """A layer and those inside it, each with its place, without those whose id is in `skip`."""
    yield place, layer
    for name, inner in inner_layers(layer).items():
        if id(inner) not in skip:
            yield from layers_within(inner, skip, f"{place}{name}/")


def path_of(variable: Variable) -> str:
    """The name of a variable of any kind, such as "encoder/dense/kernel"."""
    parts = (
        getattr(variable, "variables", None) if hasattr(variable, "is_sharded_variable") else None
    )
    name = parts[0].name if parts else getattr(variable, "path", None) or variable.name
    return re.sub(r"(/part_0)?(:0)?$", "", name, count=1)


def when_initialized(variable: Variable, action: Callable[[], object]) -> None:
    """Runs `action` once Keras gives a buffer to a variable that it made while tracing.

    Restoring any sooner fails, and Keras hides the failure and builds the layer anew, at random.
    """
    initialize = variable._deferred_initialize

    def initialize_then_act() -> None:
        variable.__dict__.pop("_deferred_initialize", None)
        initialize()
        action()

    variable._deferred_initialize = initialize_then_act


def is_uninitialized(obj: Trackable) -> bool:
    """Whether `obj` is a Keras 3 variable with no buffer yet."""
    return is_keras_variable(obj) and obj._value is None


def variable_classes() -> tuple[type, ...]:
    """Keras 3's variable class, which some versions export through an empty subclass."""
    modules = (sys.modules.get("keras.src.backend"), sys.modules.get("keras"))
    return tuple(module.Variable for module in modules if hasattr(module, "Variable"))  # type: ignore[union-attr]


def is_keras_variable(obj: object) -> bool:
    """Whether `obj` is a Keras 3 variable."""
    return isinstance(obj, variable_classes())


def all_layers(layer: Layer) -> list[Layer]:
    """A layer and every layer inside it."""
    return list(layer._flatten_layers())


def own_weights(layer: Layer) -> list[Variable]:
    """The weights that a layer made itself, and not those of its inner layers."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def direction_of(metric: Metric) -> str | None:
    """Whether a metric says that it improves going "up" or "down"."""
    return getattr(metric, "_direction", None)
