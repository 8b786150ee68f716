"""Loads the weights in a `.weights.h5` or a `.keras` into a built model."""

from __future__ import annotations

import collections
import posixpath
import re
from collections.abc import Iterator

import numpy as np

from checkpoint_io.errors import MismatchError
from checkpoint_io.formats import keras_names
from checkpoint_io.formats.keras_files import KerasReader
from checkpoint_io.keras.graph.outlines import info_of
from checkpoint_io.keras.private import derived
from checkpoint_io.keras.private.file_layout import Branch, layout_of, wraps_lookup
from checkpoint_io.keras.private.layers import (
    has_branches,
    is_keras3_layer,
    is_keras_variable,
    own_weights,
    wiring_of,
)
from checkpoint_io.keras.types import Layer, Variable
from checkpoint_io.keras.weights import vocabularies
from checkpoint_io.keras.weights.assigning import WeightPairs
from checkpoint_io.keras.weights.layer_pairs import pair_or_refuse, summary_of
from checkpoint_io.pairing.name_pairs import in_order, pair_equal, stem_of
from checkpoint_io.pairing.rules import RestoreRules
from sharding_policies import TensorInfo, log
from sharding_policies.errors import listing

_IDF, _VOCABULARY = "idf_weights", "vocabulary.txt"
_LOOKUP = re.compile(r"(string|integer)_lookup|text_vectorization|_lookup_layer")
# tf_keras also saves its metrics' running totals.
_METRICS = {"metrics", "_metrics", "compiled_metrics", "compiled_loss"}


def pair_file(model: Layer, reader: KerasReader, rules: RestoreRules) -> WeightPairs:
    """Finds the stored tensors for a model's weights. A rename rule applies to layers' names."""
    return _Pairing(reader, rules).pair_model(model)


