"""The interface through which the Keras matchers of a restore reach its loader."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Protocol

from checkpoint_io.keras.private.derived import adapted_state_of, adapted_state_problem
from checkpoint_io.keras.types import Layer, Variable
from checkpoint_io.restore.matching import Matcher
from checkpoint_io.restore.object_graph import Trackable
from checkpoint_io.transfer.targets import NewArray, Target


class BindingLoader(Protocol):
    """The part of a `Loader` that a `Binder` uses."""

    matcher: Matcher
    objects: Mapping[int, Trackable]

    def has_own_values(self, obj: Trackable) -> bool: ...
    def bind(self, node_id: int, obj: Trackable) -> None: ...
    def bind_keys(self, variables: Mapping[str, Variable]) -> None: ...
    def add_targets(self, targets: Iterable[Target]) -> None: ...


class Binder:
    """Passes the pairs that the Keras matchers find to the loader, and records what is paired.

    Attributes:
        adapted: The targets for each layer's adapted state, until the layer is given their values.
        unadapted: The names of the layers whose adapted state the checkpoint lacks.
    """

    def __init__(self, loader: BindingLoader, new_keys: Mapping[str, str]) -> None:
        self._loader = loader
        self.has_own_values = loader.has_own_values
        self._new_keys = new_keys
        self._bound_by_key: set[int] = set()  # The ids of variables with keys outside the graph.
        self._taken_keys: set[str] = set()
        self.adapted: list[tuple[Layer, dict[str, NewArray]]] = []
        self.unadapted: list[str] = []

    @property
    def matcher(self) -> Matcher:
        """The loader's matcher, which a deferred restore may replace."""
        return self._loader.matcher

    def shape_at(self, key: str) -> tuple[int, ...] | None:
        """The shape that a key of the graph was saved with."""
        stored = self.matcher.available.get(key) or self.matcher.reader.tensors.get(key)
        return None if stored is None else tuple(stored.shape)

    def objects(self) -> dict[int, Trackable]:
        """The object that each node has been paired with so far."""
        return dict(self._loader.objects)

    def bound_ids(self) -> set[int]:
        """The ids of the objects that have been paired."""
        return {*map(id, self._loader.objects.values()), *self._bound_by_key}

    def is_taken(self, ref: int | str) -> bool:
        """Whether a node or a key has been paired."""
        return ref in self._taken_keys or ref in self._loader.objects

    def bind(self, ref: int | str, variable: Variable) -> None:
        """Pairs a variable with a node of the graph, or with a key outside it."""
        if self.is_taken(ref):
            return
        if isinstance(ref, int):
            self._loader.bind(ref, variable)
        else:
            self._taken_keys.add(ref)
            self._bound_by_key.add(id(variable))
            self._loader.bind_keys({self._new_keys.get(ref, ref): variable})

    def bind_adapted_state(self, layer: Layer, keys: Mapping[str, str]) -> None:
        """Reads a layer's vocabulary or bins along with the weights."""
        matcher = self.matcher
        self._taken_keys.update(keys.values())
        renamed = {name: self._new_keys.get(key, key) for name, key in keys.items()}
        available = matcher.available
        stored = {name: available[key] for name, key in renamed.items() if key in available}
        if not keys and adapted_state_of(layer):
            self.unadapted.append(layer.name)
        if stored and (problem := adapted_state_problem(layer, stored)):
            matcher.mismatch(next(iter(renamed.values())), problem)
        elif stored:
            matches = {name: matcher.match(renamed[name], stored[name].dtype) for name in stored}
            arrays = {name: NewArray(match, match.box) for name, match in matches.items() if match}
            self.adapted.append((layer, arrays))
            self._loader.add_targets(arrays.values())
