"""Loads the weights in a `.weights.h5` or a `.keras` into a built model."""

from __future__ import annotations

import collections
import posixpath
from typing import Any

import numpy as np
from absl import logging

from checkpoint_io.convert import keras_files, keras_names
from checkpoint_io.convert.keras_files import KerasReader
from checkpoint_io.convert.name_pairs import in_order, stem_of
from checkpoint_io.errors import CheckpointError, Fault
from checkpoint_io.keras.private import derived
from checkpoint_io.keras.private.file_layout import Branch, layout_of, wraps_lookup
from checkpoint_io.keras.private.layers import is_keras_variable, is_layer, own_weights
from checkpoint_io.keras.weights import vocabularies
from checkpoint_io.keras.weights.assigning import Pairs, assign, info_of
from checkpoint_io.keras.weights.layer_pairs import Member, given_name, pair_members
from checkpoint_io.restore.report import RestoreReport
from checkpoint_io.restore.rules import RestoreRules
from checkpoint_io.tf.options import CheckpointOptions, settings_of
from sharding_policies import TensorInfo
from sharding_policies.errors import listing, printable

_IDF, _VOCABULARY = "idf_weights", "vocabulary.txt"
# tf_keras also saves its metrics' running totals.
_METRICS = {"metrics", "_metrics", "compiled_metrics", "compiled_loss"}


def load_keras_file(model: Any, path: str, options: CheckpointOptions) -> RestoreReport:
    """Pairs layers as Keras does, except that names that the user gave outrank order."""
    with keras_files.open_file(path, settings_of(options)) as reader:
        if reader.keras2_layers is not None:
            raise CheckpointError(
                f"{printable(reader.prefix)} has Keras 2's own format. "
                "Load it with checkpoint_io.import_keras2_weights.",
                Fault.BAD_PATH,
            )
        rules = options.rules or RestoreRules()
        return assign(model, reader, pair_file(model, reader, rules), rules, options.in_place)


def pair_file(model: Any, reader: KerasReader, rules: RestoreRules) -> Pairs:
    """Finds the stored tensors for a model's weights. A rename rule applies to layers' names."""
    return _Pairing(reader, rules).pair_model(model)


