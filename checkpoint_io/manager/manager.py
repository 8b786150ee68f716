"""Numbered saves into one folder, with retention and a restore that falls back."""

from __future__ import annotations

import dataclasses
import os
import time
from collections.abc import Callable, Mapping
from typing import Protocol

from absl import logging

from checkpoint_io.cluster.team import Team
from checkpoint_io.errors import CheckpointError, CorruptCheckpointError, Fault, MismatchError
from checkpoint_io.manager.catalog import Catalog, View
from checkpoint_io.manager.records import Record
from checkpoint_io.manager.retention import Retention
from checkpoint_io.runtime import background
from checkpoint_io.storage import damage_notes, scheme_of, spelled
from checkpoint_io.storage.base import Folders
from sharding_policies.errors import printable

# Starts the next exchange among the workers that share a state. Any thread may call it.
Teams = Callable[[], Team]


class State(Protocol):
    """All that a manager knows of a framework."""

    in_background: bool
    durable: bool

    def capture(self, prefix: str) -> Callable[[str], None]:
        """Takes the present values. The result commits them, with a record, from any thread."""

    def saved(self, prefix: str) -> None:
        """Follows the commit and the listing."""

    def restore(self, prefix: str) -> object:
        """Takes the values of a checkpoint. Damage raises a `CorruptCheckpointError`."""

    def teams(self) -> Teams:
        """The workers that save and restore along with this one."""


class Manager:
    """Keeps the folder at `folder`, which the user knows as `directory`."""

    def __init__(
        self, files: Folders, folder: str, directory: str, name: str, retention: Retention
    ) -> None:
        background.wait()
        self.retention = retention
        self.catalog = Catalog(files, folder, name)
        self._files, self._folder, self._directory = files, folder, directory
        self._damaged: set[str] = set()
        if (view := self.catalog.view).trouble:
            logging.warning(
                "The state file of %s %s. The %d checkpoints there will be kept.",
                *(printable(directory), view.trouble, len(view.candidates)),
            )

    def path(self, name: str) -> str:
        """A checkpoint's prefix, below the folder as the user wrote it if that leads there."""
        folder = spelled(self._directory, self._folder)
        return name if scheme_of(name) else os.path.join(folder, name)

    @property
    def checkpoints(self) -> list[str]:
        """The prefixes that the retention rules keep, oldest first."""
        return [self.path(name) for name in self.catalog.view.listed if name not in self._damaged]

    @property
    def latest(self) -> str | None:
        """The prefix that a restore would try first."""
        names = (name for name in self.catalog.view.candidates if name not in self._damaged)
        return next(map(self.path, names), None)

    @property
    def records(self) -> list[Record]:
        """Those of the checkpoints that are not known to be damaged, oldest first."""
        return [record for record in self.catalog.view.records if record.name not in self._damaged]

    @property
    def best(self) -> Record | None:
        """The record with the best metric."""
        return next(iter(self.retention.ranked(self.records)), None)

    def rank_by(self, metric: str | None = None, maximize: bool | None = None) -> None:
        """Sets the ranking. What is None follows the newest checkpoint that has a score."""
        scored = [r for r in self.records if r.metrics and metric in (None, r.metric)]
        last = scored[-1] if scored else self.retention
        self.retention = dataclasses.replace(
            self.retention,
            metric=metric or last.metric,
            maximize=last.maximize if maximize is None else maximize,
        )

    def save(
        self,
        state: State,
        number: int,
        step: int,
        metrics: Mapping[str, float],
        is_finite: Callable[[], bool] = lambda: True,
    ) -> str:
        """Saves, then deletes what has expired. Returns the prefix.

        `is_finite` is asked on the thread that writes, before it does.
        """
        name, retention, now = self.catalog.name_for(number), self.retention, time.time()
        record = Record(name, now, step, metrics, retention.metric, retention.maximize)
        prefix = self.path(name)

        def prepare() -> Callable[[], None]:
            teams, write = state.teams(), state.capture(prefix)

            def finish() -> None:
                self.catalog.refresh(check_headers=False)
                placed = dataclasses.replace(
                    record, order=self.catalog.next_order(), finite=is_finite()
                )
                write(dataclasses.replace(placed, name=os.path.basename(name)).to_json())
                self._damaged.discard(name)
                damaged = set(self._damaged)
                self._as_leader(
                    teams(), lambda: self.catalog.add(placed, retention, damaged, state.durable)
                )
                state.saved(self.path(name))

            return finish

        background.save(prepare, prefix, state.in_background)
        return prefix

    def restore(self, state: State) -> str | None:
        """Restores the newest whole checkpoint, and returns its prefix. None if there is none."""
        background.wait()
        teams, failures = state.teams(), dict[str, str]()
        while True:
            # Each time anew, since a trainer may be retiring checkpoints as we try them.
            self._as_leader(teams(), self.catalog.refresh)
            name = next((n for n in self.catalog.view.candidates if n not in failures), None)
            if name is None:
                break
            path = self.path(name)
            if not (failure := _damage_met_by_any(teams(), state, path)):
                self._damaged.discard(name)
                if failures:
                    logging.warning("RESUMING FROM %s INSTEAD.", printable(path))
                return path
            logging.warning("SKIPPING THE DAMAGED CHECKPOINT %s: %s", printable(path), failure)
            self._damaged.add(name)
            # The checkpoint that we go back to may share the file, in a part that it does not read.
            damage_notes.leave(
                self._files, name if scheme_of(name) else os.path.join(self._folder, name)
            )
            failures[name] = f"\n  {failure}"
        if failures or self.catalog.view.trouble:
            causes = "".join(failures.values()) or f" Its state file {self.catalog.view.trouble}."
            raise CorruptCheckpointError(
                f"No checkpoint in {printable(self._directory)} is whole. To start afresh, use "
                f"another folder.{causes}"
            )
        return None

    def _as_leader(self, team: Team, action: Callable[[], None]) -> None:
        """Has the leader act on the folder, and gives every worker the view that it then has."""
        with team.telling():
            if team.leads:
                action()
        if team.size > 1:
            view = team.exchange(dataclasses.asdict(self.catalog.view) if team.leads else {})[0]
            view["records"] = [Record(**fields) for fields in view["records"]]
            self.catalog.view = View(**view)


def _damage_met_by_any(team: Team, state: State, path: str) -> str:
    """Restores, and says why if files are damaged or gone. All workers go back if one has to."""
    damage = ""
    with team.telling(), team.busy():
        try:
            state.restore(path)
        except CheckpointError as error:
            is_gone = error._fault is Fault.MISSING and not isinstance(error, MismatchError)
            if not is_gone and not isinstance(error, CorruptCheckpointError):
                raise
            damage = str(error)
    return next(filter(None, (own["damage"] for own in team.exchange({"damage": damage}))), "")
