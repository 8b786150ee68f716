"""A mirror as its manager sees it."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Collection, Sequence

from checkpoint_io.errors import CheckpointError, Fault
from checkpoint_io.manager.catalog import Catalog
from checkpoint_io.manager.mirror import history
from checkpoint_io.manager.mirror.copying import Copier, Goal, strangers
from checkpoint_io.manager.mirror.replicator import Courier, Step
from checkpoint_io.manager.records import Record
from checkpoint_io.manager.retention import Retention
from checkpoint_io.manager.views import Contents, View
from checkpoint_io.runtime.settings import Settings
from checkpoint_io.storage import Location, PathLike, as_given, can_save, locate, scheme_of
from sharding_policies.errors import printable


class Mirror:
    """Only `look` and `wait` ever wait for the mirror."""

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
        self._courier = Courier(self, self.location.path.rstrip("/"))
        self._seen: Contents | None = None  # At the caller's last look.
        self._is_joined = False  # Whether our saves go on from what was seen.
        self._is_named = False  # Whether the caller has been given a prefix to restore by itself.
        self._rules: Retention | None = None  # Those of our last save.
        self._offered: Record | None = None  # That save.

    def look(self) -> None:
        """Reads the mirror, and raises unless that tells which checkpoint is the newest."""
        try:
            self._seen = self._copier.look().contents
        except CheckpointError as error:
            if self._rules and self._is_joined:  # We have made the newest checkpoint ourselves.
                self._courier.warn("look", f"Going by what the mirror had before. {error}")
                return
            problem = (
                f"Cannot tell which checkpoint is the newest without the mirror. {error} "
                f"To go by {self._local.path} alone, leave out the mirror."
            )
            # Not MISSING, which callers take to mean that there is no checkpoint.
            fault = Fault.OTHER if error._fault is Fault.MISSING else error._fault
            raise CheckpointError(problem, fault) from error
        if history.are_strangers(*history.to_restore_from(self._catalog.contents, self._seen)):
            raise CheckpointError(strangers(self._local.path, self.location.path), Fault.BAD_PATH)

    def join(self, rules: Retention, damaged: Collection[str]) -> None:
        """Has the next save follow all that the last look found. Only a restore earns that."""
        self._is_joined = True
        self._copier.note(Goal(self._catalog.contents, rules, frozenset(damaged), False))

    def expect_restore(self) -> None:
        """Notes that the caller has asked for a prefix, and so may go on from what was seen."""
        self._is_named = True

    def start_afresh(self) -> None:
        """Takes the mirror over like a folder of our own, whatever run it holds."""
        try:
            catalog = self._copier.look()
            catalog.forget_metrics()
        except CheckpointError as error:
            self._courier.warn("look", f"Starting without a look at the mirror. {error}")
            self._seen = Contents()
        else:
            self._seen, self._is_joined = catalog.contents, True

    @property
    def is_unknown(self) -> bool:
        """Whether the mirror may hold something newer than all that the caller knows of."""
        return self._seen is None and self._rules is None

    def view(self, damaged: Collection[str], rules: Retention) -> View:
        """Both places, as far as the mirror is known."""
        if (there := self._copier.catalog) is None:
            return self._catalog.view
        local, theirs = history.to_restore_from(self._catalog.contents, there.contents)
        if history.are_strangers(local, theirs):
            return local.view
        view = history.joint_view(local, theirs, self.location.path, damaged, rules)
        if self._rules and not self._is_joined and view.candidates[:1] != local.view.candidates[:1]:
            return local.view  # A mirror that is ahead does not hide the save that we just made.
        return view

    def spell(self, prefix: str) -> str:
        """A prefix in the mirror, below the mirror as the user wrote it if that leads there."""
        name = self.name_of(prefix)
        folder = as_given(self._given, self.location.path)
        return prefix if name is None else os.path.join(folder, name)

    def name_of(self, prefix: str) -> str | None:
        """The name of a checkpoint, if the prefix is in the mirror."""
        start = os.path.join(self.location.path, "")
        return prefix.removeprefix(start) if prefix.startswith(start) else None

    def found_damaged(self, name: str) -> None:
        """Keeps one of the mirror's checkpoints from displacing others, or being reused."""
        self._copier.mount.require()  # Or its files would only seem to be gone.
        self._copier.damaged_there.add(name)

    def damaged(self) -> set[str]:
        """The prefixes in the mirror, and the local names, that are known to be damaged."""
        there = {os.path.join(self.location.path, n) for n in list(self._copier.damaged_there)}
        records = (entry.record for entry in self._catalog.contents.entries)
        return there | {r.name for r in records if r.identity in self._copier.unsound}

    def place(self, record: Record, last: Record | None, known: Sequence[Record]) -> Record:
        """Puts a new save after the `known` local ones, and those here that it goes on from.

        A caller that has only asked for the latest checkpoint may have restored it by itself. Its
        first save shows that by its step.
        """
        if last is None and self._offered:  # The folder has been emptied under us.
            last, known = self._offered, [self._offered]
        if self._seen and (theirs := self._seen.head):
            is_stranger = history.are_strangers(self._catalog.contents, self._seen)
            may_have_restored = self._is_named and not (self._rules or is_stranger)
            if may_have_restored and (record.step or 0) >= (theirs.step or 0):
                self._is_joined = True
            if self._is_joined:
                seen = (entry.record for entry in self._seen.entries)
                known = [*known, *(dataclasses.replace(r, resumes=r.resumes + 1) for r in seen)]
                is_ahead = last and history.is_after(last, theirs)
                last = last if is_ahead and not is_stranger else theirs
        return history.following(record, last, known)

    def offer(self, rules: Retention, damaged: Collection[str], has_saved: bool = False) -> int:
        """Starts to bring the mirror up to the local folder. Returns a ticket to `wait` for."""

        def plan() -> Step:
            local, applied = self._catalog.contents, rules if has_saved else self._rules
            self._rules = applied
            if applied is None:  # Until we save, the rules of the folder's last save stand.
                noted = self._catalog.noted_rules() or rules
                applied = dataclasses.replace(noted, hours=rules.hours)
            if has_saved and self._offered and self._offered.identity != self._copier.began:
                self._courier.warn(
                    "slow",
                    f"The mirror {self.location.path} is not keeping up with the saves, so it "
                    "skips checkpoints that are not kept for good.",
                )
            self._offered = local.head if has_saved else self._offered
            goal = Goal(local, applied, frozenset(damaged), self._rules is not None)
            return functools.partial(self._copier.step, goal)

        return self._courier.request(plan)

    def wait(self, ticket: int) -> None:
        """Waits for an offer, and raises if the mirror could not take it."""
        try:
            self._courier.wait(ticket)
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
