"""The base class of all policies."""

from __future__ import annotations

import abc
import contextlib
import contextvars
from collections.abc import Hashable, Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any

import wrapt

from sharding_policies import log
from sharding_policies.errors import listing
from sharding_policies.sizes import format_size
from sharding_policies.tensors import Piece, TensorInfo, why_whole


class ShardingPolicy(abc.ABC):
    """Decides which box of which tensor goes into which file.

    A subclass implements `plan`. It sees metadata only, and its plan is checked before anything
    is written, so a mistake in it cannot lose data:

        class OneFilePerTensor(sp.ShardingPolicy):
            def plan(self, tensors):
                return [[tensor.whole()] for tensor in tensors]

    Attributes:
        stock_compatible: Set it to False to be allowed to cut dtypes that stock TensorFlow cannot
            reassemble. Only Shardwright restores such tensors, and the stock saver refuses the
            policy.
    """

    stock_compatible: bool = True

    @abc.abstractmethod
    def plan(self, tensors: Sequence[TensorInfo]) -> Iterable[Iterable[Piece]]:
        """Assigns the tensors of one task to files.

        Args:
            tensors: The metadata of each tensor that the task holds.

        Returns:
            The pieces of each file. Every element of every tensor must be in exactly one piece.
        """

    @property
    def description(self) -> str:
        """A one-line description of the policy, which the checkpoint records."""
        return type(self).__name__

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def _annotate(self, tensors: list[TensorInfo]) -> list[TensorInfo]:
        """Lets a built-in policy add to what the checkpoint records about each tensor."""
        return tensors

    def __call__(self, shardable_tensors: Sequence[Any]) -> list[dict[str, dict[Any, Any]]]:
        """Serves as the `experimental_sharding_callback` of stock TensorFlow."""
        from sharding_policies.tf.adapter import shard_tensors  # Imports TensorFlow.

        return shard_tensors(self, shardable_tensors)


def require_policy(policy: object, name: str) -> ShardingPolicy:
    """Returns `policy`, or raises a `TypeError` that names the argument `name`."""
    if isinstance(policy, ShardingPolicy):
        return policy
    raise TypeError(
        f'{name} must be a ShardingPolicy instance, such as MaxShardSizePolicy("500MB"), '
        f"but is {policy!r}."
    )


_quiet = contextvars.ContextVar("quiet", default=False)


@contextlib.contextmanager
def warnings_off() -> Iterator[None]:
    """Silences `warn_once` while a policy runs on tensors that are not the user's."""
    token = _quiet.set(True)
    try:
        yield
    finally:
        _quiet.reset(token)


def warn_once(policy: ShardingPolicy, topic: Hashable, message: str) -> None:
    """Logs a warning once for each policy and `topic`, and not at every save."""
    seen = vars(policy).setdefault("_warned_of", set())
    if topic not in seen and not _quiet.get():
        seen.add(topic)
        log.warning("%r %s", policy, message)


def warn_uncut(
    policy: ShardingPolicy, tensors: Sequence[TensorInfo], outcome: str, remedy: str
) -> None:
    """Logs a single warning for all tensors that a policy had to leave uncut."""
    if not tensors:
        return
    names: dict[str, list[str]] = {}
    for tensor in tensors:
        reason = why_whole(tensor, policy.stock_compatible) or "a single element is too large"
        size = f" ({format_size(tensor.nbytes)})" if tensor._measured else ""
        names.setdefault(reason, []).append(tensor.key + size)
    if policy.stock_compatible and any(
        why_whole(tensor, True) and not why_whole(tensor, False) for tensor in tensors
    ):
        remedy += (
            ", or pass stock_compatible=False and use checkpoint_io to save and restore "
            "(stock TensorFlow then cannot read the sliced tensors)"
        )
    reasons = "; ".join(f"{listing(keys)}: {reason}" for reason, keys in names.items())
    topic = frozenset(tensor.key for tensor in tensors)
    warn_once(policy, topic, f"{outcome}. {reasons}. {remedy}.")


def _register(tf: ModuleType) -> None:
    tf.train.experimental.ShardingCallback.register(ShardingPolicy)


# TensorFlow checks callbacks with isinstance. Registering satisfies it without importing
# TensorFlow here; the hook runs at once if TensorFlow is loaded already.
wrapt.register_post_import_hook(_register, "tensorflow")
