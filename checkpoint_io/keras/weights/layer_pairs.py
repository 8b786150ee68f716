"""Pairs a list of layers with a stored one: by the names that the user gave, and then in order."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from checkpoint_io.convert.name_pairs import pair_equal, stem_of


class Member(NamedTuple):
    """A layer's name if the user gave it, and what a partner by order must have in common."""

    given_name: str
    kind: Hashable


def given_name(name: str, kind: str) -> str:
    """A name, unless Keras made it up from the class."""
    return "" if stem_of(name) == kind else name


def pair_members(own: Mapping[str, Member], stored: Mapping[str, Member]) -> dict[str, str]:
    """The stored member for each of the model's that has one. Both sides come in order."""
    names = ({at: m.given_name for at, m in side.items() if m.given_name} for side in (own, stored))
    pairs = pair_equal(*names)
    taken = set(pairs.values())
    waiting: dict[Hashable, collections.deque[str]] = collections.defaultdict(collections.deque)
    for place, member in stored.items():
        if place not in taken:
            waiting[member.kind].append(place)
    own_ranks, stored_ranks = _ranks(own, set(pairs)), _ranks(stored, taken)
    for place, member in own.items():
        if place not in pairs and waiting[member.kind]:
            other = waiting[member.kind][0]
            # A layer with another name, in another part of the model, is another layer.
            is_renamed = member.given_name or stored[other].given_name
            if not is_renamed or own_ranks[place] == stored_ranks[other]:
                pairs[place] = waiting[member.kind].popleft()
    return pairs


def _ranks(members: Mapping[str, Member], named: set[str]) -> dict[str, int]:
    """How many of the members that were paired by name come before each one."""
    counts = itertools.accumulate(int(place in named) for place in members)
    return dict(zip(members, counts, strict=True))
