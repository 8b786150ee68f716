"""Keeps groups of tensors in separate files."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from sharding_policies.base import ShardingPolicy, require_policy, warn_once
from sharding_policies.by_task import ShardByTaskPolicy
from sharding_policies.selectors import Selector, SelectorLike, name_of
from sharding_policies.tensors import Piece, TensorInfo, with_splittable


class GroupByPolicy(ShardingPolicy):
    """Sorts tensors into groups that share no file, and shards each group by another policy.

        GroupByPolicy(["optimizer"], within=MaxShardSizePolicy("1GB"))
        GroupByPolicy({"embedding*": BalancedPolicy(4), "optimizer": ShardByTaskPolicy()})
        GroupByPolicy(lambda tensor: tensor.dtype)

    Args:
        groups: A list of selectors, a mapping from selector to that group's policy, or a function
            that returns a label for each `TensorInfo`. A selector is a key pattern, a compiled
            regular expression or a predicate. The first match wins, and tensors that match none
            form a last group.
        within: The policy of groups that have none of their own. By default each gets one file.

    Raises:
        TypeError: If a selector or a policy has the wrong type.
        ValueError: If a key pattern is empty or looks like a regular expression.
    """

    def __init__(
        self,
        groups: Iterable[SelectorLike]
        | Mapping[Any, ShardingPolicy | None]
        | Callable[[TensorInfo], Hashable],
        within: ShardingPolicy | None = None,
    ) -> None:
        self._within = ShardByTaskPolicy() if within is None else require_policy(within, "within")
        self._label = groups if callable(groups) else None
        self._groups: list[tuple[Selector, ShardingPolicy]] = []
        if isinstance(groups, Mapping):
            for selector, policy in groups.items():
                name = f"The policy of group {name_of(selector)}"
                chosen = self._within if policy is None else require_policy(policy, name)
                self._groups.append((Selector(selector), chosen))
        elif not callable(groups):
            selectors = [groups] if isinstance(groups, str | re.Pattern) else groups
            self._groups = [(Selector(selector), self._within) for selector in selectors]
        self.stock_compatible = self._within.stock_compatible and all(
            policy.stock_compatible for _, policy in self._groups
        )

    def plan(self, tensors: Sequence[TensorInfo]) -> Iterator[Iterable[Piece]]:
        groups = self._sort(tensors)
        for (selector, _), (_, numbers) in zip(self._groups, groups, strict=False):
            if not numbers:
                warn_once(self, repr(selector), f"found no tensor for the group {selector!r}.")
        for policy, numbers in groups:
            if numbers:
                members = (tensors[number] for number in numbers)
                yield from policy.plan(with_splittable(members, policy.stock_compatible))

    def _annotate(self, tensors: list[TensorInfo]) -> list[TensorInfo]:
        if not self._groups:
            return self._within._annotate(tensors)
        policies = (self._within, *(policy for _, policy in self._groups))
        if all(type(policy)._annotate is ShardingPolicy._annotate for policy in policies):
            return tensors  # This saves the cost of matching every key twice.
        annotated = list(tensors)
        for policy, numbers in self._sort(tensors):
            members = with_splittable(
                (tensors[number] for number in numbers), policy.stock_compatible
            )
            for number, tensor in zip(numbers, policy._annotate(members), strict=True):
                annotated[number] = tensor
        return annotated

    def _sort(self, tensors: Sequence[TensorInfo]) -> list[tuple[ShardingPolicy, list[int]]]:
        """Each group's policy, and the positions of its tensors."""
        if self._label is not None:
            labelled: dict[Hashable, list[int]] = {}
            for number, tensor in enumerate(tensors):
                labelled.setdefault(self._label(tensor), []).append(number)
            return [(self._within, members) for members in labelled.values()]
        groups, rest = [], list(range(len(tensors)))
        for selector, policy in self._groups:
            members: list[int] = []
            others: list[int] = []
            for number in rest:
                if selector(tensors[number]):
                    members.append(number)
                else:
                    others.append(number)
            groups.append((policy, members))
            rest = others
        return [*groups, (self._within, rest)]

    @property
    def description(self) -> str:
        if self._label is not None:
            return f"Groups by {name_of(self._label)} ({self._within.description})"
        named = [f"{selector!r} ({policy.description})" for selector, policy in self._groups]
        return "Groups: " + ", ".join([*named, f"the rest ({self._within.description})"])

    def __repr__(self) -> str:
        groups = repr(dict(self._groups)) if self._label is None else name_of(self._label)
        return f"{type(self).__name__}({groups}, within={self._within!r})"