class _Pairing:
    """Walks the file's groups and the model together."""

    def __init__(self, reader: KerasReader, rules: RestoreRules) -> None:
        self._reader, self._rules, self._pairs = reader, rules, WeightPairs()
        self._names = {path: name and rules._rename(name) for path, name in reader.layers.items()}
        self._entries: dict[str, dict[str, str]] = collections.defaultdict(dict)
        self._below: dict[str, list[TensorInfo]] = collections.defaultdict(list)
        lookups = {posixpath.dirname(name) for name in reader.assets if name.endswith(_VOCABULARY)}
        for key, tensor in reader.tensors.items():
            path, entry = keras_names.owner_of(key)
            if entry == _IDF:
                lookups.add(path)
            elif key not in reader.optimizer_keys and _METRICS.isdisjoint(key.split("/")):
                self._entries[path][entry] = key
                for outer in keras_names.lineage(path):
                    self._below[outer].append(tensor.info())
        # Lookup layers need partners only if the file has state for some of them.
        if lookups:
            lookups |= {p for p in reader.layers if _LOOKUP.fullmatch(_kind_at(p))}
        self._lookups = {outer for path in lookups for outer in keras_names.lineage(path)}
        self._inside: dict[str, set[str]] = collections.defaultdict(set)
        for path in reader.layers:
            for group in filter(None, keras_names.lineage(path)):
                self._inside[posixpath.dirname(group)].add(group)
        self._assets = {n for n in reader.assets if posixpath.basename(n) != _VOCABULARY}
        self._visited: set[int] = set()  # The weights of the layers that the walk has met.

    def pair_model(self, model: Layer) -> WeightPairs:
        pairs, reader = self._pairs, self._reader
        nested = any(_kind_at(path) == "container" for path in self._inside)
        root = layout_of(model, nested)
        self._kinds = {*map(_kind_at, reader.layers), *(one.kind for one, _ in _within(root, ""))}
        self._pair(root, "", "")
        unvisited = (
            w for w in model.weights if is_keras3_layer(model) and id(w) not in self._visited
        )
        pairs.missing += [info_of(weight) for weight in unvisited]
        pairs.unused = [info.key for info in self._below[""] if info.key not in pairs.live]
        if self._assets:
            log.warning(
                "Only weights and vocabularies are loaded, not %s.", listing(sorted(self._assets))
            )
        return pairs

    def _pair(self, branch: Branch, path: str | None, scope: str, owner: Layer = None) -> None:
        """Pairs a branch with the file's group at `path`, if any. `owner` is the layer above."""
        if branch.layer is None:
            partners = {} if path is None else self._pair_list(branch, path, scope, owner)
        else:
            scope = posixpath.join(scope, getattr(branch.layer, "name", ""))
            self._pair_layer(branch.layer, path, scope)
            partners = {} if path is None else self._pair_attributes(branch, path)
        for place, member in branch.members.items():
            self._pair(member, partners.get(place), scope, branch.layer)

    def _pair_attributes(self, branch: Branch, path: str) -> dict[str, str]:
        stored = {posixpath.basename(inner): inner for inner in self._inside.get(path, ())}
        if keras_names.OLD_LAYERS in stored:
            stored.setdefault("layers", stored[keras_names.OLD_LAYERS])
        for name in branch.members:  # Keras 3 made some of tf_keras's private attributes public.
            if f"_{name}" in stored and f"_{name}" not in branch.members:
                stored.setdefault(name, stored[f"_{name}"])
        return {name: stored[name] for name in branch.members if name in stored}

    def _pair_list(self, branch: Branch, path: str, scope: str, owner: Layer) -> dict[str, str]:
        """Pairs a list's layers. The file numbers them by class, so it orders only within one."""
        own, stored = {}, {}
        for place, member in branch.members.items():
            within = list(_within(member, scope))
            infos = [
                self._info(value, inner, entry, {})
                for one, inner in within
                for entry, value in _store_of(one.layer).items()
            ]
            if infos or (self._lookups and any(derived.is_lookup(one.layer) for one, _ in within)):
                name = getattr(member.layer, "name", "")
                own[place] = summary_of(name, infos, self._rules, stem_of(member.kind))
        for inner in in_order(self._inside.get(path, ())):
            if self._below[inner] or inner in self._lookups:
                name = self._names.get(inner, "")
                found = summary_of(name, self._below[inner], self._rules, _kind_at(inner))
                paths = list(map(self._rules._rename, found.paths)) if name else []
                stored[inner] = found._replace(paths=paths)
        live_wiring = wiring_of(owner)
        saved_wiring = (
            self._reader.config.wirings.get(posixpath.dirname(path), ()) if live_wiring else ()
        )
        return pair_or_refuse(
            self._reader,
            stored,
            own,
            self._kinds,
            branching=branch.is_dict or has_branches(owner),
            wirings=(list(map(self._rules._rename, saved_wiring)), live_wiring),
            skip_mismatch=self._rules.skip_mismatch,
        )

    def _pair_layer(self, layer: Layer, path: str | None, scope: str) -> None:
        self._visited.update(map(id, own_weights(layer) if is_keras3_layer(layer) else ()))
        if derived.is_lookup(layer):
            if path is not None:
                self._pair_lookup(layer, path, scope)
            return
        store = _store_of(layer)
        keys = {} if path is None else self._entries.get(path, {})
        infos = {entry: self._info(value, scope, entry, keys) for entry, value in store.items()}
        if store.keys() != keys.keys():  # With one more or less, the numbers mean other weights.
            self._pairs.missing += infos.values()
            return
        keys = self._by_shape(scope, infos, keys)
        self._pairs.live.update({keys[entry]: info for entry, info in infos.items()})
        if store and _loads_plainly(layer, store):
            self._pairs.variables.update({keys[entry]: value for entry, value in store.items()})
        elif store:
            self._pairs.self_loading.append((layer, keys))

    def _by_shape(
        self, scope: str, infos: dict[str, TensorInfo], keys: dict[str, str]
    ) -> dict[str, str]:
        """Reorders a layer's keys by shape, since freezing a weight changes its number."""
        own = {entry: tuple(info.shape) for entry, info in infos.items()}
        stored = {entry: self._reader.tensors[key].shape for entry, key in keys.items()}
        moved = own != stored and sorted(own.values()) == sorted(stored.values())
        if not moved or not all(map(str.isdecimal, own)):
            return keys
        pairs = pair_equal(own, stored)
        if any(self._rules._selects(infos[entry]) for entry in own.keys() - pairs.keys()):
            raise MismatchError(
                f"{self._reader.prefix} has the weights of {scope} in another order, and some "
                "have the same shape. Make them in the saved order and as trainable as they "
                "were, or leave the layer out with RestoreRules(exclude=...)."
            )
        rest = (entry for entry in stored if entry not in pairs.values())
        return {entry: keys[pairs.get(entry) or next(rest)] for entry in own}

    def _info(self, value: Variable, scope: str, entry: str, keys: dict[str, str]) -> TensorInfo:
        if is_keras_variable(value):
            return info_of(value)
        name = self._reader.tensors[keys[entry]].label.name if entry in keys else entry
        array = value if hasattr(value, "dtype") else np.asarray(value)
        return info_of(array, f"{scope}/{posixpath.basename(name)}")

    def _pair_lookup(self, layer: Layer, path: str, scope: str) -> None:
        key, adapted = posixpath.join(path, "vars", _IDF), {}
        if key in self._reader.tensors:
            adapted[derived.IDF] = vocabularies.read_whole(self._reader, key)
        read = self._reader.assets.get(posixpath.join(path, _VOCABULARY))
        vocabularies.add_vocabulary_text(
            self._pairs, layer, scope, read() if read else b"", adapted
        )


def _store_of(layer: Layer) -> dict[str, Variable]:
    """The values that a layer would save, apart from a lookup layer's idf weights."""
    store: dict[str, Variable] = {}
    if hasattr(layer, "save_own_variables") and not (
        derived.is_lookup(layer) or wraps_lookup(layer)
    ):
        layer.save_own_variables(store)
    return store


def _kind_at(path: str) -> str:
    return stem_of(posixpath.basename(path))


def _within(branch: Branch, scope: str) -> Iterator[tuple[Branch, str]]:
    """A branch and all that is inside it, each with its scope."""
    scope = posixpath.join(scope, getattr(branch.layer, "name", "")).rstrip("/")
    yield branch, scope
    for member in branch.members.values():
        yield from _within(member, scope)


def _loads_plainly(layer: Layer, store: dict[str, Variable]) -> bool:
    """Whether loading only assigns variables, unlike with LoRA or with a loader of the user's."""
    is_built_in = type(layer).load_own_variables.__module__.startswith("keras.")
    is_plain = is_built_in and not getattr(layer, "lora_enabled", False)
    return is_plain and all(map(is_keras_variable, store.values()))