class _Pairing:
    """Walks the file's groups and the model together."""

    def __init__(self, reader: KerasReader, rules: RestoreRules) -> None:
        self._reader, self._pairs = reader, Pairs()
        self._names = {path: name and rules._rename(name) for path, name in reader.layers.items()}
        self._slots: dict[str, dict[str, str]] = collections.defaultdict(dict)
        for key in reader.tensors:
            path, slot = keras_names.owner_of(key)
            if slot != _IDF:
                self._slots[path][slot] = key
        self._weighted = {outer for path in self._slots for outer in keras_names.lineage(path)}
        self._inside: dict[str, set[str]] = collections.defaultdict(set)
        for path in reader.layers:
            for group in filter(None, keras_names.lineage(path)):
                self._inside[posixpath.dirname(group)].add(group)
        self._assets = {n for n in reader.assets if posixpath.basename(n) != _VOCABULARY}
        self._placed: set[int] = set()  # The weights of the layers that the walk has met.

    def pair_model(self, model: Any) -> Pairs:
        pairs, reader = self._pairs, self._reader
        nested = any(stem_of(posixpath.basename(path)) == "container" for path in self._inside)
        self._pair(layout_of(model, nested), "", "")
        unmet = (w for w in model.weights if is_layer(model) and id(w) not in self._placed)
        pairs.missing += [info_of(weight.path, weight) for weight in unmet]
        pairs.unused = [
            key
            for slots in self._slots.values()
            for key in slots.values()
            if key not in pairs.wanted and key not in reader.optimizer_keys
            if _METRICS.isdisjoint(key.split("/"))
        ]
        if self._assets:
            logging.warning(
                "Only weights and vocabularies are loaded, not %s.",
                printable(listing(sorted(self._assets))),
            )
        return pairs

    def _pair(self, branch: Branch, path: str | None, scope: str) -> None:
        """`path` is the partner's group, if there is one."""
        if branch.layer is None:
            partners = {} if path is None else self._pair_list(branch, path)
        else:
            scope = posixpath.join(scope, getattr(branch.layer, "name", ""))
            self._pair_layer(branch.layer, path, scope)
            partners = {} if path is None else self._pair_attributes(branch, path)
        for place, member in branch.members.items():
            self._pair(member, partners.get(place), scope)

    def _pair_attributes(self, branch: Branch, path: str) -> dict[str, str]:
        stored = {posixpath.basename(inner): inner for inner in self._inside.get(path, ())}
        if keras_names.OLD_LAYERS in stored:
            stored.setdefault("layers", stored[keras_names.OLD_LAYERS])
        for name in branch.members:  # Keras 3 made some of tf_keras's private attributes public.
            if f"_{name}" in stored and f"_{name}" not in branch.members:
                stored.setdefault(name, stored[f"_{name}"])
        return {name: stored[name] for name in branch.members if name in stored}

    def _pair_list(self, branch: Branch, path: str) -> dict[str, str]:
        own, stored = {}, {}
        for place, member in branch.members.items():
            name = given_name(getattr(member.layer, "name", ""), member.kind)
            own[place] = Member(name, (stem_of(member.kind), _has_weights(member)))
        for inner in in_order(self._inside.get(path, ())):
            kind = stem_of(posixpath.basename(inner))
            name = given_name(self._names.get(inner, ""), kind)
            stored[inner] = Member(name, (kind, inner in self._weighted))
        return pair_members(own, stored)

    def _pair_layer(self, layer: Any, path: str | None, scope: str) -> None:
        self._placed.update(map(id, own_weights(layer) if is_layer(layer) else ()))
        if derived.is_lookup(layer):
            if path is not None:
                self._pair_lookup(layer, path, scope)
            return
        store = _store_of(layer)
        keys = {} if path is None else self._slots.get(path, {})
        infos = {slot: self._info(value, scope, slot, keys) for slot, value in store.items()}
        if store.keys() != keys.keys():  # With one more or less, the numbers mean other weights.
            self._pairs.missing += infos.values()
            return
        self._pairs.wanted.update({keys[slot]: info for slot, info in infos.items()})
        if store and _loads_plainly(layer, store):
            self._pairs.variables.update({keys[slot]: value for slot, value in store.items()})
        elif store:
            self._pairs.handed.append((layer, keys))

    def _info(self, value: Any, scope: str, slot: str, keys: dict[str, str]) -> TensorInfo:
        if is_keras_variable(value):
            return info_of(value.path, value)
        word = self._reader.tensors[keys[slot]].label.name if slot in keys else slot
        array = value if hasattr(value, "dtype") else np.asarray(value)
        return info_of(f"{scope}/{posixpath.basename(word)}", array)

    def _pair_lookup(self, layer: Any, path: str, scope: str) -> None:
        key, extras = posixpath.join(path, "vars", _IDF), {}
        if key in self._reader.tensors:
            extras[derived.IDF] = vocabularies.read_whole(self._reader, key)
        read = self._reader.assets.get(posixpath.join(path, _VOCABULARY))
        vocabularies.offer_text(self._pairs, layer, scope, read() if read else b"", extras)


def _store_of(layer: Any) -> dict[str, Any]:
    """What a layer would save, apart from a lookup layer's idf weights."""
    store: dict[str, Any] = {}
    if hasattr(layer, "save_own_variables") and not (
        derived.is_lookup(layer) or wraps_lookup(layer)
    ):
        layer.save_own_variables(store)
    return store


def _has_weights(branch: Branch) -> bool:
    return bool(_store_of(branch.layer)) or any(map(_has_weights, branch.members.values()))


def _loads_plainly(layer: Any, store: dict[str, Any]) -> bool:
    """Whether loading only assigns variables, unlike with LoRA or with a loader of the user's."""
    is_built_in = type(layer).load_own_variables.__module__.startswith("keras.")
    is_plain = is_built_in and not getattr(layer, "lora_enabled", False)
    return is_plain and all(map(is_keras_variable, store.values()))
