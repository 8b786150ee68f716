"""Pairs a saved list of layers with a live one, after layers were added, removed or moved.

The names that the user gave come first, and then the order among layers of the same shapes.
"""

from __future__ import annotations

import bisect
import collections
import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from checkpoint_io.pairing.name_pairs import are_renumbered, pair_equal, split_numbers, stem_of

_Pairs = dict[int, int]  # From a live layer's index to a saved layer's.
_Gap = tuple[list[int], list[int]]  # Saved and live indices.


class Entry(NamedTuple):
    """What the alignment knows of one member of a list.

    Attributes:
        name: Its name, or "" if that is not known.
        shapes: A value that is equal for members with the same state.
        given: Its name, if the user chose all of it.
        words: The given names in it and of it, which identify a model that has a default name.
    """

    name: str
    shapes: Hashable
    given: str = ""
    words: frozenset[str] = frozenset()


def align(
    saved: Sequence[Entry], live: Sequence[Entry], *, has_branches: bool = False
) -> tuple[_Pairs, set[int]]:
    """The saved index for each live one, and the live indices that are ambiguous."""
    saved, live = _without_shifted_names(saved, live)
    pairs = pair_equal(
        *({i: e.given for i, e in enumerate(side) if e.given} for side in (live, saved))
    )
    taken = set(pairs.values())
    by_words = pair_equal(_own_words(live), _own_words(saved))
    pairs = {new: old for new, old in by_words.items() if old not in taken} | pairs
    anchors = [pairs[new] for new in sorted(pairs)]
    keeps_order = not has_branches and anchors == sorted(anchors)

    by_order: _Pairs = {}
    rest = _unpaired(pairs, range(len(saved)), range(len(live)))
    if keeps_order:
        gaps = _gaps(pairs, *rest)
    else:
        groups: dict[Hashable, _Gap] = collections.defaultdict(lambda: ([], []))
        for side, entries in enumerate((saved, live)):
            for i in rest[side]:
                groups[entries[i].shapes][side].append(i)
        for group in groups.values():
            old, new = _candidates(saved, live, *group)
            if len(old) == len(new):
                by_order.update(zip(new, old, strict=True))
        gaps = [_unpaired(by_order, *rest)]
    ambiguous: set[int] = set()
    for gap in gaps:
        found, disputed = _pair_in_order(saved, live, *gap)
        by_order |= found
        ambiguous |= disputed
    ambiguous |= _created_in_another_order(saved, live, by_order, keeps_order)
    return {new: old for new, old in (pairs | by_order).items() if new not in ambiguous}, ambiguous


def _without_shifted_names(
    saved: Sequence[Entry], live: Sequence[Entry]
) -> tuple[Sequence[Entry], Sequence[Entry]]:
    """Ignores the names that a counter has made, if all of their numbers have shifted."""
    old, new = [entry.name for entry in saved], [entry.name for entry in live]
    if old == new or not are_renumbered(old, new):
        return saved, live
    steady = {split_numbers(a)[0] for a, b in zip(old, new, strict=True) if a == b}

    def stripped(entry: Entry) -> Entry:
        if split_numbers(entry.name)[0] in steady:
            return entry
        return entry._replace(given="", words=entry.words - {entry.given})

    return list(map(stripped, saved)), list(map(stripped, live))


def _own_words(entries: Sequence[Entry]) -> dict[int, frozenset[str]]:
    shared = frozenset.intersection(*(entry.words for entry in entries)) if entries else frozenset()
    return {i: own for i, entry in enumerate(entries) if (own := entry.words - shared)}


def _unpaired(pairs: _Pairs, saved: Sequence[int], live: Sequence[int]) -> _Gap:
    taken = set(pairs.values())
    return [i for i in saved if i not in taken], [i for i in live if i not in pairs]


def _candidates(
    saved: Sequence[Entry], live: Sequence[Entry], old: list[int], new: list[int]
) -> _Gap:
    """Drops the layers whose given name only one side has, unless they may have been renamed."""
    unnamed = [i for i in old if not saved[i].given], [i for i in new if not live[i].given]
    is_renamed = len(old) == len(new) and (len(unnamed[0]) != len(unnamed[1]) or not unnamed[0])
    return (old, new) if is_renamed or not all(saved[i].name for i in old) else unnamed


def _pair_in_order(
    saved: Sequence[Entry], live: Sequence[Entry], all_old: list[int], all_new: list[int]
) -> tuple[_Pairs, set[int]]:
    old, new = _candidates(saved, live, all_old, all_new)
    certain, disputed = _common_subsequence(
        [saved[i].shapes for i in old], [live[i].shapes for i in new]
    )
    pairs = {new[a]: old[b] for a, b in certain.items()}
    ambiguous = {new[i] for i in disputed}
    if len(all_old) == len(all_new):
        old, new = all_old, all_new
    for old_gap, new_gap in _gaps(pairs, *_unpaired(pairs, old, new)):
        # Their shapes differ, which the restore's rules may allow.
        if len(old_gap) == len(new_gap) and ambiguous.isdisjoint(new_gap):
            pairs.update(zip(new_gap, old_gap, strict=True))
    return pairs, ambiguous


def _created_in_another_order(
    saved: Sequence[Entry], live: Sequence[Entry], pairs: _Pairs, keeps_order: bool
) -> set[int]:
    """The layers whose default numbers contradict the order that they were paired in.

    Where layers follow one another, their order counts for more, unless "dense_1" and "dense_2"
    have swapped: without a "dense" beside them, the user may have given those names.
    """
    groups = collections.defaultdict(list)
    for new, old in sorted(pairs.items()):
        stem = split_numbers(live[new].name)[0]
        if stem and not live[new].given and stem == split_numbers(saved[old].name)[0]:
            groups[stem, live[new].shapes].append(new)
    found = set()
    for group in groups.values():
        before, after = [saved[pairs[i]].name for i in group], [live[i].name for i in group]
        have_swapped = sorted(before) == sorted(after) and all(stem_of(n) != n for n in after)
        if (have_swapped or not keeps_order) and not are_renumbered(before, after):
            found.update(group)
    return found


def _common_subsequence(
    saved: Sequence[Hashable], live: Sequence[Hashable]
) -> tuple[_Pairs, set[int]]:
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


def _gaps(pairs: _Pairs, saved: list[int], live: list[int]) -> list[_Gap]:
    """The unpaired layers between each two neighbouring pairs, which must be in order."""
    gaps: list[_Gap] = [([], []) for _ in range(len(pairs) + 1)]
    sides = [(saved, sorted(pairs.values())), (live, sorted(pairs))]
    for side, (unpaired, anchors) in enumerate(sides):
        for i in unpaired:
            gaps[bisect.bisect(anchors, i)][side].append(i)
    return gaps
