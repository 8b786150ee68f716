"""Pairs a saved list of layers with a live one, after layers were added, removed or moved.

Custom names, which the user chose, come first, then order among layers of the same shapes.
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

_IndexPairs = dict[int, int]  # From a live layer's index to a saved layer's.
_Old = TypeVar("_Old")
_New = TypeVar("_New")
AMBIGUOUS = (
    "ambiguous, since other layers have the same shapes and layers have come, gone or moved. "
    "Give a new layer a name, or leave out an old or new one with RestoreRules(exclude=...)"
)


class LayerSummary(NamedTuple):
    """What the pairing knows of a layer that has state."""

    name: str  # Empty if it is not known.
    paths: Sequence[str]  # Of its weights.
    shapes: tuple[str, ...]  # Of its state, sorted.
    kind: str = ""  # Its class, where order is known only among the layers of one class.
    unselected: bool = False  # Whether the rules select none of its state.
    excluded: bool = False  # Whether `exclude` itself, and not a narrow `include`, says so.


def pair_layers(
    saved: Mapping[_Old, LayerSummary],
    live: Mapping[_New, LayerSummary],
    kinds: Collection[str],
    *,
    branching: bool = False,
    same_places: bool = True,
    wirings: Sequence[Sequence[str]] = ((), ()),
    skip_mismatch: bool = False,
) -> tuple[dict[_New, _Old], list[str]]:
    """The saved place for each live one, and the names of the layers that are ambiguous.

    `wirings` has each side's names in the order of their connections, which outranks the order
    of the lists. A layer that has a new name gets no partner with `skip_mismatch`, or if it is
    excluded by that name. See `Aligner` too.
    """
    orders = [(list(saved), list(live), same_places)]
    saved_ranks, live_ranks = (
        {name: i for i, name in enumerate(dict.fromkeys(side))} for side in wirings
    )
    is_wired = all(layer.name in saved_ranks for layer in saved.values())
    if is_wired and all(layer.name in live_ranks for layer in live.values()):
        old = sorted(saved, key=lambda place: saved_ranks[saved[place].name])
        new = sorted(live, key=lambda place: live_ranks[live[place].name])
        orders = [(old, new, True)]
        # Versions and configs differ in the order of a call's keyword arguments. So where no layer
        # was added or removed, the lists' own order gets a second try.
        if len(saved_ranks) == len(live_ranks):
            orders.append((list(saved), list(live), True))
    # The rules may leave out exactly the layers that were added or removed.
    for selected_only, (old, new, same) in itertools.product((False, True), orders):
        old = [place for place in old if not (selected_only and saved[place].unselected)]
        new = [place for place in new if not (selected_only and live[place].unselected)]
        layers = [saved[place] for place in old], [live[place] for place in new]
        if not (aligner := Aligner(*layers, kinds, branching, same)).ambiguous:
            break
    for i in aligner.renamed():
        was_left_out = aligner.saved[aligner.pairs[i]].unselected
        if skip_mismatch or (aligner.live[i].excluded and not was_left_out):
            del aligner.pairs[i]
        elif not was_left_out:
            names = aligner.live[i].name, aligner.saved[aligner.pairs[i]].name
            message = "The layer %s takes the values of %s, which was in its place."
            log.warning(message, *names)
    pairs = {new[i]: old[other] for i, other in aligner.pairs.items()}
    return pairs, [aligner.live[i].name for i in sorted(aligner.ambiguous)]


@dataclasses.dataclass
class Aligner:
    """The pairing of two lists of layers, which is computed on construction.

    Attributes:
        kinds: The names of the model's classes, from which Keras makes its default names.
        branching: Whether layers lie side by side, so that adding any can reorder the others.
        same_places: False if layers without state are known to have moved the others.
        ambiguous: The live layers that could take more than one saved one.
    """

    saved: Sequence[LayerSummary]
    live: Sequence[LayerSummary]
    kinds: Collection[str]
    branching: bool = False
    same_places: bool = False
    pairs: _IndexPairs = dataclasses.field(default_factory=dict)
    ambiguous: set[int] = dataclasses.field(default_factory=set)

    def __post_init__(self) -> None:
        self._defaults = {bare(kind) for kind in (*self.kinds, "model", "functional")}
        self.saved = _with_names(self.saved)
        for label in (self._custom_names, self._custom_inner_names):
            live, saved = (
                {i: mark for i, mark in enumerate(label(side)) if mark}
                for side in (self.live, self.saved)
            )
            taken = set(self.pairs.values())
            found = pair_equal(live, saved).items()
            self.pairs = {new: old for new, old in found if old not in taken} | self.pairs
        for kind in {layer.kind for layer in self.live}:
            anchors = {
                new: old
                for new, old in sorted(self.pairs.items())
                if self.live[new].kind == self.saved[old].kind == kind
            }
            if self.branching or list(anchors.values()) != sorted(anchors.values()):
                self._pair_alike(kind)
                self._pair_in_order(*self._unpaired(kind))
            else:
                self._mark_swapped_names(kind)
                for saved_gap, live_gap in _gaps(anchors, *self._unpaired(kind)):
                    self._pair_in_order(saved_gap, live_gap)

    def renamed(self) -> list[int]:
        """The live layers that were paired by order with a layer of another custom name."""
        saved, live = self._custom_names(self.saved), self._custom_names(self.live)
        words = self._custom_inner_names(self.saved), self._custom_inner_names(self.live)
        return [
            new
            for new, old in self.pairs.items()
            if saved[old] and live[new] and saved[old] != live[new]
            if not words[0][old] or words[0][old] != words[1][new]
        ]

    def is_custom(self, name: str) -> bool:
        """Whether a name is custom, and not a default name of Keras's."""
        return bool(name) and bare(stem_of(name)) not in self._defaults

    def _custom_names(self, layers: Sequence[LayerSummary]) -> list[Hashable]:
        return [self.is_custom(layer.name) and layer.name for layer in layers]

    def _custom_inner_names(self, layers: Sequence[LayerSummary]) -> list[Hashable]:
        """The custom names inside each layer, which identify models that have no custom name."""
        words = [
            frozenset(filter(self.is_custom, {w for p in layer.paths for w in p.split("/")[:-1]}))
            for layer in layers
        ]
        shared = frozenset.intersection(*words) if words else frozenset()
        return [own - shared for own in words]

    def _unpaired(self, kind: str) -> tuple[list[int], list[int]]:
        """The saved and the live layers of a class that are still unpaired."""
        taken, decided = set(self.pairs.values()), {*self.pairs, *self.ambiguous}
        return (
            [i for i, layer in enumerate(self.saved) if layer.kind == kind and i not in taken],
            [i for i, layer in enumerate(self.live) if layer.kind == kind and i not in decided],
        )

    def _candidates(self, saved: list[int], live: list[int]) -> tuple[list[int], list[int]]:
        """Drops the layers whose custom name only one side has, unless they may be renamed."""
        old = [i for i in saved if not self.is_custom(self.saved[i].name)]
        new = [i for i in live if not self.is_custom(self.live[i].name)]
        is_renamed = len(saved) == len(live) and (len(old) != len(new) or not old)
        is_known = all(self.saved[i].name for i in saved)
        return (old, new) if is_known and not is_renamed else (saved, live)

    def _pair_alike(self, kind: str) -> None:
        """Pairs layers of equal shapes in their order of creation, which default names show."""
        groups: dict[Hashable, tuple[list[int], list[int]]] = {}
        saved, live = self._unpaired(kind)
        for i in saved:
            groups.setdefault(self.saved[i].shapes, ([], []))[0].append(i)
        for i in live:
            groups.setdefault(self.live[i].shapes, ([], []))[1].append(i)
        for saved, live in itertools.starmap(self._candidates, groups.values()):
            if len(saved) != len(live):
                continue
            listed = dict(zip(live, saved, strict=True))
            old, new = self._by_creation(self.saved, saved), self._by_creation(self.live, live)
            created = dict(zip(new, old, strict=True)) if old and new else None
            if created is None and (self.branching or len(saved) == 1):
                self.pairs |= listed
            elif created is not None and (
                created == listed or not (self.same_places and self.branching)
            ):
                self.pairs |= created
            else:
                self.ambiguous.update(live)

    def _mark_swapped_names(self, kind: str) -> None:
        """Marks "dense_1" and "dense_2" as ambiguous if they swap: they may be custom names.

        Keras calls its first layer "dense", so a group that includes that name has default names.
        """
        saved, live = self._unpaired(kind)
        old, new = ([self.saved[i].name for i in saved], [self.live[i].name for i in live])
        if sorted(old) == sorted(new) and all(stem_of(name) != name for name in new):
            self.ambiguous.update(
                i
                for i, other in zip(live, saved, strict=True)
                if self.live[i].name != self.saved[other].name
            )

    def _by_creation(self, layers: Sequence[LayerSummary], group: list[int]) -> list[int] | None:
        """A group in order of creation, or None unless all its names are default names."""
        names = [layers[i].name for i in group]
        if not all(names) or any(map(self.is_custom, names)):
            return None
        return sorted(group, key=lambda i: numbered(layers[i].name))

    def _pair_in_order(self, saved: list[int], live: list[int]) -> None:
        all_layers = (saved, live) if len(saved) == len(live) else None
        saved, live = self._candidates(saved, live)
        certain, disputed = _common_subsequence(
            [self.saved[i].shapes for i in saved], [self.live[i].shapes for i in live]
        )
        pairs = {live[new]: saved[old] for new, old in certain.items()}
        self.ambiguous.update(live[new] for new in disputed)
        taken = set(pairs.values())
        saved, live = all_layers or (saved, live)
        rest = ([i for i in saved if i not in taken], [i for i in live if i not in pairs])
        for old_gap, new_gap in _gaps(pairs, *rest):
            # Their shapes differ, which the restore's rules may allow.
            if len(old_gap) == len(new_gap) and self.ambiguous.isdisjoint(new_gap):
                self.pairs.update(zip(new_gap, old_gap, strict=True))
        self.pairs |= pairs


