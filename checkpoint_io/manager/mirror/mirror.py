"""A mirror as its manager sees it."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Collection, Sequence

from checkpoint_io.errors import CheckpointError, Fault
from checkpoint_io.manager.catalog import Catalog
from checkpoint_io.manager.mirror import history
from checkpoint_io.manager.mirror.copying import Copier, Goal, unrelated_runs_message
from checkpoint_io.manager.mirror.replicator import Replicator, Step
from checkpoint_io.manager.records import Record
from checkpoint_io.manager.retention import Retention
from checkpoint_io.manager.views import Contents, View
from checkpoint_io.runtime.settings import Settings
from checkpoint_io.storage import Location, PathLike, as_given, can_save, locate, scheme_of
from sharding_policies.errors import printable


class Mirror:
    """Merges a mirror's checkpoints into a manager's view, and requests copies to the mirror.

    Saves never wait for the mirror. A save follows the mirror's saves only after a restore or a
    fresh start, so that a new run cannot displace another by mistake. The manager serializes
    its calls, so there is no lock.
    """

    def __init__(
        self, given: PathLike, local: Location, catalog: Catalog, name: str, settings: Settings
    ) -> None:
        self._given, self._local, self._catalog = os.fsdecode(given), local, catalog
        self.location = locate(self._given, settings.storage_options)
        if not (can_save(self.location.path) and can_save(local.path)):
            both = f"{local.path} and its mirror {self.location.path}"
            raise ValueError(printable(f"Of {both}, one can only be read."))
        _require_separate(local, self.location, name)
        self._copier = Copier(local, catalog, self.location, name, settings)
        self._replicator = Replicator(self, self.location.path.rstrip("/"))
        self._seen: Contents | None = None  # The mirror as the caller last read it.
        self._continues_run = False  # Whether new saves follow those in `_seen`.
        self._gave_prefix = False  # Whether the caller has a prefix to restore by itself.
        self._rules: Retention | None = None  # The rules of the last save. None before the first.
        self._last_saved: Record | None = None

    def refresh(self) -> None:
        """Reads the mirror. Raises if it cannot be decided which checkpoint is the newest."""
        try:
            self._seen = self._copier.refresh().contents
        except CheckpointError as error:
            if self._rules and self._continues_run:  # The newest checkpoint is our own.
                self._replicator.warn("read", f"Using the mirror's last known state. {error}")
                return
            problem = (
                f"Cannot tell which checkpoint is the newest without the mirror. {error} "
                f"To go by {self._local.path} alone, leave out the mirror."
            )
            # Not MISSING, which callers take to mean that there is no checkpoint.
            fault = Fault.OTHER if error._fault is Fault.MISSING else error._fault
            raise CheckpointError(problem, fault) from error
        if history.are_unrelated(*history.to_restore_from(self._catalog.contents, self._seen)):
            problem = unrelated_runs_message(self._local.path, self.location.path)
            raise CheckpointError(problem, Fault.BAD_PATH)

    def continue_run(self, rules: Retention, damaged: Collection[str]) -> None:
        """After a restore, orders the next save after all that the last `refresh` found."""
        self._continues_run = True
        self._copier.write_mirror_only(
            Goal(self._catalog.contents, rules, frozenset(damaged), False)
        )

    def expect_restore(self) -> None:
        """Remembers that the caller has a prefix, and so may continue the mirror's run."""
        self._gave_prefix = True

    def start_afresh(self) -> None:
        """Takes the mirror over for a fresh start, whatever run it holds."""
        try:
            catalog = self._copier.refresh()
            catalog.forget_metrics()
        except CheckpointError as error:
            self._replicator.warn("read", f"Starting without reading the mirror. {error}")
            self._seen = Contents()
        else:
            self._seen, self._continues_run = catalog.contents, True

    @property
    def is_unknown(self) -> bool:
        """Whether the mirror may hold something newer than all that the caller knows of."""
        return self._seen is None and self._rules is None

    def view(self, damaged: Collection[str], rules: Retention) -> View:
        """The checkpoints of the folder and of the mirror, as far as the mirror has been read."""
        if (there := self._copier.catalog) is None:
            return self._catalog.view
        local, theirs = history.to_restore_from(self._catalog.contents, there.contents)
        if history.are_unrelated(local, theirs):
            return local.view
        view = history.joint_view(local, theirs, self.location.path, damaged, rules)
        if (
            self._rules
            and not self._continues_run
            and view.candidates[:1] != local.view.candidates[:1]
        ):
            return local.view  # A mirror that is ahead does not hide the save that we just made.
        return view

    def format_prefix(self, prefix: str) -> str:
        """A prefix in the mirror, with the mirror as the user wrote it if that still works."""
        name = self.name_of(prefix)
        folder = as_given(self._given, self.location.path)
        return prefix if name is None else os.path.join(folder, name)

    def name_of(self, prefix: str) -> str | None:
        """The name of a checkpoint, if the prefix is in the mirror."""
        start = os.path.join(self.location.path, "")
        return prefix.removeprefix(start) if prefix.startswith(start) else None

    def mark_damaged(self, name: str) -> None:
        """Keeps one of the mirror's checkpoints from displacing others, or being reused."""
        self._copier.mount.require()  # Or its files would only seem to be gone.
        self._copier.damaged_there.add(name)

    def damaged(self) -> set[str]:
        """The prefixes in the mirror, and the local names, that are known to be damaged."""
        there = {os.path.join(self.location.path, n) for n in list(self._copier.damaged_there)}
        records = (entry.record for entry in self._catalog.contents.entries)
        return there | {r.name for r in records if r.identity in self._copier.damaged_here}

    def with_order(self, record: Record, last: Record | None, known: Sequence[Record]) -> Record:
        """Orders a new save after the `known` local saves, and the mirror's that it continues.

        A caller that has only asked for the latest checkpoint may have restored it by itself. Its
        first save shows that by its step.
        """
        if last is None and self._last_saved:  # The folder has been emptied under us.
            last, known = self._last_saved, [self._last_saved]
        if self._seen and (theirs := self._seen.head):
            is_unrelated = history.are_unrelated(self._catalog.contents, self._seen)
            may_have_restored = self._gave_prefix and not (self._rules or is_unrelated)
            if may_have_restored and (record.step or 0) >= (theirs.step or 0):
                self._continues_run = True
            if self._continues_run:
                seen = (entry.record for entry in self._seen.entries)
                known = [*known, *(dataclasses.replace(r, resumes=r.resumes + 1) for r in seen)]
                is_ahead = last and history.is_after(last, theirs)
                last = last if is_ahead and not is_unrelated else theirs
        return history.with_order(record, last, known)

    def request_update(
        self, rules: Retention, damaged: Collection[str], has_saved: bool = False
    ) -> int:
        """Starts to bring the mirror up to the local folder. Returns a ticket to `wait` for."""

        def plan() -> Step:
            local, applied = self._catalog.contents, rules if has_saved else self._rules
            self._rules = applied
            if applied is None:  # Until we save, the rules of the folder's last save stand.
                stored = self._catalog.stored_rules() or rules
                applied = dataclasses.replace(stored, hours=rules.hours)
            if (
                has_saved
                and self._last_saved
                and self._last_saved.identity != self._copier.newest_begun
            ):
                self._replicator.warn(
                    "slow",
                    f"The mirror {self.location.path} is not keeping up with the saves, so it "
                    "skips checkpoints that are not kept for good.",
                )
            if has_saved:
                self._last_saved = local.head
            goal = Goal(local, applied, frozenset(damaged), self._rules is not None)
            return functools.partial(self._copier.step, goal)

        return self._replicator.request(plan)

    def wait(self, ticket: int) -> None:
        """Waits for a requested update, and raises if it failed."""
        try:
            self._replicator.wait(ticket)
        finally:
            damage, self._copier.unreported = self._copier.unreported, []
        if damage:
            where = self.location.path
            raise CheckpointError(
                f"The mirror {where} lacks a checkpoint. {damage[0]}", Fault.DAMAGED
            )


def _require_separate(local: Location, mirror: Location, name: str) -> None:
    """Refuses a mirror that would vanish along with the folder."""
    folder, second = (os.path.join(p.storage.real_path(p.path), "") for p in (local, mirror))
    if second.startswith(folder):
        raise ValueError(
            printable(f"The mirror {mirror.path} must be outside the folder {local.path}.")
        )
    if scheme_of(name) or os.path.isabs(name) or ".." in name.split(os.sep):
        raise ValueError(f"With a mirror, checkpoints must be inside the folder; {name!r} is not.")
