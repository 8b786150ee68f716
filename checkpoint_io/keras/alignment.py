"""Pairs a saved list of layers with a present one, after layers have come and gone.

Names that people gave come first, then order among layers of the same shapes.
"""

from __future__ import annotations

import bisect
import collections
import dataclasses
import itertools
import re
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from checkpoint_io.keras.stored_graph import common_start

Pairs = dict[int, int]  # From a present member's position to a saved one's.
_NUMBER = re.compile(r"(.*?)(?:_([0-9]{1,9}))?", re.DOTALL)


class Member(NamedTuple):
    """A layer that has state."""

    name: str  # Empty if it is not known.
    paths: Sequence[str]  # Of its weights.
    shapes: tuple[str, ...]  # Of its state, sorted.


@dataclasses.dataclass
class Aligner:
    """One pairing.

    Attributes:
        kinds: The names of the model's classes, from which Keras makes its default names.
        branching: Whether layers lie side by side, so that adding any can reorder the others.
        same_places: Whether the members have the same places in both of the full lists.
        ambiguous: The present members that could take more than one saved one.
    """

    saved: Sequence[Member]
    present: Sequence[Member]
    kinds: Collection[str]
    branching: bool = False
    same_places: bool = False
    pairs: Pairs = dataclasses.field(default_factory=dict)
    ambiguous: set[int] = dataclasses.field(default_factory=set)

    def __post_init__(self) -> None:
        self._defaults = {_bare(kind) for kind in (*self.kinds, "model", "functional")}
        self.saved = _with_names(self.saved)
        for label in (self._given_names, self._given_words):
            saved, present = _unique(label(self.saved)), _unique(label(self.present))
            taken = set(self.pairs.values())
            for mark in saved.keys() & present.keys():
                if saved[mark] not in taken:
                    self.pairs.setdefault(present[mark], saved[mark])
        order = [self.pairs[at] for at in sorted(self.pairs)]
        if self.branching or order != sorted(order):
            self._pair_alike()
            self._pair_in_order(*self._left())
        else:
            for saved_gap, present_gap in _gaps(self.pairs, *self._left()):
                self._pair_in_order(saved_gap, present_gap)

    def renamed(self) -> list[int]:
        """The present members that were paired by order, with one of another given name."""
        saved, present = self._given_names(self.saved), self._given_names(self.present)
        words = self._given_words(self.saved), self._given_words(self.present)
        return [
            new
            for new, old in self.pairs.items()
            if saved[old] and present[new] and saved[old] != present[new]
            if not words[0][old] or words[0][old] != words[1][new]
        ]

    def is_given(self, name: str) -> bool:
        """Whether a name is not one that Keras makes up."""
        return bool(name) and _bare(_split(name)[0]) not in self._defaults

    def _given_names(self, members: Sequence[Member]) -> list[Hashable]:
        return [self.is_given(member.name) and member.name for member in members]

    def _given_words(self, members: Sequence[Member]) -> list[Hashable]:
        """The given names inside each member, which tell apart models that have none."""
        words = [
            frozenset(filter(self.is_given, {w for p in m.paths for w in p.split("/")[:-1]}))
            for m in members
        ]
        shared = frozenset.intersection(*words) if words else frozenset()
        return [own - shared for own in words]

    def _left(self) -> tuple[list[int], list[int]]:
        taken = set(self.pairs.values())
        return (
            [at for at in range(len(self.saved)) if at not in taken],
            [at for at in range(len(self.present)) if at not in {*self.pairs, *self.ambiguous}],
        )

    def _pair_alike(self) -> None:
        """Pairs layers of the same shapes in their order of making, as default names show it."""
        groups: dict[Hashable, tuple[list[int], list[int]]] = {}
        for side, (members, left) in enumerate(
            zip((self.saved, self.present), self._left(), strict=True)
        ):
            for at in left:
                groups.setdefault(members[at].shapes, ([], []))[side].append(at)
        for saved, present in groups.values():
            if len(saved) != len(present):
                continue
            listed = dict(zip(present, saved, strict=True))
            old, new = self._as_made(self.saved, saved), self._as_made(self.present, present)
            made = dict(zip(new, old, strict=True)) if old and new else None
            if made is None and (self.branching or len(saved) == 1):
                self.pairs |= listed
            elif made is not None and (made == listed or not (self.same_places and self.branching)):
                self.pairs |= made
            else:
                self.ambiguous.update(present)

    def _as_made(self, members: Sequence[Member], group: list[int]) -> list[int] | None:
        names = [members[at].name for at in group]
        if not all(names) or any(map(self.is_given, names)):
            return None
        return sorted(group, key=lambda at: _split(members[at].name))

    def _pair_in_order(self, saved: list[int], present: list[int]) -> None:
        if len(saved) != len(present) and all(self.saved[at].name for at in saved):
            # A given name that only one side has belongs to a layer that came or went.
            plain = [
                [at for at in left if not self.is_given(members[at].name)]
                for members, left in ((self.saved, saved), (self.present, present))
            ]
            saved, present = plain
        sure, unsure = _longest_match(
            [self.saved[at].shapes for at in saved], [self.present[at].shapes for at in present]
        )
        pairs = {present[new]: saved[old] for new, old in sure.items()}
        self.ambiguous.update(present[new] for new in unsure)
        taken = set(pairs.values())
        rest = [at for at in saved if at not in taken], [at for at in present if at not in pairs]
        for old_gap, new_gap in _gaps(pairs, *rest):
            # Their shapes differ, which the restore's rules may allow.
            if len(old_gap) == len(new_gap) and self.ambiguous.isdisjoint(new_gap):
                self.pairs.update(zip(new_gap, old_gap, strict=True))
        self.pairs |= pairs


