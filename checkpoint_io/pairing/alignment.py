"""Pairs a saved list of layers with a present one, after layers have come and gone.

Names that people gave come first, then order among layers of the same shapes.
"""

from __future__ import annotations

import bisect
import collections
import dataclasses
import itertools
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from checkpoint_io.pairing.name_pairs import bare, common_start, numbered, pair_equal, stem_of
from sharding_policies import log
from sharding_policies.errors import printable

Pairs = dict[int, int]  # From a present member's position to a saved one's.
_Old = TypeVar("_Old")
_New = TypeVar("_New")
AMBIGUOUS = (
    "ambiguous, since other layers have the same shapes and layers have come, gone or moved. "
    "Give a new layer a name, or leave out an old or new one with RestoreRules(exclude=...)"
)


class Member(NamedTuple):
    """A layer that has state."""

    name: str  # Empty if it is not known.
    paths: Sequence[str]  # Of its weights.
    shapes: tuple[str, ...]  # Of its state, sorted.
    kind: str = ""  # Its class, where order is known only among the layers of one class.
    excused: bool = False  # Whether the rules ask for none of its state.
    excluded: bool = False  # Whether `exclude` itself, and not a narrow `include`, says so.


def pair_layers(
    saved: Mapping[_Old, Member],
    present: Mapping[_New, Member],
    kinds: Collection[str],
    *,
    branching: bool = False,
    same_places: bool = True,
    wirings: Sequence[Sequence[str]] = ((), ()),
    skips: bool = False,
) -> tuple[dict[_New, _Old], list[str]]:
    """The saved place for each present one, and the names of the layers that are ambiguous.

    `wirings` has each side's names in the order of their connections, which outranks the order
    of the lists. A layer that has a new name gets no partner with `skips`, or if it is excluded by
    that name. See `Aligner` too.
    """
    orders = [(list(saved), list(present), same_places)]
    was, now = ({name: at for at, name in enumerate(dict.fromkeys(side))} for side in wirings)
    if all(m.name in was for m in saved.values()) and all(m.name in now for m in present.values()):
        old = sorted(saved, key=lambda place: was[saved[place].name])
        new = sorted(present, key=lambda place: now[present[place].name])
        orders = [(old, new, True)]
        # Versions and configs differ in the order of a call's keyword arguments. So where no layer
        # has come or gone, the lists' own order gets a second try.
        orders += [(list(saved), list(present), True)] * (len(was) == len(now))
    # The rules may leave out the very layers that came or went.
    for lenient, (old, new, same) in itertools.product((False, True), orders):
        old = [place for place in old if not (lenient and saved[place].excused)]
        new = [place for place in new if not (lenient and present[place].excused)]
        members = [saved[place] for place in old], [present[place] for place in new]
        if not (aligner := Aligner(*members, kinds, branching, same)).ambiguous:
            break
    for at in aligner.renamed():
        was_left_out = aligner.saved[aligner.pairs[at]].excused
        if skips or (aligner.present[at].excluded and not was_left_out):
            del aligner.pairs[at]
        elif not was_left_out:
            names = aligner.present[at].name, aligner.saved[aligner.pairs[at]].name
            message = "The layer %s takes the values of %s, which was in its place."
            log.warning(message, *map(printable, names))
    pairs = {new[at]: old[other] for at, other in aligner.pairs.items()}
    return pairs, [aligner.present[at].name for at in sorted(aligner.ambiguous)]


@dataclasses.dataclass
class Aligner:
    """One pairing.

    Attributes:
        kinds: The names of the model's classes, from which Keras makes its default names.
        branching: Whether layers lie side by side, so that adding any can reorder the others.
        same_places: False if layers without state are known to have moved the members.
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
        self._defaults = {bare(kind) for kind in (*self.kinds, "model", "functional")}
        self.saved = _with_names(self.saved)
        for label in (self._given_names, self._given_words):
            present, saved = (
                {at: mark for at, mark in enumerate(label(side)) if mark}
                for side in (self.present, self.saved)
            )
            taken = set(self.pairs.values())
            found = pair_equal(present, saved).items()
            self.pairs = {new: old for new, old in found if old not in taken} | self.pairs
        for kind in {member.kind for member in self.present}:
            posts = {
                new: old
                for new, old in sorted(self.pairs.items())
                if self.present[new].kind == self.saved[old].kind == kind
            }
            if self.branching or list(posts.values()) != sorted(posts.values()):
                self._pair_alike(kind)
                self._pair_in_order(*self._left(kind))
            else:
                self._doubt_default_names(kind)
                for saved_gap, present_gap in _gaps(posts, *self._left(kind)):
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
        return bool(name) and bare(stem_of(name)) not in self._defaults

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

    def _left(self, kind: str) -> tuple[list[int], list[int]]:
        taken, settled = set(self.pairs.values()), {*self.pairs, *self.ambiguous}
        return (
            [at for at, m in enumerate(self.saved) if m.kind == kind and at not in taken],
            [at for at, m in enumerate(self.present) if m.kind == kind and at not in settled],
        )

    def _staying(self, saved: list[int], present: list[int]) -> tuple[list[int], list[int]]:
        """Leaves out given names, which only one side has, unless they may be new names."""
        old = [at for at in saved if not self.is_given(self.saved[at].name)]
        new = [at for at in present if not self.is_given(self.present[at].name)]
        is_renamed = len(saved) == len(present) and (len(old) != len(new) or not old)
        is_known = all(self.saved[at].name for at in saved)
        return (old, new) if is_known and not is_renamed else (saved, present)

    def _pair_alike(self, kind: str) -> None:
        """Pairs layers of the same shapes in their order of making, as default names show it."""
        groups: dict[Hashable, tuple[list[int], list[int]]] = {}
        for side, (members, left) in enumerate(
            zip((self.saved, self.present), self._left(kind), strict=True)
        ):
            for at in left:
                groups.setdefault(members[at].shapes, ([], []))[side].append(at)
        for saved, present in itertools.starmap(self._staying, groups.values()):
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

    def _doubt_default_names(self, kind: str) -> None:
        """The very same "dense_1" and "dense_2" in another order may be names that a user gave.

        Keras calls its first layer "dense", so with that one among them they are its own.
        """
        saved, present = self._left(kind)
        old, new = [self.saved[at].name for at in saved], [self.present[at].name for at in present]
        if sorted(old) == sorted(new) and all(stem_of(name) != name for name in new):
            self.ambiguous.update(
                at
                for at, other in zip(present, saved, strict=True)
                if self.present[at].name != self.saved[other].name
            )

    def _as_made(self, members: Sequence[Member], group: list[int]) -> list[int] | None:
        names = [members[at].name for at in group]
        if not all(names) or any(map(self.is_given, names)):
            return None
        return sorted(group, key=lambda at: numbered(members[at].name))

    def _pair_in_order(self, saved: list[int], present: list[int]) -> None:
        everyone = (saved, present) if len(saved) == len(present) else None
        saved, present = self._staying(saved, present)
        sure, unsure = _longest_match(
            [self.saved[at].shapes for at in saved], [self.present[at].shapes for at in present]
        )
        pairs = {present[new]: saved[old] for new, old in sure.items()}
        self.ambiguous.update(present[new] for new in unsure)
        taken, (saved, present) = set(pairs.values()), everyone or (saved, present)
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
