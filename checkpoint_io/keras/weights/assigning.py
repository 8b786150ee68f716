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
class Pairs:
    """What goes where.

    Attributes:
        wanted: For each key, the name, dtype and shape that it has in the model.
        variables: The variable that takes a key as it is.
        handed: Layers that load themselves, each with the key for every slot of its store.
        extras: Layers with a new vocabulary or the like, each with its name and that state.
        missing: The model's weights that have no partner.
        unused: The keys of stored weights that have no partner.
        misfits: Why a layer, by name, cannot take its stored vocabulary.
    """

    wanted: dict[str, TensorInfo] = dataclasses.field(default_factory=dict)
    variables: dict[str, Any] = dataclasses.field(default_factory=dict)
    handed: list[tuple[Any, dict[str, str]]] = dataclasses.field(default_factory=list)
    extras: list[tuple[Any, str, dict[str, NDArray[Any]]]] = dataclasses.field(default_factory=list)
    missing: list[TensorInfo] = dataclasses.field(default_factory=list)
    unused: list[str] = dataclasses.field(default_factory=list)
    misfits: dict[str, str] = dataclasses.field(default_factory=dict)

    def add(self, key: str, variable: Any) -> None:
        """Pairs a key with a Keras 3 variable."""
        self.wanted[key], self.variables[key] = info_of(variable), variable


def assign(
    objects: Objects,
    model: Any,
    reader: Reader,
    pairs: Pairs,
    rules: RestoreRules,
    in_place: bool,
) -> RestoreReport:
    """Restores the pairs that the rules select, or raises with nothing changed."""
    reader.attach_names()
    of_layers = [*(name for _, name, _ in pairs.extras), *pairs.misfits]
    states = {name: TensorInfo(name, "string", (), nbytes=0) for name in of_layers}
    seen = [*(t.info() for t in reader.tensors.values()), *pairs.wanted.values(), *pairs.missing]
    selectors = [*(rules._include or ()), *rules._exclude]
    warn_unmatched(selectors, [*seen, *states.values()], "restore rule")
    chosen = {k: w for k, w in pairs.wanted.items() if _selects(rules, reader.tensors[k], w)}
    gaps = _gaps(reader, pairs, rules)
    gaps += [
        f"{name}: {why}" for name, why in pairs.misfits.items() if rules._selects(states[name])
    ]
    lines = [f"{reader.prefix} does not fit {model.name}:", *(f"  {gap}" for gap in gaps)]
    if gaps and not rules.skip_mismatch:
        raise MismatchError([*lines, "RestoreRules(skip_mismatch=True) loads the rest."])

    for key, info in pairs.wanted.items():
        reader.tensors[key].label = Label(info.name)
    fitting = RestoreRules(cast=rules.cast, resize=rules.resize, skip_mismatch=rules.skip_mismatch)
    matcher = Matcher(reader, fitting)
    found = (
        matcher.match(key, dtypes.BY_NAME[info.dtype], info.shape, has_values=True)
        for key, info in chosen.items()
    )
    matches = {match.key: match for match in found if match}
    matcher.finish()
    reader.check(request for match in matches.values() for request in match.requests(match.box))
    if gaps:
        log.warning("%s\nskip_mismatch leaves those as they are.", MismatchError(lines))

    # Layers that share a variable each save it. As in Keras, the last one counts.
    keys = {id(variable): key for key, variable in pairs.variables.items() if key in matches}
    variables = {key: pairs.variables[key] for key in keys.values()}
    sync_jax_state(model)
    options = CheckpointOptions(rules=fitting, in_place=in_place)
    restore(objects.State(None, variables), reader, options)
    for layer, slots in pairs.handed:
        _hand_over(reader, layer, {s: matches[key] for s, key in slots.items() if key in matches})
    extras = [(layer, state) for layer, name, state in pairs.extras if rules._selects(states[name])]
    _finalize(model, extras)
    _warn_of_unsaved(model, reader, pairs)
    left = {key: info.name for key, info in pairs.wanted.items() if key not in chosen}
    report = matcher.report(left | {info.key: info.name for info in pairs.missing})
    return dataclasses.replace(report, mismatched={**report.mismatched, **pairs.misfits})


def _selects(rules: RestoreRules, stored: StoredTensor, wanted: TensorInfo) -> bool:
    """A rule may name a weight as the file does, or as the model does."""
    infos = stored.info(), Label(wanted.name).on(stored.info())
    included = rules._include is None or any(test(i) for test in rules._include for i in infos)
    return included and not any(test(info) for test in rules._exclude for info in infos)


def _gaps(reader: Reader, pairs: Pairs, rules: RestoreRules) -> list[str]:
    """The weights without a partner, on either side, that no rule leaves out."""
    gaps = []
    if missing := [info.name for info in pairs.missing if rules._selects(info)]:
        gaps.append(f"nothing in the file is for {listing(missing, 20)}")
    stored = (reader.tensors[key].info() for key in pairs.unused)
    if unused := [info.name for info in stored if rules._selects(info)]:
        gaps.append(f"the model has no place for {listing(unused, 20)}")
    return gaps


def _hand_over(reader: Reader, layer: Any, matches: Mapping[str, Match]) -> None:
    """Gives a layer its own store back, with the stored values in it."""
    if matches:
        store: dict[str, Any] = {}
        layer.save_own_variables(store)
        arrays = {slot: np.array(value) for slot, value in store.items()}
        reader.read([r for slot, m in matches.items() for r in m.requests(m.box, arrays[slot])])
        layer.load_own_variables(arrays)


def _finalize(model: Any, extras: list[tuple[Any, dict[str, NDArray[Any]]]]) -> None:
    changed = [derived.refresh(one) for one in all_layers(model) if not derived.is_lookup(one)]
    changed += [derived.put_extras(layer, state) for layer, state in extras]
    if any(changed):
        derived.retrace(model)


def _warn_of_unsaved(model: Any, reader: Reader, pairs: Pairs) -> None:
    offered = {id(layer) for layer, name, _ in pairs.extras if not name.endswith(derived.IDF)}
    adaptable = filter(derived.can_have_extras, all_layers(model))
    if names := [layer.name for layer in adaptable if id(layer) not in offered]:
        log.warning(
            "%s gives %s no vocabulary or bin boundaries. The model predicts as the saved one did "
            "only if those layers are adapted as they were then.",
            reader.prefix,
            listing(names),
        )