def _longest_match(
    saved: Sequence[Hashable], present: Sequence[Hashable]
) -> tuple[Pairs, set[int]]:
    """The pairs that every longest match in order has, and what those matches pair differently."""
    same = [at for at, (a, b) in enumerate(zip(saved, present, strict=False)) if a == b]
    if len(same) == len(saved) == len(present):
        return {at: at for at in same}, set()
    before, after = _lengths(saved, present), _lengths(saved[::-1], present[::-1])
    if len(saved) == len(present) and len(same) == before[-1][-1]:
        return {at: at for at in same}, set()
    choices: dict[int, list[tuple[int, int]]] = {}
    for (old, a), (new, b) in itertools.product(enumerate(saved), enumerate(present)):
        if a == b and before[old][new] + 1 + after[-2 - old][-2 - new] == before[-1][-1]:
            choices.setdefault(before[old][new], []).append((new, old))
    sure = dict(found[0] for found in choices.values() if len(found) == 1)
    return sure, {new for found in choices.values() if len(found) > 1 for new, _ in found}


def _lengths(saved: Sequence[Hashable], present: Sequence[Hashable]) -> list[list[int]]:
    """The length of the longest match in order, for each pair of beginnings."""
    table = [[0] * (len(present) + 1)]
    for a in saved:
        above, row = table[-1], [0]
        for at, b in enumerate(present):
            row.append(above[at] + 1 if a == b else max(above[at + 1], row[at]))
        table.append(row)
    return table


def _gaps(pairs: Pairs, saved: list[int], present: list[int]) -> list[tuple[list[int], list[int]]]:
    """The unpaired members between each two neighbouring pairs, which are in order."""
    gaps: list[tuple[list[int], list[int]]] = [([], []) for _ in range(len(pairs) + 1)]
    for side, (left, posts) in enumerate(
        [(saved, sorted(pairs.values())), (present, sorted(pairs))]
    ):
        for at in left:
            gaps[bisect.bisect(posts, at)][side].append(at)
    return gaps


def _with_names(members: Sequence[Member]) -> list[Member]:
    """Where names were not noted, a member's is where its weights' paths part from the others'."""
    scopes = [common_start([p.split("/")[:-1] for p in m.paths]) for m in members]
    depth = len(common_start(scopes)) if all(scopes) else 0
    guesses = [scope[depth] if len(scope) > depth else "" for scope in scopes]
    counts = collections.Counter(guesses)
    return [
        member._replace(name=member.name or (guess if counts[guess] == 1 else ""))
        for member, guess in zip(members, guesses, strict=True)
    ]


def _unique(labels: Sequence[Hashable]) -> dict[Hashable, int]:
    counts = collections.Counter(labels)
    return {label: at for at, label in enumerate(labels) if label and counts[label] == 1}


def _split(name: str) -> tuple[str, int]:
    """The "dense" and the 3 of "dense_3"."""
    match = _NUMBER.fullmatch(name)
    return (match[1], int(match[2] or 0)) if match else (name, 0)


def _bare(name: str) -> str:
    return name.replace("_", "").lower()
