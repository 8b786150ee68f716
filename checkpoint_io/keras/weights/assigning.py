"""Loads weights that have been paired with stored tensors: all is checked, and then all is read."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from checkpoint_io.bundle.entries import Label, StoredTensor
from checkpoint_io.errors import MismatchError
from checkpoint_io.keras.graph.outlines import info_of
from checkpoint_io.keras.objects import Objects
from checkpoint_io.keras.private import derived
from checkpoint_io.keras.private.layers import all_layers
from checkpoint_io.keras.private.variables import sync_jax_state
from checkpoint_io.keras.types import Layer, Variable
from checkpoint_io.options import CheckpointOptions
from checkpoint_io.pairing.report import RestoreReport
from checkpoint_io.pairing.rules import RestoreRules
from checkpoint_io.restore.job import restore
from checkpoint_io.restore.matching import Matcher
from checkpoint_io.restore.reader import Reader
from checkpoint_io.transfer.targets import Match
from sharding_policies import TensorInfo, dtypes, log
from sharding_policies.errors import listing
from sharding_policies.selectors import warn_unmatched


@dataclasses.dataclass
class WeightPairs:
    """The pairing of a model's weights with the tensors of a file.

    Attributes:
        live: For each key, the name, dtype and shape that it has in the model.
        variables: The variable that takes a key as it is.
        self_loading: Layers that load themselves, each with the key for each entry of its store.
        adapted: Layers with a stored vocabulary or idf weights, each with its name and that state.
        missing: The model's weights that have no partner.
        unused: The keys of stored weights that have no partner.
        mismatched: Why a layer, by name, cannot take its stored vocabulary.
    """

    live: dict[str, TensorInfo] = dataclasses.field(default_factory=dict)
    variables: dict[str, Variable] = dataclasses.field(default_factory=dict)
    self_loading: list[tuple[Layer, dict[str, str]]] = dataclasses.field(default_factory=list)
    adapted: list[tuple[Layer, str, dict[str, NDArray[Any]]]] = dataclasses.field(
        default_factory=list
    )
    missing: list[TensorInfo] = dataclasses.field(default_factory=list)
    unused: list[str] = dataclasses.field(default_factory=list)
    mismatched: dict[str, str] = dataclasses.field(default_factory=dict)

    def add(self, key: str, variable: Variable) -> None:
        """Pairs a key with a Keras 3 variable."""
        self.live[key], self.variables[key] = info_of(variable), variable


def assign(
    objects: Objects,
    model: Layer,
    reader: Reader,
    pairs: WeightPairs,
    rules: RestoreRules,
    in_place: bool,
) -> RestoreReport:
    """Restores the pairs that the rules select, or raises with nothing changed."""
    reader.attach_names()
    state_names = [*(name for _, name, _ in pairs.adapted), *pairs.mismatched]
    states = {name: TensorInfo(name, "string", (), nbytes=0) for name in state_names}
    seen = [*(t.info() for t in reader.tensors.values()), *pairs.live.values(), *pairs.missing]
    selectors = [*(rules._include or ()), *rules._exclude]
    warn_unmatched(selectors, [*seen, *states.values()], "restore rule")
    selected = {
        key: info for key, info in pairs.live.items() if _selects(rules, reader.tensors[key], info)
    }
    problems = _unpaired_problems(reader, pairs, rules)
    problems += [
        f"{name}: {why}" for name, why in pairs.mismatched.items() if rules._selects(states[name])
    ]
    lines = [
        f"{reader.prefix} does not fit {model.name}:",
        *(f"  {problem}" for problem in problems),
    ]
    if problems and not rules.skip_mismatch:
        raise MismatchError([*lines, "RestoreRules(skip_mismatch=True) loads the rest."])

    for key, info in pairs.live.items():
        reader.tensors[key].label = Label(info.name)
    conversions = RestoreRules(
        cast=rules.cast, resize=rules.resize, skip_mismatch=rules.skip_mismatch
    )
    matcher = Matcher(reader, conversions)
    found = (
        matcher.match(key, dtypes.BY_NAME[info.dtype], info.shape, has_values=True)
        for key, info in selected.items()
    )
    matches = {match.key: match for match in found if match}
    matcher.finish()
    reader.check(request for match in matches.values() for request in match.requests(match.box))
    if problems:
        log.warning("%s\nskip_mismatch leaves those as they are.", MismatchError(lines))

    # Layers that share a variable each save it. As in Keras, the last one counts.
    keys = {id(variable): key for key, variable in pairs.variables.items() if key in matches}
    variables = {key: pairs.variables[key] for key in keys.values()}
    sync_jax_state(model)
    options = CheckpointOptions(rules=conversions, in_place=in_place)
    restore(objects.State(None, variables), reader, options)
    for layer, entries in pairs.self_loading:
        own = {entry: matches[key] for entry, key in entries.items() if key in matches}
        _load_through_layer(reader, layer, own)
    adapted = [
        (layer, state) for layer, name, state in pairs.adapted if rules._selects(states[name])
    ]
    _finalize(model, adapted)
    _warn_of_unsaved(model, reader, pairs)
    unselected = {key: info.name for key, info in pairs.live.items() if key not in selected}
    report = matcher.report(unselected | {info.key: info.name for info in pairs.missing})
    return dataclasses.replace(report, mismatched={**report.mismatched, **pairs.mismatched})


def _selects(rules: RestoreRules, stored: StoredTensor, live: TensorInfo) -> bool:
    """Whether the rules select a weight, by its name in the file or in the model."""
    infos = stored.info(), Label(live.name).on(stored.info())
    included = rules._include is None or any(test(i) for test in rules._include for i in infos)
    return included and not any(test(info) for test in rules._exclude for info in infos)


def _unpaired_problems(reader: Reader, pairs: WeightPairs, rules: RestoreRules) -> list[str]:
    """Describes the unpaired weights, on either side, that no rule leaves out."""
    problems = []
    if missing := [info.name for info in pairs.missing if rules._selects(info)]:
        problems.append(f"nothing in the file is for {listing(missing, 20)}")
    stored = (reader.tensors[key].info() for key in pairs.unused)
    if unused := [info.name for info in stored if rules._selects(info)]:
        problems.append(f"the model has no place for {listing(unused, 20)}")
    return problems


def _load_through_layer(reader: Reader, layer: Layer, matches: Mapping[str, Match]) -> None:
    """Loads stored values through a layer's own `load_own_variables`."""
    if matches:
        store: dict[str, Any] = {}
        layer.save_own_variables(store)
        arrays = {entry: np.array(value) for entry, value in store.items()}
        requests = (match.requests(match.box, arrays[entry]) for entry, match in matches.items())
        reader.read([request for of_entry in requests for request in of_entry])
        layer.load_own_variables(arrays)


def _finalize(model: Layer, adapted: list[tuple[Layer, dict[str, NDArray[Any]]]]) -> None:
    changed = [derived.refresh(one) for one in all_layers(model) if not derived.is_lookup(one)]
    changed += [derived.set_adapted_state(layer, state) for layer, state in adapted]
    if any(changed):
        derived.retrace(model)


def _warn_of_unsaved(model: Layer, reader: Reader, pairs: WeightPairs) -> None:
    restored = {id(layer) for layer, name, _ in pairs.adapted if not name.endswith(derived.IDF)}
    adaptable = filter(derived.is_adaptable, all_layers(model))
    if names := [layer.name for layer in adaptable if id(layer) not in restored]:
        log.warning(
            "%s gives %s no vocabulary or bin boundaries. The model predicts as the saved one did "
            "only if those layers are adapted as they were then.",
            reader.prefix,
            listing(names),
        )
