"""Makes sure that a checkpoint object reaches every Keras variable that it was given."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from checkpoint_io.keras.private.layers import inherits_from
from checkpoint_io.keras.private.tracking import (
    ANY_CONTAINER,
    is_keras_state,
    leaves_in,
    members_of,
)
from checkpoint_io.keras.private.variables import backend_name
from sharding_policies.errors import listing


def require_reachable(
    checkpoint: Any,
    is_node: Callable[[Any], bool],
    is_state: Callable[[Any], bool] = is_keras_state,
) -> None:
    """Refuses a checkpoint that holds state where its graph, which has `is_node`, does not go."""
    if "keras" not in sys.modules and is_state is is_keras_state:
        return
    # On another backend, not even a `tf.Module` can reach a Keras layer.
    enters_all = backend_name() not in (None, "tensorflow")
    holders, seen, lost = [("", checkpoint)], {id(checkpoint)}, []
    for path, holder in holders:
        for name, member in members_of(holder):
            if not (is_node(member) and isinstance(name, str)):
                lost += [f"{path}{name}"] * any(map(is_state, leaves_in(member)))
            elif id(member) not in seen and _holds_what_was_given(member, enters_all):
                seen.add(id(member))
                holders.append((f"{path}{name}/", member))
    if lost:
        raise ValueError(
            f"A checkpoint cannot reach the state in {listing(list(map(repr, lost)))}. It takes "
            "layers, optimizers and variables of one framework, in plain lists, tuples and dicts "
            "with text for keys. For a metric, pass list(metric.variables). For arrays, use a "
            "TreeManager."
        )


def _holds_what_was_given(node: Any, enters_all: bool) -> bool:
    if hasattr(node, "assign"):  # The common case, and the quickest to tell.
        return False
    if isinstance(node, ANY_CONTAINER) or inherits_from(node, "Checkpoint", any_package=True):
        return True
    return enters_all and not is_keras_state(node)
