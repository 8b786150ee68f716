"""Trees of containers, to and from their leaves under keys joined by slashes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from checkpoint_io.arrays import ArraysFor
from checkpoint_io.trees import containers, plain

# Whether a container, given with its key, is to be taken as one tensor.
IsTensor = Callable[[str, Any], bool]
_ABSENT = object()


def _is_plain(_: str, value: Any) -> bool:
    return plain.is_one_tensor(value)


@dataclasses.dataclass(frozen=True)
class _Branch:
    node: containers.Node
    children: list[_Branch | str]  # A leaf is given by its key.


class Tree:
    """A tree that has been taken apart.

    Attributes:
        leaves: By key.
        lengths: By key, the length of each container that knows its children by position only.
        variables: The keys of the leaves that are in nnx variables.
    """

    def __init__(self, root: Any, arrays_for: ArraysFor, is_tensor: IsTensor = _is_plain) -> None:
        self.leaves: dict[str, Any] = {}
        self.lengths: dict[str, int] = {}
        self.variables: set[str] = set()
        self._arrays_for, self._is_tensor = arrays_for, is_tensor
        node = None if root is None else containers.split(root)
        if node is None or node.names is None:
            raise TypeError(
                "Expected a mapping from names to arrays, or another tree of them, not a "
                f"{type(root).__name__}."
            )
        try:
            self._root = self._branch(node, None)
        except RecursionError:
            raise ValueError("The tree contains itself, or is nested too deeply.") from None

    def _branch(self, node: containers.Node, key: str | None) -> _Branch:
        if node.is_positional:
            self.lengths["" if key is None else f"{key}/"] = len(node.children)
        keys = [key or ""] if node.names is None else [_joined(key, n) for n in node.names]
        if node.names is None:
            self.variables.update(keys)
        children = [self._visit(*pair) for pair in zip(keys, node.children, strict=True)]
        return _Branch(node, children)

    def _visit(self, key: str, value: Any) -> _Branch | str:
        if not self._is_tensor(key, value) and (node := containers.split(value)):
            return self._branch(node, key)
        if key in self.leaves:
            raise ValueError(f"Two arrays have the name {key!r} once their keys are joined.")
        self.leaves[key] = self._arrays_for(value).unwrapped(value)
        return key

    def rebuilt(self, values: Mapping[str, Any]) -> Any:
        """The same containers around other leaves.

        A leaf with no value is left out if only plain mappings lead to it, and else stays as it is.
        """

        def build(part: _Branch | str, may_omit: bool) -> Any:
            if isinstance(part, str):
                return values.get(part, _ABSENT if may_omit else self.leaves[part])
            node, may_omit = part.node, may_omit and part.node.subset is not None
            children = [build(child, may_omit) for child in part.children]
            if node.subset is None or node.names is None:
                return node.rebuild(children)
            pairs = zip(node.names, children, strict=True)
            return node.subset({name: child for name, child in pairs if child is not _ABSENT})

        return build(self._root, True)


def _joined(key: str | None, name: Any) -> str:
    if isinstance(name, tuple) and name:  # As in a dict that Flax has flattened.
        return _joined(_joined(key, name[0]), name[1:]) if name[1:] else _joined(key, name[0])
    if not isinstance(name, str):
        if isinstance(name, bool) or not hasattr(name, "__index__"):
            where = "" if key is None else f" in {key!r}"
            raise TypeError(f"Names must be text or integers, but one{where} is {name!r}.")
        name = str(int(name))
    return name if key is None else f"{key}/{name}"
