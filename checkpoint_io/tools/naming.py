"""Turns the names of weights into keys, for files that have no object graph to keep them."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence

from checkpoint_io.bundle.entries import StoredTensor
from checkpoint_io.errors import MismatchError
from checkpoint_io.pairing.rules import RestoreRules
from checkpoint_io.transfer.targets import Match
from sharding_policies import log
from sharding_policies.errors import listing

VALUE_SUFFIX = "/.ATTRIBUTES/VARIABLE_VALUE"


def name_of(tensor: StoredTensor) -> str:
    """A weight's own path, or else its key without the ending that every variable has."""
    return tensor.label.name or tensor.key.removesuffix(VALUE_SUFFIX)


def under_names(matches: Sequence[Match], rules: RestoreRules | None) -> list[Match]:
    """The same tensors with their names for keys. The rename rule then applies to the names."""
    counts = collections.Counter(name_of(match.stored) for match in matches)
    if repeated := [name for name, count in counts.items() if count > 1]:
        log.warning(
            "Several tensors have the name %s, so they go by their places instead.",
            listing(repeated, 3),
        )
    named: dict[str, Match] = {}
    for match in matches:
        stored, name = match.stored, name_of(match.stored)
        if counts[name] > 1:
            name = (stored.label.plain_key or stored.key).removesuffix(VALUE_SUFFIX)
        name = rules._rename(name) if rules else name
        if name in named:
            both = f"{named[name].stored.key} and {stored.key}"
            raise MismatchError(f"Both {both} would be written as {name}.")
        named[name] = dataclasses.replace(match, key=name)
    return list(named.values())