def _common_subsequence(
    saved: Sequence[Hashable], live: Sequence[Hashable]
) -> tuple[_IndexPairs, set[int]]:
    """The pairs that all longest common subsequences share, and the live indices in dispute."""
    same = [i for i, (a, b) in enumerate(zip(saved, live, strict=False)) if a == b]
    if len(same) == len(saved) == len(live):
        return {i: i for i in same}, set()
    before, after = _lengths(saved, live), _lengths(saved[::-1], live[::-1])
    if len(saved) == len(live) and len(same) == before[-1][-1]:
        return {i: i for i in same}, set()
    choices: dict[int, list[tuple[int, int]]] = {}
    for (old, a), (new, b) in itertools.product(enumerate(saved), enumerate(live)):
        if a == b and before[old][new] + 1 + after[-2 - old][-2 - new] == before[-1][-1]:
            choices.setdefault(before[old][new], []).append((new, old))
    certain = dict(found[0] for found in choices.values() if len(found) == 1)
    return certain, {new for found in choices.values() if len(found) > 1 for new, _ in found}


def _lengths(saved: Sequence[Hashable], live: Sequence[Hashable]) -> list[list[int]]:
    """The length of the longest common subsequence, for each pair of prefixes."""
    table = [[0] * (len(live) + 1)]
    for a in saved:
        above, row = table[-1], [0]
        for i, b in enumerate(live):
            row.append(above[i] + 1 if a == b else max(above[i + 1], row[i]))
        table.append(row)
    return table


def _gaps(
    pairs: _IndexPairs, saved: list[int], live: list[int]
) -> list[tuple[list[int], list[int]]]:
    """The unpaired layers between each two neighbouring pairs, which must be in order."""
    gaps: list[tuple[list[int], list[int]]] = [([], []) for _ in range(len(pairs) + 1)]
    sides = [(saved, sorted(pairs.values())), (live, sorted(pairs))]
    for side, (unpaired, anchors) in enumerate(sides):
        for i in unpaired:
            gaps[bisect.bisect(anchors, i)][side].append(i)
    return gaps


def _with_names(layers: Sequence[LayerSummary]) -> list[LayerSummary]:
    """Guesses each unknown name: the first part of the weights' paths that differs by layer."""
    scopes = [common_start([p.split("/")[:-1] for p in layer.paths]) for layer in layers]
    depth = len(common_start(scopes)) if all(scopes) else 0
    guesses = [scope[depth] if len(scope) > depth else "" for scope in scopes]
    counts = collections.Counter(guesses)
    return [
        layer._replace(name=layer.name or (guess if counts[guess] == 1 else ""))
        for layer, guess in zip(layers, guesses, strict=True)
    ]
