"""Keras's default names, and pairs of names that differ in their numbers or outer scopes."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

_A = TypeVar("_A")
_B = TypeVar("_B")
_NUMBERED = re.compile(r"(.+?)(?:_([0-9]{1,9}))?", re.DOTALL)
_NUMBERS = re.compile(r"_([0-9]{1,9})(?=[_/]|$)")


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


def split_numbers(name: str) -> tuple[str, list[int]]:
    """The "block_dense" and the [2, 3] of "block_2_dense_3". It sorts names as Keras makes them."""
    return _NUMBERS.sub("", name), [int(number) for number in _NUMBERS.findall(name)]


def are_renumbered(old: Sequence[str], new: Sequence[str]) -> bool:
    """Whether two lists of names differ at most in their numbers, which are in the same order."""
    first, second = ([split_numbers(name) for name in names] for names in (old, new))
    if [stem for stem, _ in first] != [stem for stem, _ in second]:
        return False
    positions = range(len(old))
    return sorted(positions, key=first.__getitem__) == sorted(positions, key=second.__getitem__)


class DefaultNames:
    """Tells the names that Keras makes from a model's classes from the names that users give."""

    def __init__(self, kinds: Iterable[str]) -> None:
        self._stems = {bare(kind) for kind in (*kinds, "model", "functional", "variable")}

    def is_default(self, name: str) -> bool:
        """Whether a name is a class's name, with or without a number."""
        return bare(stem_of(name)) in self._stems

    def given(self, name: str) -> str:
        """The part of a name that does not depend on what was built before; "" if there is none.

        A wrapper may derive its name from a default one, so "forward_lstm_2" gives "forward_lstm".
        """
        if self.is_default(name):
            return ""
        words: list[str] = []
        for word in name.split("_"):
            endings = ("".join(words[start:]).lower() for start in range(len(words)))
            if not word.isdecimal() or self._stems.isdisjoint(endings):
                words.append(word)
        return "_".join(words)


def pair_equal(a: Mapping[_A, Hashable], b: Mapping[_B, Hashable]) -> dict[_A, _B]:
    """Pairs the keys whose value occurs once on each side."""
    first, second = _by_value(a), _by_value(b)
    return {key: second[value] for value, key in first.items() if value in second}


def _by_value(values: Mapping[_A, Hashable]) -> dict[Hashable, _A]:
    counts = collections.Counter(values.values())
    return {value: key for key, value in values.items() if counts[value] == 1}


def pair_by_ending(a: Mapping[_A, str], b: Mapping[_A, str]) -> dict[_A, _A]:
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
    names: Mapping[_A, str], like: Iterable[str], is_default: Callable[[str], bool] | None = None
) -> dict[_A, str]:
    """Gives names the numbers that they have in another build of the model.

    Keras counts on from one model to the next, so `dense_3, dense_4` there are `dense, dense_1`
    here. `is_default` tests for the stems that Keras numbered, where those are known. If the sides
    have unequally many of such a stem, its numbers say nothing, and are made to match no name.
    """
    ours, theirs = _by_stem(names.values()), _by_stem(like)
    new: dict[str, str] = {}
    for stem, parts in ours.items():
        if is_default is None or is_default(stem):
            if len(parts) == len(theirs.get(stem, ())):
                new.update(zip(parts, theirs[stem], strict=True))
            elif is_default is not None:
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
