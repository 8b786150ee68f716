"""What a folder holds at one moment, as plain data that any thread may read."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from checkpoint_io.manager.records import Entry, Record


@dataclasses.dataclass(frozen=True)
class View:
    """The checkpoints that one manager can restore. A name is a path from the folder."""

    listed: Sequence[str] = ()  # Oldest first.
    candidates: Sequence[str] = ()  # In the order in which a restore tries them.
    records: Sequence[Record] = ()  # Oldest first.
    trouble: str = ""  # What is wrong with the state file.
    # The prefix of each checkpoint that only the mirror has. Such candidates are prefixes too.
    elsewhere: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(
        cls, records: Sequence[Record], listed: Sequence[str], latest: str, trouble: str
    ) -> View:
        """Builds a view. `latest` is the state file's choice, or empty if it does not apply."""
        names = [record.name for record in records]
        if trouble and not listed:
            listed = names
        latest = latest or next(reversed(listed or names), "")
        # What is newer than the chosen one was passed over, perhaps on purpose, so it comes last.
        cut = names.index(latest) if latest in names else len(names)
        candidates = [latest, *names[:cut][::-1], *names[cut + 1 :]] if latest else []
        return cls(listed, candidates, records, trouble)


@dataclasses.dataclass(frozen=True)
class Contents:
    """A manager's own checkpoints in one folder, as they were at one moment."""

    entries: Sequence[Entry] = ()  # Oldest first.
    lost: frozenset[str] = frozenset()  # Checkpoints whose index or data files are gone.
    last_preserved: float = 0
    view: View = View()

    @property
    def head(self) -> Record | None:
        """The record of the latest checkpoint."""
        return self.entries[-1 - len(self.passed_over)].record if self.entries else None

    @property
    def passed_over(self) -> set[str]:
        """The checkpoints that are newer than the one that the state file names as the latest."""
        names = [entry.record.name for entry in self.entries]
        latest = next(iter(self.view.candidates), "")
        return set(names[names.index(latest) + 1 :]) if latest in names else set()

    @property
    def runs(self) -> set[str]:
        """The ids of the runs that the checkpoints are from."""
        return {entry.record.origin[1] for entry in self.entries}
