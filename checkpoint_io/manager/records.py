"""What a manager remembers, in a checkpoint's header and in comments of the state file."""

from __future__ import annotations

import dataclasses
import json
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any

import msgspec

from sharding_policies import log

_RECORD, _MANAGER = "shardwright ", "shardwright-manager "
_MALFORMED_JSON = (ValueError, RecursionError, msgspec.ValidationError)
_FiniteFloat = Annotated[float, msgspec.Meta(ge=-sys.float_info.max, le=sys.float_info.max)]


class _StoredRecord(msgspec.Struct):
    """The JSON of a `Record`. Earlier releases did not write the fields with defaults."""

    name: str
    time: _FiniteFloat
    step: int | None
    metrics: dict[str, float]
    metric: str
    maximize: bool | int
    order: int = 0
    finite: bool = True
    run: str = ""
    began: int = 0
    resumes: int = 0
    since: int = 0


class _StoredRules(msgspec.Struct):
    """The JSON of a `Retention`."""

    latest: int | None
    best: int
    metric: str
    maximize: bool
    every: int | None


class _StoredManager(msgspec.Struct):
    """The JSON of a manager's own comment."""

    name: str
    held: set[str]
    preserved: set[str]
    last_preserved: _FiniteFloat
    rules: Any = None  # Checked apart, since malformed rules must not void the other fields.


@dataclasses.dataclass(frozen=True)
class Record:
    """What a manager stores about one save."""

    name: str
    time: float
    step: int | None = None
    metrics: Mapping[str, float] = dataclasses.field(default_factory=dict)
    # The metric that the manager ranked by, and whether more of it was better.
    metric: str = ""
    maximize: bool = False
    order: int = 0  # Counts the saves under one name in one folder, from 1. 0 is unknown.
    finite: bool = True  # False if training had diverged.
    # A random id that each save inherits from the last, and the step of the first save to have it.
    run: str = ""
    began: int = 0
    resumes: int = 0  # Rises each time that the run resumes from what its mirror has.
    since: int = 0  # The order of the save with which training last began afresh within the run.

    @property
    def origin(self) -> tuple[int, str]:
        """The run's first step and its id. A checkpoint with no run, as from stock, begins one."""
        if self.run:
            return self.began, self.run
        return self.step or 0, f"{os.path.basename(self.name)} {self.time!r}"

    @property
    def identity(self) -> tuple[str, float, int, str]:
        """A key that is equal for all copies of one save."""
        return self.name, self.time, self.order, self.run

    def is_same_save(self, other: Record) -> bool:
        """Whether two records describe the same save, even if the metrics have been cleared."""
        return (self.time, self.order) == (other.time, other.order)

    def to_json(self) -> str:
        """The record as one line of ASCII."""
        return json.dumps(vars(self), separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> Record | None:
        """The inverse of `to_json`; None, with a warning, for any other text."""
        try:
            stored = msgspec.convert(json.loads(text), _StoredRecord)
        except _MALFORMED_JSON:
            _warn_malformed(text)
            return None
        return cls(**msgspec.structs.asdict(stored))


@dataclasses.dataclass(frozen=True)
class Entry:
    """A checkpoint's record, and its status under the retention rules."""

    record: Record
    stamp: float | None = None  # Its time in the state file's list, if it is listed there.
    held: bool = False  # Not among the latest, so it stays only while a rule keeps it.
    preserved: bool = False  # Never deleted.

    @property
    def is_listed(self) -> bool:
        """Whether the state file lists the checkpoint, so that the retention rules apply."""
        return self.stamp is not None


@dataclasses.dataclass(frozen=True)
class Comments:
    """The comments that managers have left in a state file."""

    records: Mapping[str, Record]
    _managers: Mapping[str, Mapping[str, Any]]

    @classmethod
    def parse(cls, comments: Sequence[str]) -> Comments:
        """Reads Shardwright's comments, and warns of each that is malformed."""
        records, managers = {}, {}
        for text in comments:
            if text.startswith(_RECORD) and (record := Record.from_json(text[len(_RECORD) :])):
                records[record.name] = record
            elif text.startswith(_MANAGER):
                try:
                    stored = msgspec.convert(json.loads(text[len(_MANAGER) :]), _StoredManager)
                except _MALFORMED_JSON:
                    _warn_malformed(text)
                    continue
                stored.rules = _rules(stored.rules)
                managers[stored.name] = msgspec.structs.asdict(stored)
        return cls(records, managers)

    def has(self, manager: str) -> bool:
        """Whether the manager has written to the file since another program replaced it."""
        return manager in self._managers

    def last_preserved(self, manager: str) -> float | None:
        """The manager's own `last_preserved_timestamp`, since the file has only one."""
        return self._managers.get(manager, {}).get("last_preserved")

    def rules(self, manager: str) -> Mapping[str, Any] | None:
        """The retention rules that the manager last applied. They never cause a deletion."""
        return self._managers.get(manager, {}).get("rules")

    def status(self, manager: str, name: str) -> tuple[bool, bool]:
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
        """All comments to write, with those of `manager` replaced."""
        records = [record for name, record in self.records.items() if not is_own.fullmatch(name)]
        held, preserved = [], []
        for entry in own:
            records.append(entry.record)
            if entry.held and entry.is_listed:
                held.append(entry.record.name)
            if entry.preserved:
                preserved.append(entry.record.name)
        managers = dict(self._managers)
        managers[manager] = {
            "name": manager,
            "held": held,
            "preserved": preserved,
            "last_preserved": last_preserved,
            "rules": _rules(rules),
        }
        return [
            *(_RECORD + record.to_json() for record in records),
            *(_MANAGER + json.dumps(fields, default=sorted) for fields in managers.values()),
        ]


def _rules(fields: object) -> dict[str, Any] | None:
    """The retention rules among `fields`, or None if any is missing or has the wrong type."""
    try:
        return msgspec.structs.asdict(msgspec.convert(fields, _StoredRules))
    except _MALFORMED_JSON:
        return None


def _warn_malformed(text: str) -> None:
    log.warning("Ignoring a checkpoint manager's record that does not parse: %.80r", text)
