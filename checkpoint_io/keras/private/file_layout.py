"""Where Keras puts a model's layers in a `.weights.h5`. It serves Keras 3 and tf_keras."""

from __future__ import annotations

import dataclasses
import importlib
from collections.abc import Iterable
from typing import Any

from keras.src.utils.naming import to_snake_case

from checkpoint_io.keras.private.layers import is_keras3_layer
from checkpoint_io.keras.types import Layer


@dataclasses.dataclass
class Branch:
    """A layer and its members by attribute, or with no `layer`, a list and its members by place.

    `kind` is the layer's class as the file names it, or "container". `is_dict` marks a dict,
    of which the file keeps its order and not its keys.
    """

    kind: str
    layer: Layer | None
    members: dict[str, Branch]
    is_dict: bool = False


def layout_of(model: Layer, nested_lists: bool) -> Branch:
    """The tree of a model's layers, each where Keras's walk first meets it.

    The walk of older versions does not enter lists in lists, and `nested_lists` is False for them.
    """
    package = "keras" if is_keras3_layer(model) else "tf_keras"
    saving = importlib.import_module(f"{package}.src.saving.saving_lib")
    attributes = getattr(saving, "_walk_saveable", None) or saving._walk_trackable
    seen: dict[int, Any] = {}  # It holds the objects, so that no id is used again.

    def branches(members: Iterable[tuple[Any, Any]], lists: bool) -> dict[str, Branch]:
        found = {}
        for name, member in members:
            if id(member) in seen:
                continue
            if _is_saved(member):
                seen[id(member)] = member
                inner = branches(attributes(member), True)
                found[str(name)] = Branch(kind_of(member), member, inner)
            elif lists and isinstance(member, list | tuple | dict):
                seen[id(member)] = member
                items = member.values() if isinstance(member, dict) else member
                if inner := branches(enumerate(items), nested_lists):
                    found[str(name)] = Branch("container", None, inner, isinstance(member, dict))
        return found

    return branches([("", model)], False)[""]


def kind_of(layer: Layer) -> str:
    """A layer's class as Keras writes it in a default name."""
    return str(to_snake_case(type(layer).__name__))


def _is_saved(obj: object) -> bool:
    """Whether Keras walks into an object, which is not an optimizer or a metric."""
    kind = type(obj)
    is_walked = hasattr(kind, "_obj_type") or hasattr(kind, "save_own_variables")
    return is_walked and not (hasattr(kind, "apply_gradients") or hasattr(kind, "result"))


def wraps_lookup(layer: Layer) -> bool:
    """Whether a layer saves the state of a lookup layer inside it once more."""
    return hasattr(layer, "_lookup_layer")


def special_tokens(layer: Layer) -> list[Any]:
    """The mask and out-of-vocabulary tokens that a lookup layer's vocabulary begins with."""
    masks = layer._token_start_index() - layer.num_oov_indices
    return [*[layer.mask_token] * masks, *[layer.oov_token] * layer.num_oov_indices]
