"""What a manager remembers, in a checkpoint's header and in comments of the state file."""

from __future__ import annotations

import dataclasses
import json
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sharding_policies import log

_RECORD, _STANDING = "shardwright ", "shardwright-manager "
_JSON_TYPES: dict[str, tuple[type, ...]] = {
    "name": (str,),
    "step": (int, type(None)),
    "metric": (str,),
    "maximize": (bool, int),
    "order": (int,),
    "finite": (bool,),
    "run": (str,),
    "began": (int,),
    "resumes": (int,),
    "since": (int,),
}
# What the records of earlier releases lack.
_ADDED_FIELDS = {"order": 0, "finite": True, "run": "", "began": 0, "resumes": 0, "since": 0}
_RULE_TYPES: dict[str, tuple[type, ...]] = {
    "latest": (int, type(None)),
    "best": (int,),
    "metric": (str,),
    "maximize": (bool,),
    "every": (int, type(None)),
}
_ODD_JSON = (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError)


@dataclasses.dataclass(frozen=True)
class Record:
    """The facts of one save."""

    name: str
    time: float
    step: int | None = None
    metrics: Mapping[str, float] = dataclasses.field(default_factory=dict)
    # The metric that the manager ranked by, and whether more of it was better.
    metric: str = ""
    maximize: bool = False
    order: int = 0  # Counts the saves under one name in one folder, from 1. 0 is unknown.
    finite: bool = True  # False if training had blown up.
    # A random id that each save inherits from the last, and the step of the first save to have it.
    run: str = ""
    began: int = 0
    resumes: int = 0  # Rises each time that the run goes on from what its mirror has.
    since: int = 0  # The order of the save with which training last began afresh within the run.

    @property
    def origin(self) -> tuple[int, str]:
        """`began` and `run`. A checkpoint that has neither, as from stock, begins a run itself."""
        if self.run:
            return self.began, self.run
        return self.step or 0, f"{os.path.basename(self.name)} {self.time!r}"

    @property
    def identity(self) -> tuple[str, float, int, str]:
        """Equal for the copies of one save."""
        return self.name, self.time, self.order, self.run

    def is_same_save(self, other: Record) -> bool:
        """Whether both describe one save, although one may have forgotten its metrics."""
        return (self.time, self.order) == (other.time, other.order)

    def to_json(self) -> str:
        """One line of ASCII."""
        return json.dumps(vars(self), separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> Record | None:
        """The inverse of `to_json`; None, with a warning, for any other text."""
        try:
            fields = {**_ADDED_FIELDS, **json.loads(text)}
            if not all(type(fields[name]) in kinds for name, kinds in _JSON_TYPES.items()):
                raise TypeError("a field has the wrong type")
            metrics = {name: float(value) for name, value in fields["metrics"].items()}
            checked = {name: fields[name] for name in _JSON_TYPES}
            return cls(time=_finite(fields["time"]), metrics=metrics, **checked)
        except _ODD_JSON:
            _warn_of(text)
            return None


@dataclasses.dataclass(frozen=True)
class Entry:
    """A checkpoint, and where it stands with its manager."""

    record: Record
    stamp: float | None = None  # Its time in the state file's list, if it is listed there.
    held: bool = False  # It is no longer among the latest, and stays only while a rule keeps it.
    preserved: bool = False  # It is never deleted.

    @property
    def is_listed(self) -> bool:
        """Whether the retention rules apply to it."""
        return self.stamp is not None


@dataclasses.dataclass(frozen=True)
class Notes:
    """The comments that managers have left in a state file."""

    records: Mapping[str, Record]
    _managers: Mapping[str, Mapping[str, Any]]

    @classmethod
    def parse(cls, comments: Sequence[str]) -> Notes:
        """Reads the comments that are ours."""
        records, managers = {}, {}
        for text in comments:
            if text.startswith(_RECORD) and (record := Record.from_json(text[len(_RECORD) :])):
                records[record.name] = record
            elif text.startswith(_STANDING):
                try:
                    fields = json.loads(text[len(_STANDING) :])
                    sets = {kind: set(map(str, fields[kind])) for kind in ("held", "preserved")}
                    floor = _finite(fields["last_preserved"])
                    managers[str(fields["name"])] = {
                        **sets,
                        "last_preserved": floor,
                        "rules": _rules(fields.get("rules")),
                    }
                except _ODD_JSON:
                    _warn_of(text)
        return cls(records, managers)

    def has(self, manager: str) -> bool:
        """Whether this manager has written to the file since anything else replaced it."""
        return manager in self._managers

    def last_preserved(self, manager: str) -> float | None:
        """The manager's own value of the file's one `last_preserved_timestamp`."""
        return self._managers.get(manager, {}).get("last_preserved")

    def rules(self, manager: str) -> Mapping[str, Any] | None:
        """The manager's retention rules. Nothing is ever deleted because of them."""
        return self._managers.get(manager, {}).get("rules")

    def standing(self, manager: str, name: str) -> tuple[bool, bool]:
        """Whether a checkpoint is held, and whether it is preserved."""
        own = self._managers.get(manager, {})
        return name in own.get("held", ()), name in own.get("preserved", ())

    def rewritten(
        self,
        manager: str,
        is_own: re.Pattern[str],
        own: Iterable[Entry],
        last_preserved: float,
        rules: Mapping[str, Any],
    ) -> list[str]:
        """The comments, with one manager's replaced."""
        records = [record for name, record in self.records.items() if not is_own.fullmatch(name)]
        standing: dict[str, Any] = {"held": [], "preserved": [], "last_preserved": last_preserved}
        standing["rules"] = _rules(rules)
        for entry in own:
            records.append(entry.record)
            standing["held"] += [entry.record.name] * (entry.held and entry.is_listed)
            standing["preserved"] += [entry.record.name] * entry.preserved
        managers = {**self._managers, manager: standing}
        return [
            *(_RECORD + record.to_json() for record in records),
            *(
                _STANDING + json.dumps({"name": n, **s}, default=sorted)
                for n, s in managers.items()
            ),
        ]


def _rules(fields: Any) -> dict[str, Any] | None:
    """The rules among `fields`, unless one is missing or is not a plain value of its type."""
    if not isinstance(fields, Mapping):
        return None
    rules = {name: fields.get(name, ...) for name in _RULE_TYPES}
    return rules if all(type(rules[name]) in _RULE_TYPES[name] for name in rules) else None


def _finite(number: Any) -> float:
    if not math.isfinite(number):
        raise ValueError("the time is not finite")
    return float(number)


def _warn_of(text: str) -> None:
    log.warning("Ignoring a checkpoint manager's record that does not parse: %.80r", text)
