"""A functional model's wiring: the names of its layers in the order of their connections.

Keras lists layers by their distance from the outputs, so a dropout in one branch reorders them.
The order here does not change as layers are put into a branch or taken out of it.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

_Call = TypeVar("_Call", bound=Hashable)


def wiring_in(config: Mapping[str, Any]) -> list[str]:
    """The wiring of a functional model, from its config."""
    layers = {layer.get("name"): layer for layer in config["layers"]}
    inbound = {name: layer.get("inbound_nodes", []) for name, layer in layers.items()}
    ends = list(_calls_in(config.get("output_layers"), layers))
    # An inner model's call 0 may be the one that defined it, which the config does not list.
    from_zero = {name for name, number in [*ends, *_calls_in(inbound, layers)] if not number}

    def sources(call: tuple[str, int]) -> Iterator[tuple[str, int]]:
        number = call[1] - (call[0] not in from_zero)
        return _calls_in(inbound[call[0]][number : number + 1], layers)

    return [name for name, _ in inputs_first(ends, sources)]


def _calls_in(part: Any, names: Container[str]) -> Iterator[tuple[str, int]]:
    """The calls that part of a config refers to, by lists that start with a name and a number."""
    if isinstance(part, dict):
        part = [part[key] for key in sorted(part)]
    elif not isinstance(part, list):
        return
    elif list(map(type, part[:2])) == [str, int] and part[0] in names:
        yield part[0], part[1]
    for inner in part:
        yield from _calls_in(inner, names)


def inputs_first(
    ends: Iterable[_Call], sources: Callable[[_Call], Iterable[_Call]]
) -> Iterator[_Call]:
    """Yields each call after its sources. It does not recurse, since models can be deep."""
    seen: set[_Call] = set()
    stack = [(call, False) for call in reversed(list(ends))]
    while stack:
        call, is_ready = stack.pop()
        if is_ready:
            yield call
        elif call not in seen:
            seen.add(call)
            stack += [(call, True), *((one, False) for one in reversed(list(sources(call))))]
