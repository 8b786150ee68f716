"""The names of optimizer state, which are the same whichever saver asks a policy for a plan."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable, Mapping
from typing import TypeVar

_Slot = TypeVar("_Slot", bound=Hashable)
_Weight = TypeVar("_Weight", bound=Hashable)


def slot_name(name: str, weight: str = "", has_its_shape: bool = True) -> str:
    """The name for an optimizer's variable, from its own name and that of its weight, if any."""
    if not weight:
        return f"optimizer/{name.rpartition('/')[2]}"
    # A rule for "kernel" is for tensors of the kernel's shape.
    return f"optimizer/{weight}{'/' if has_its_shape else '_'}{slot_kind(name)}"


def slot_kind(name: str, weight: str = "") -> str:
    """The "momentum" of "adam/dense_kernel_momentum", or the "m" of "Adam/m/dense/kernel"."""
    parts = name.partition(":")[0].split("/")
    if weight and name.endswith(f"/{weight}"):
        return re.sub(r"_[0-9]+$", "", name.removesuffix(f"/{weight}").rpartition("/")[2])
    # Keras 3 joins a weight's path into the last part, and scopes a wrapped optimizer twice.
    if len(parts) > 2 and parts[-1].count("_") < 2:
        if len(parts[0]) == 1:  # tf_keras leaves out its own name when it is built directly.
            return parts[0]
        return parts[-1] if len(parts[-1]) <= 2 else re.sub(r"_[0-9]+$", "", parts[1])
    return parts[-1].rpartition("_")[2]


def owners_by_name(
    slots: Mapping[_Slot, str], weights: Iterable[tuple[_Weight, str]]
) -> dict[_Slot, _Weight]:
    """Each slot's weight, by name: it starts a slot's name in Keras 3, and ends it in tf_keras."""
    by_name: dict[str, _Weight | None] = {}
    for weight, name in weights:
        for variant in filter(None, {name, name.replace("/", "_")}):
            by_name[variant] = None if variant in by_name else weight
    owners = {}
    for slot, name in slots.items():
        parts, words = name.split("/"), name.rpartition("/")[2].split("_")
        guesses = ["/".join(parts[2:]), *("_".join(words[:-cut]) for cut in range(1, len(words)))]
        owner = next((by_name[guess] for guess in guesses if guess in by_name), None)
        if owner is not None:
            owners[slot] = owner
    return owners
