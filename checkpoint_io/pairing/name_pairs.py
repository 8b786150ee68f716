"""Keras's default names, and pairs of names that differ in their numbers or outer scopes."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

_A = TypeVar("_A")
_B = TypeVar("_B")
_NUMBERED = re.compile(r"(.+?)(?:_([0-9]{1,9}))?", re.DOTALL)


def stem_of(name: str) -> str:
    """The "dense" of "dense_3"."""
    return numbered(name)[0]


def bare(name: str) -> str:
    """A class's name or a default stem, in a form that is equal for "Conv2D" and "conv2d"."""
    return name.replace("_", "").lower()


def numbered(name: str) -> tuple[str, int]:
    """The "dense" and the 3 of "dense_3"."""
    match = _NUMBERED.fullmatch(name)
    return (match[1], int(match[2] or -1)) if match else (name, -1)


def in_order(names: Iterable[str]) -> list[str]:
    """Sorts "dense_10" after "dense_9"."""
    return sorted(names, key=numbered)


def pair_equal(a: Mapping[_A, Hashable], b: Mapping[_B, Hashable]) -> dict[_A, _B]:
    """Pairs the keys whose value occurs once on each side."""
    first, second = _by_value(a), _by_value(b)
    return {key: second[value] for value, key in first.items() if value in second}


def _by_value(values: Mapping[_A, Hashable]) -> dict[Hashable, _A]:
    counts = collections.Counter(values.values())
    return {value: key for key, value in values.items() if counts[value] == 1}


def pair_by_ending(a: Mapping[str, str], b: Mapping[str, str]) -> dict[str, str]:
    """Pairs the keys whose names end alike, the longest endings first."""
    first, second = ({k: tuple(name.split("/")) for k, name in s.items()} for s in (a, b))
    pairs = {}
    for depth in range(max(map(len, first.values()), default=0), 0, -1):
        endings = ({k: parts[-depth:] for k, parts in side.items()} for side in (first, second))
        for key, other in pair_equal(*endings).items():
            pairs[key] = other
            del first[key], second[other]
    return pairs


def renumbered(
    names: Mapping[str, str], like: Iterable[str], defaults: Container[str] | None = None
) -> dict[str, str]:
    """Gives names the numbers that they have in another build of the model.

    Keras counts on from one model to the next, so `dense_3, dense_4` there are `dense, dense_1`
    here. `defaults` has the stems that Keras numbered, where those are known. If the two sides
    have unequally many of such a stem, its numbers say nothing, and are made to match no name.
    """
    ours, theirs = _by_stem(names.values()), _by_stem(like)
    new: dict[str, str] = {}
    for stem, parts in ours.items():
        if defaults is None or stem in defaults:
            if len(parts) == len(theirs.get(stem, ())):
                new.update(zip(parts, theirs[stem], strict=True))
            elif defaults is not None:
                new.update(dict.fromkeys(parts, f"{stem}_*"))
    return {k: "/".join(new.get(p, p) for p in name.split("/")) for k, name in names.items()}


def _by_stem(names: Iterable[str]) -> dict[str, list[str]]:
    found = collections.defaultdict(list)
    for part in in_order({part for name in names for part in name.split("/")}):
        found[stem_of(part)].append(part)
    return found


def common_start(paths: Iterable[Sequence[str]]) -> list[str]:
    """The parts that all of some paths begin with."""
    columns = zip(*paths, strict=False)
    return [column[0] for column in itertools.takewhile(lambda c: len(set(c)) == 1, columns)]
