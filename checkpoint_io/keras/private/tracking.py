"""The edges of an object graph. It imports neither Keras nor TensorFlow.

On TensorFlow, objects know their own edges. On JAX they are worked out here, as TensorFlow would
have them, so that a checkpoint is the same from either backend.
"""

from __future__ import annotations

import collections
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from checkpoint_io.keras.private.derived import is_lookup
from checkpoint_io.keras.private.layers import inherits_from, is_keras3_layer, is_keras_variable
from checkpoint_io.restore.object_graph import Trackable

# Keras hides these lists of a layer from TensorFlow.
_UNTRACKED = {
    "_trainable_variables",
    "_non_trainable_variables",
    "_layers",
    "_metrics",
    "_seed_generators",
}
# TensorFlow follows no subclass of these, and so none of the containers that Keras tracks.
_CONTAINERS = (list, dict, collections.OrderedDict)
ANY_CONTAINER = (Mapping, list, tuple, set, frozenset)
_SCALARS = {type(None), bool, int, float, str}


class Root:
    """Marks a checkpoint object on JAX."""


def is_trackable(obj: object) -> bool:
    """Whether `obj` is one of TensorFlow's objects that can be in its graph."""
    base = sys.modules.get("tensorflow.python.trackable.base")
    return base is not None and isinstance(obj, base.Trackable)


def is_tf_variable(obj: object) -> bool:
    """Whether `obj` is a `tf.Variable`."""
    return isinstance(obj, getattr(sys.modules.get("tensorflow"), "Variable", ()))


def is_keras3_optimizer(obj: object) -> bool:
    """Whether `obj` is a Keras 3 optimizer."""
    return isinstance(obj, getattr(sys.modules.get("keras"), "Optimizer", ()))


def is_keras_state(obj: object) -> bool:
    """Whether `obj` is a Keras 3 variable, or a Keras 3 object that holds variables."""
    if is_keras_variable(obj) or is_keras3_layer(obj) or is_keras3_optimizer(obj):
        return True
    return not is_trackable(obj) and (
        inherits_from(obj, "Metric") or inherits_from(obj, "SeedGenerator")
    )


def is_node_on_jax(obj: object) -> bool:
    """Whether the graph of the JAX backend follows an edge to `obj`."""
    if type(obj) in _SCALARS:  # Most attributes are, and this is the quickest test.
        return False
    if type(obj) in _CONTAINERS or isinstance(obj, tuple):
        return any(is_node_on_jax(member) for _, member in members_of(obj))
    is_followed = is_keras_variable(obj) or is_keras3_layer(obj) or is_keras3_optimizer(obj)
    return (is_followed or isinstance(obj, Root)) and not is_trackable(obj)


def members_of(holder: object) -> Iterable[tuple[Any, Any]]:
    """A container's items by key or position, or another object's attributes."""
    if isinstance(holder, Mapping):
        return holder.items()
    if isinstance(holder, list | tuple | set | frozenset):
        numbered = [(str(index), member) for index, member in enumerate(holder)]
        return [*zip(getattr(holder, "_fields", ()), holder, strict=False), *numbered]
    state = getattr(holder, "__dict__", {})
    # TensorFlow's own records of the edges would only repeat them.
    return [(k, v) for k, v in state.items() if k != "_kwargs" and not k.startswith("_self_")]


def leaves_in(value: object) -> Iterator[object]:
    """The leaves of any nesting of containers."""
    if isinstance(value, ANY_CONTAINER):
        for _, member in members_of(value):
            yield from leaves_in(member)
    else:
        yield value


def children_of(obj: Trackable) -> Mapping[str, Trackable]:
    """An object's children, by the names of their edges."""
    if is_trackable(obj):
        children = obj._trackable_children().items()
        return {name: child for name, child in children if is_trackable(child)}
    if is_keras_variable(obj):
        return {}
    hidden = _UNTRACKED if is_keras3_layer(obj) else ()
    has_tables = is_lookup(obj)
    return {
        name: member
        for name, member in members_of(obj)
        if isinstance(name, str) and name not in hidden
        if is_node_on_jax(member) or (has_tables and is_trackable(member))
    }
