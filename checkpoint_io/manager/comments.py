"""The comments in which managers keep their catalogs in a state file. TensorFlow ignores them."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from checkpoint_io.manager.catalog import Catalog, Health, Log
from checkpoint_io.manager.records import FiniteFloat, Record, StoredRecord, parse_json
from checkpoint_io.manager.retention import Retention

_RECORD, _EXPIRED, _MANAGER = "shardwright", "shardwright-expired", "shardwright-manager"
_UNCHECKED = "?"  # Matches no fingerprint, so every read examines the files.


class _StoredEntry(StoredRecord):
    files: str = ""


class _StoredRules(msgspec.Struct):
    latest: int | None
    best: int
    metric: str
    maximize: bool
    every: int | None


class Status(msgspec.Struct):
    """A manager's own comment. Earlier releases did not write the fields with defaults."""

    name: str
    held: set[str]
    preserved: set[str]
    last_preserved: FiniteFloat  # The file has only one `last_preserved_timestamp`.
    rules: Any = None  # Checked apart, since malformed rules must not void the other fields.
    log: Log | None = None

    def retention(self) -> Retention | None:
        """The stored rules, or None if any is missing or has the wrong type."""
        try:
            return Retention(**msgspec.structs.asdict(msgspec.convert(self.rules, _StoredRules)))
        except msgspec.ValidationError:
            return None


class Known(NamedTuple):
    """What a comment says of a checkpoint."""

    record: Record
    files: str  # The fingerprint with which it was complete, or expired. Empty if unknown.


@dataclasses.dataclass
class Comments:
    """A state file's comments, as one manager reads them."""

    kept: dict[str, Known] = dataclasses.field(default_factory=dict)  # Of all managers, by name.
    expired: dict[str, Known] = dataclasses.field(default_factory=dict)
    status: Status | None = None  # None if another program has replaced the file.
    of_others: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def parse(cls, lines: Sequence[str], manager: str, is_own: re.Pattern[str]) -> Comments:
        """Reads Shardwright's comments, and warns of each that is malformed."""
        found = cls()
        for line in lines:
            kind, _, text = line.partition(" ")
            if kind in (_RECORD, _EXPIRED) and (entry := parse_json(text, _StoredEntry)):
                known = found.kept if kind == _RECORD else found.expired
                known[entry.name] = Known(Record.of(entry), entry.files)
                if not is_own.fullmatch(entry.name):
                    found.of_others.append(line)
            elif kind == _MANAGER and (status := parse_json(text, Status)):
                if status.name == manager:
                    found.status = status
                else:
                    found.of_others.append(line)
        return found

    def describes(self, record: Record) -> bool:
        """Whether the comment on a record's name is about the same save."""
        return record.name in self.kept and self.kept[record.name].record.key == record.key

    def rewritten(self, manager: str, catalog: Catalog) -> list[str]:
        """All comments to write, with those of `manager` replaced by its catalog."""
        lines = list(self.of_others)
        for entry in catalog.entries:
            files = entry.files if entry.expired or entry.health is Health.INTACT else _UNCHECKED
            kind = _EXPIRED if entry.expired else _RECORD
            lines.append(f"{kind} {entry.record.to_json(files=files)}")
        rules = catalog.rules or Retention()
        status = Status(
            manager,
            {entry.record.name for entry in catalog.entries if entry.held and entry.is_listed},
            {entry.record.name for entry in catalog.entries if entry.preserved},
            catalog.last_preserved,
            {name: getattr(rules, name) for name in _StoredRules.__struct_fields__}
            | {"maximize": bool(rules.maximize)},
            catalog.log,
        )
        return [*lines, f"{_MANAGER} {json.dumps(msgspec.structs.asdict(status), default=sorted)}"]
