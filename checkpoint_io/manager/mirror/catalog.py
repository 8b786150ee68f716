"""The catalog of a mirror, whose checkpoints arrive late, with gaps and in any order."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping

from checkpoint_io.manager.catalog import Catalog
from checkpoint_io.manager.mirror import history
from checkpoint_io.manager.records import Entry
from checkpoint_io.manager.retention import Retention
from checkpoint_io.manager.views import Contents
from sharding_policies.errors import listing


class MirrorCatalog(Catalog):
    """A mirror's catalog. The rules apply to its own list, so it keeps a best that only it has."""

    def receive(self, entry: Entry, local: Contents, rules: Retention, damaged: set[str]) -> None:
        """Lists the committed copy of one of the `local` checkpoints, and retires others."""

        def insert() -> None:
            self._keep_other_runs(local)
            self._warn_if_best_is_lost(entry.record, rules)
            name = entry.record.name
            preserved = name in self._own and self._own[name].preserved
            others = [each for each in self.contents.entries if each.record.name != name]
            others = [self._own[each.record.name] for each in others]
            own = {}
            for ours, theirs in history.merge(local.entries, others):
                if ours is not None and ours.record.name == name:
                    own[name] = self._entry_for_copy(ours, preserved)
                elif theirs is not None:
                    own[theirs.record.name] = _updated(theirs, ours)
            self._own = own
            self._update_last_preserved(local)

        self._revise(entry.record, insert, rules, damaged, durable=True)

    def _entry_for_copy(self, entry: Entry, preserved: bool) -> Entry:
        stamp = entry.record.time if entry.stamp is None else entry.stamp
        # A listed time that is not after the last preserved one would mean "never delete".
        floor = math.nextafter(self._last_preserved or 0, math.inf)
        if not any(each.is_listed for each in self._own.values()):
            self._last_preserved = floor = min(floor, stamp - 1)
        return Entry(entry.record, max(stamp, floor), entry.held, entry.preserved or preserved)

    def _update_last_preserved(self, local: Contents) -> None:
        """Counts `keep_checkpoint_every_n_hours` from the last preserved in either place."""
        if any(entry.preserved for entry in local.entries):
            stamps = [e.stamp for e in self._own.values() if e.stamp is not None and not e.held]
            floor = min([local.last_preserved, *(math.nextafter(s, 0) for s in stamps)])
            self._last_preserved = max(self._last_preserved or 0, floor)

    def _keep_other_runs(self, local: Contents) -> None:
        """Preserves other runs' checkpoints, since not restoring from here may be a mistake."""
        ours = local.runs
        theirs = [e for e in self._own.values() if e.is_listed and not e.preserved]
        listed = [e.record for e in self.contents.entries if e.is_listed]
        if listed and listed[-1].origin[1] not in ours:
            names = [e.record.name for e in theirs if e.record.origin[1] not in ours]
            for name in names:
                self._own[name] = dataclasses.replace(self._own[name], preserved=True)
            self._warn(
                f"This run was not restored from its mirror {self._folder} by a manager. What is "
                f"there is kept until you delete it: {listing(names)}."
            )

    def _find_own(
        self, present: set[str], listed: Mapping[str, float], latest: str, floor: float, check: bool
    ) -> None:
        """Also unlists a name whose checkpoint a copy has replaced, until `receive` lists it."""
        super()._find_own(present, listed, latest, floor, check)
        for name, entry in self._own.items():
            if not entry.record.is_same_save(self._comments.records.get(name, entry.record)):
                self._own[name] = dataclasses.replace(entry, stamp=None)

    def _oldest_first(self, own: list[Entry]) -> list[Entry]:
        """Sorts as `history.merge` does, since the records' numbers alone give no order here."""
        unlisted = [entry for entry in own if not entry.is_listed]
        unlisted.sort(key=lambda entry: (entry.record.origin[0], entry.record.order))
        saves = history.merge([entry for entry in own if entry.is_listed], unlisted)
        return [entry for save in saves for entry in save if entry]


def _updated(mirrored: Entry, local: Entry | None) -> Entry:
    """The mirror's entry, with the local entry's current metrics and preservation."""
    if local is None:
        return mirrored
    preserved = mirrored.preserved or local.preserved
    return dataclasses.replace(mirrored, record=local.record, preserved=preserved)
