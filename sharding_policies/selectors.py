"""Chooses tensors by key pattern or by function."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from sharding_policies import log
from sharding_policies.tensors import TensorInfo

SelectorLike: TypeAlias = "str | re.Pattern[str] | Callable[[TensorInfo], object]"


class Selector:
    """A predicate on tensors.

    Text is a glob that must match one or more whole components of the key: "optimizer" matches
    "model/optimizer/lr" but not "my_optimizer/lr". A leading "/" ties it to the start of the key,
    and "*" may cross slashes. A compiled regular expression is searched for in the key. A
    function gets the `TensorInfo`. Patterns try the name as well as the key.
    """

    def __init__(self, selector: SelectorLike) -> None:
        self._test: Callable[[TensorInfo], object]
        if isinstance(selector, str):
            glob = _compile_glob(selector)
            self._test = lambda tensor: any(
                glob.match(f"/{text}/") for text in _texts(tensor, selector)
            )
        elif isinstance(selector, re.Pattern):
            self._test = lambda tensor: any(map(selector.search, _texts(tensor, selector.pattern)))
        elif callable(selector):
            self._test = selector
        else:
            raise TypeError(
                f"{selector!r} does not select tensors. "
                "Give a key pattern, a compiled regular expression or a function."
            )
        self._name = name_of(selector)

    def __call__(self, tensor: TensorInfo) -> bool:
        return bool(self._test(tensor))

    def __repr__(self) -> str:
        return self._name


def _texts(tensor: TensorInfo, pattern: str) -> set[str]:
    """The texts to match. A key through an optimizer counts only if the pattern names that path."""
    if tensor._plain_key and "trainable_variables" not in pattern:
        return {tensor._plain_key, tensor.name}
    return {tensor.key, tensor.name}


def warn_unmatched(selectors: Iterable[Selector], tensors: Sequence[TensorInfo], role: str) -> None:
    """Warns of each selector that matches no tensor, which is most often a typo."""
    for selector in selectors:
        if not any(map(selector, tensors)):
            log.warning("The %s %r matches no key.", role, selector)


def name_of(value: object) -> str:
    """A repr that leaves out a function's address, so that it is the same in every run."""
    return getattr(value, "__name__", None) or repr(value)


def _compile_glob(pattern: str) -> re.Pattern[str]:
    if not pattern.strip("/"):
        raise ValueError(f'The key pattern {pattern!r} is empty. "*" matches every key.')
    if pattern.startswith(("^", ".*")) or pattern.endswith("$"):
        raise ValueError(
            f"The key pattern {pattern!r} looks like a regular expression, but text is a glob. "
            f"Pass re.compile({pattern!r})."
        )
    lead = "" if pattern.startswith("/") else "*/"
    return re.compile(fnmatch.translate(f"{lead}{pattern.rstrip('/')}/*"))
