"""The insides of Keras 3's optimizers and tf_keras's newer ones, which list slots by position."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from checkpoint_io.keras.private.layers import path_of
from checkpoint_io.keras.private.patching import after_call
from checkpoint_io.keras.types import Optimizer, Variable
from checkpoint_io.restore.object_graph import Trackable
from sharding_policies.slot_names import owners_by_name


def has_listed_slots(obj: object) -> bool:
    """Whether `obj` is an optimizer that lists its slots by position."""
    kind = type(obj)
    is_optimizer = hasattr(kind, "apply_gradients") and hasattr(kind, "build")
    # A `TPUEmbedding` has both methods too, and a dict of variables.
    return is_optimizer and isinstance(getattr(obj, "_variables", None), list)


def is_built(optimizer: Optimizer) -> bool:
    """Whether an optimizer has made its slots."""
    return bool(getattr(optimizer, "built", False) or getattr(optimizer, "_built", False))


def after_build(optimizer: Optimizer, action: Callable[[], object]) -> None:
    """Runs `action` once an optimizer has made its slots."""
    after_call(optimizer, "build", action)


def variables_in(optimizer: Optimizer) -> list[Variable]:
    """An optimizer's slots and counters."""
    return list(optimizer._variables)


def trained_by(optimizer: Optimizer) -> list[Variable]:
    """The weights that a Keras 3 optimizer was built for."""
    return list(getattr(optimizer, "_trainable_variables", None) or ())


def owners_in(optimizer: Optimizer, objects: Iterable[Trackable]) -> dict[int, Variable]:
    """The weight of each slot, by the slot's id. tf_keras's weights are found among `objects`."""
    trained = dict(enumerate(trained_by(optimizer)))
    count = len(trained)
    if indices := getattr(optimizer, "_index_dict", None):
        count = len(indices)
        for whole in objects:
            for part in whole.variables if hasattr(whole, "is_sharded_variable") else [whole]:
                if (key := getattr(part, "_unique_id", None)) in indices:
                    trained[indices[key]] = whole
    owners = {}
    for name, slots in vars(optimizer).items():
        is_list = isinstance(slots, list) and len(slots) == count
        if is_list and name not in ("_variables", "_trainable_variables") and "_self_" not in name:
            for index, slot in enumerate(slots):
                whole = slot._sharded_container() if hasattr(slot, "_sharded_container") else slot
                if index in trained:
                    owners[id(whole)] = trained[index]
    slots = {id(slot): path_of(slot) for slot in optimizer._variables}
    named = owners_by_name(slots, {(id(w), path_of(w)) for w in trained.values()})
    weights = {id(weight): weight for weight in trained.values()}
    return {slot: weights[weight] for slot, weight in named.items()} | owners
