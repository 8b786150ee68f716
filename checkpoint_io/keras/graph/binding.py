"""What the Keras matchers of one restore share: binding their finds, and derived state."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from checkpoint_io.keras.private.derived import extras_of, extras_problem
from checkpoint_io.transfer.targets import NewArray
from sharding_policies.tensors import TensorInfo


class Binder:
    """Hands pairs to the loader."""

    def __init__(self, loader: Any, new_keys: Mapping[str, str]) -> None:
        self._loader = loader
        self.has_own_values = loader.has_own_values
        self._new_keys = new_keys
        self.claimed: set[int] = set()  # The ids of the variables that took keys outside the graph.
        self._taken: set[str] = set()
        self.extras: list[tuple[Any, dict[str, NewArray]]] = []  # Read, and not yet handed over.
        self.unadapted: list[str] = []  # The layers whose extras the checkpoint lacks.

    @property
    def skips(self) -> bool:
        """Whether the rules have `skip_mismatch`."""
        return bool(self._loader.matcher.skips)

    def selects(self, info: TensorInfo) -> bool:
        """Whether the rules ask for a tensor."""
        return bool(self._loader.matcher.selects(info))

    def excludes(self, info: TensorInfo) -> bool:
        """Whether `exclude` names a tensor."""
        return bool(self._loader.matcher.excludes(info))

    def offers(self, key: str) -> bool:
        """Whether the rules leave a key of the graph to be restored."""
        return key in self._loader.matcher.available

    def refuse(self, what: str, problem: str) -> None:
        """Makes the restore fail before anything changes."""
        self._loader.matcher.refuse(what, problem)

    def shape_at(self, key: str) -> tuple[int, ...] | None:
        """The shape that a key of the graph was saved with."""
        stored = self._loader.matcher.available.get(key) or self._loader.reader.tensors.get(key)
        return None if stored is None else tuple(stored.shape)

    def objects(self) -> dict[int, Any]:
        """What has been paired with each node so far."""
        return dict(self._loader.objects)

    def bound(self) -> set[int]:
        """The ids of the objects that have a partner."""
        return {*map(id, self._loader.objects.values()), *self.claimed}

    def is_taken(self, ref: int | str) -> bool:
        """Whether a node or a key has a partner."""
        return ref in self._taken or ref in self._loader.objects

    def bind(self, ref: int | str, variable: Any) -> None:
        """Pairs a variable with a node of the graph, or with a key outside it."""
        if self.is_taken(ref):
            return
        if isinstance(ref, int):
            self._loader.bind(ref, variable)
        else:
            self._taken.add(ref)
            self.claimed.add(id(variable))
            self._loader.claim({self._new_keys.get(ref, ref): variable})

    def bind_extras(self, layer: Any, keys: Mapping[str, str]) -> None:
        """Reads a layer's vocabulary or bins along with the weights."""
        matcher = self._loader.matcher
        self._taken.update(keys.values())
        renamed = {name: self._new_keys.get(key, key) for name, key in keys.items()}
        stored = {n: matcher.available[k] for n, k in renamed.items() if k in matcher.available}
        if not keys and extras_of(layer):
            self.unadapted.append(layer.name)
        if stored and (problem := extras_problem(layer, stored)):
            matcher.misfit(next(iter(renamed.values())), problem)
        elif stored:
            matches = {name: matcher.match(renamed[name], stored[name].dtype) for name in stored}
            arrays = {name: NewArray(match, match.box) for name, match in matches.items()}
            self.extras.append((layer, arrays))
            self._loader.add_targets(arrays.values())
