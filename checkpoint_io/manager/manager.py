"""Numbered saves into one folder, with retention and a restore that falls back."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import time
from collections.abc import Callable, Mapping

from checkpoint_io.cluster.team import Team
from checkpoint_io.errors import CheckpointError, CorruptCheckpointError, Fault, MismatchError
from checkpoint_io.manager.catalog import Catalog
from checkpoint_io.manager.mirror import history, throttle
from checkpoint_io.manager.mirror.mirror import Mirror
from checkpoint_io.manager.mirror.mirror_only import MirrorOnly
from checkpoint_io.manager.records import Record
from checkpoint_io.manager.retention import Retention
from checkpoint_io.manager.views import View
from checkpoint_io.options import CheckpointOptions, settings_of
from checkpoint_io.runtime import background
from checkpoint_io.runtime.tasks import shielded
from checkpoint_io.save.job import prepare as prepare_save
from checkpoint_io.save.job import run_write_callbacks
from checkpoint_io.save.running import run_save
from checkpoint_io.save.state import Savable, Teams
from checkpoint_io.storage import Location, PathLike, as_given, damage_notes, locate, scheme_of
from checkpoint_io.storage.base import Folders, Storage
from sharding_policies import log


class Manager:
    """Keeps the checkpoints of one name in a folder, and perhaps a mirror of them.

    `files` are the file operations for a folder that only a framework can reach.

    Attributes:
        is_leader: Whether this process writes to the folder. Each save and restore finds out anew.
    """

    def __init__(
        self,
        directory: str,
        name: str,
        retention: Retention,
        options: CheckpointOptions,
        *,
        mirror: PathLike | None = None,
        in_cluster: bool = False,
        files: Folders | None = None,
    ) -> None:
        background.wait()
        folder = directory
        if files is None:
            location = locate(directory or ".", options.storage_options)
            files, folder = location.storage, location.path
        self.directory, self.name, self.retention = directory, name, retention
        self.catalog = Catalog(files, folder, name)
        # Until a save or restore has shown who leads a cluster, nobody copies to the mirror.
        self.is_leader = mirror is None or not in_cluster
        self._files, self._folder = files, folder
        self._damaged: set[str] = set()
        self._told: View | None = None  # The leader's view, on the other workers.
        self._is_afresh = False  # Whether the next save is the first of a fresh start.
        self._heeds_note = mirror is None  # Until it has been looked at once.
        self._mirror = None
        if mirror is not None:
            if not isinstance(files, Storage):
                raise ValueError(f"{directory!r} cannot have a mirror.")
            local = Location(files, folder)
            self._mirror = Mirror(mirror, local, self.catalog, name, settings_of(options))
        if (view := self.catalog.view).trouble:
            log.warning(
                "The state file of %s %s. The %d checkpoints there will be kept.",
                *(directory, view.trouble, len(view.candidates)),
            )

    def prefix_for(self, number: int) -> str:
        """Where the save with this number goes."""
        return self._spell(self.catalog.name_for(number))

    def path(self, name: str) -> str:
        """The prefix to read a checkpoint from, which is in the mirror if only that has it."""
        return self._hand_out(self._view().elsewhere.get(name, name))

    def _hand_out(self, name: str) -> str:
        """A prefix that the caller may restore without us."""
        if self._mirror:
            self._mirror.expect_restore()
        return self._spell(name)

    def _spell(self, name: str) -> str:
        """A prefix, below the folder as the user wrote it if that leads there."""
        if self._mirror and self._mirror.name_of(name) is not None:
            return self._mirror.spell(name)
        folder = as_given(self.directory, self._folder)
        return name if scheme_of(name) else os.path.join(folder, name)

    def _unsound(self) -> set[str]:
        return self._damaged | (self._mirror.damaged() if self._mirror else set())

    def _view(self) -> View:
        """All checkpoints, as last seen."""
        if self._told is None and self._mirror:
            return self._mirror.view(self._unsound(), self.retention)
        return self._told or self.catalog.view

    def _sound_view(self, look: bool = True) -> View:
        """Those that are not known to be damaged. It looks at a mirror that is still unknown."""
        if look and self._told is None and self._mirror and self._mirror.is_unknown:
            self._mirror.look()
        view, damaged = self._view(), self._unsound()
        return View(
            [p for name in view.listed if (p := view.elsewhere.get(name, name)) not in damaged],
            [name for name in view.candidates if name not in damaged],
            [r for r in view.records if view.elsewhere.get(r.name, r.name) not in damaged],
            elsewhere=view.elsewhere,
        )

    @property
    def checkpoints(self) -> list[str]:
        """The prefixes that the retention rules keep, oldest first."""
        return [self._hand_out(name) for name in self._sound_view().listed]

    @property
    def latest(self) -> str | None:
        """The prefix that a restore would try first."""
        return next(map(self._hand_out, self._sound_view().candidates), None)

    @property
    def latest_record(self) -> Record | None:
        """The record of that checkpoint."""
        view = self._sound_view()
        first = view.candidates[:1]
        return next((r for r in view.records if view.elsewhere.get(r.name, r.name) in first), None)

    @property
    def records(self) -> list[Record]:
        """Those of the checkpoints that are not known to be damaged, oldest first."""
        return list(self._sound_view().records)

    @property
    def best(self) -> Record | None:
        """The record with the best metric. The first call warns if a mirror has a better one."""
        if self._heeds_note:
            self._heeds_note, note = False, self.mirror_only()
            if better := note.among_best(self.records, self.retention):
                log.warning("%s", note.error_for(better, "Pass mirror= to count it."))
        return next(iter(self.retention.ranked(self.records)), None)

    def mirror_only(self) -> MirrorOnly:
        """What the folder says that it lacks, for a reader that has not been given the mirror."""
        if not isinstance(self._files, Storage):
            return MirrorOnly()
        local = Location(self._files, self._folder)
        return MirrorOnly.read(local, self.name, self.catalog.contents)

    def rank_by(self, metric: str | None = None, maximize: bool | None = None) -> None:
        """Sets the ranking. What is None follows the newest checkpoint that has a score."""
        try:
            records = self._sound_view(look=metric is None or maximize is None).records
        except CheckpointError as error:  # A restore raises it, but a fresh start need not.
            log.info("Ranking by the local checkpoints alone: %s", error)
            records = self._sound_view(look=False).records
        scored = [r for r in records if r.metrics and metric in (None, r.metric)]
        last = scored[-1] if scored else self.retention
        self.retention = dataclasses.replace(
            self.retention,
            metric=metric or last.metric,
            maximize=last.maximize if maximize is None else maximize,
        )

    def start_afresh(self) -> None:
        """Begins anew without a restore. The present checkpoints stop counting as the best."""
        self.catalog.forget_metrics()
        self._told, self._is_afresh, self._heeds_note = None, True, False
        if self._mirror:
            self._mirror.start_afresh()

    def save(
        self,
        state: Savable,
        options: CheckpointOptions,
        number: int,
        step: int,
        metrics: Mapping[str, float],
        is_finite: Callable[[], bool] = lambda: True,
        stock_write: Callable[[], object] | None = None,
    ) -> str:
        """Saves, then deletes what has expired. Returns the prefix.

        `is_finite` is asked on the thread that writes, before it does. Where the engine cannot
        run, `stock_write` has TensorFlow's own ops write the files at `prefix_for(number)`.
        """
        name, retention, now = self.catalog.name_for(number), self.retention, time.time()
        record = Record(name, now, step, metrics, retention.metric, retention.maximize)
        prefix = self.prefix_for(number)

        def prepare() -> Callable[[], None]:
            if self._mirror:
                self.catalog.claim(name)
            teams, job = state.teams(options.cluster_timeout), None
            if stock_write is None:
                job = prepare_save(state, prefix, options, teams())
            else:
                stock_write()

            def finish() -> None:
                self.catalog.refresh(check_headers=False)
                placed = dataclasses.replace(self._placed(record), finite=is_finite())
                try:
                    if job is not None:
                        stored = dataclasses.replace(placed, name=os.path.basename(name))
                        run_save(job, stored.to_json())
                except BaseException:
                    if self.is_leader:
                        self.catalog.expect(placed)  # It may have been committed all the same.
                    raise
                self._damaged.discard(name)
                self._is_afresh = False
                self._as_leader(teams(), lambda: self._list(placed, retention, options.durable))
                run_write_callbacks(options, self.prefix_for(number))

            return finish

        with throttle.saving():
            background.save(prepare, prefix, options.enable_async)
        return prefix

    def _placed(self, record: Record) -> Record:
        """Puts a new save after all that the folder has, and all that it follows in the mirror."""
        contents = self.catalog.contents
        last, known = contents.head, [entry.record for entry in contents.entries]
        # A save by TensorFlow's own ops is in the folder already, and is no forerunner of itself.
        if last and last.name == record.name and not last.time:
            known.remove(last)
            last = known[-1] if known else None
        record = (self._mirror.place if self._mirror else history.following)(record, last, known)
        return dataclasses.replace(record, since=record.order) if self._is_afresh else record

    @shielded
    def _list(self, record: Record, retention: Retention, durable: bool) -> None:
        self.catalog.add(record, retention, self._unsound() - {record.name}, durable)
        if self._mirror:
            self._mirror.offer(retention, self._damaged, has_saved=True)

    def restore(
        self, load: Callable[[str], object], teams: Teams, name: str | None = None
    ) -> str | None:
        """Calls `load` with each prefix, newest first, until it meets no damage on any worker.

        Returns that prefix, or None if there is no checkpoint. With a `name`, only the copies of
        that checkpoint are tried.
        """
        background.wait()
        failures: dict[str, str] = {}
        while True:
            # Each time anew, since a trainer may be retiring checkpoints as we try them.
            self._as_leader(teams(), self._look, is_slow=True)
            view = self._view()
            untried = (n for n in view.candidates if n not in failures)
            found = next((n for n in untried if name in (None, n, self._in_mirror(n))), None)
            if found is None:
                break
            path = self._spell(found)
            if not (failure := _damage_met_by_any(teams(), load, path)):
                self._damaged.discard(found)
                if failures:
                    log.warning("RESUMING FROM %s INSTEAD.", path)
                self._join()
                return path
            log.warning("SKIPPING THE DAMAGED CHECKPOINT %s: %s", path, failure)
            self._note_damage(found)
            failures[found] = f"  {failure}"
        if failures and name is not None:
            raise CorruptCheckpointError([f"{self._spell(name)} is not whole.", *failures.values()])
        if failures or (view.trouble and name is None):
            causes = failures.values() or [f"  Its state file {view.trouble}."]
            where = self.directory + " or its mirror" * bool(self._mirror)
            raise CorruptCheckpointError(
                [
                    f"No checkpoint in {where} is whole. To start afresh, use another folder.",
                    *causes,
                ]
            )
        if name is None:
            self._join()
        return None

    def _join(self) -> None:
        """After a restore, the run is the mirror's, which catches up with what a kill left out."""
        if self._mirror and self.is_leader:
            self._mirror.join(self.retention, self._damaged)
            self._mirror.offer(self.retention, self._damaged)

    def _look(self) -> None:
        self.catalog.refresh()
        if self._mirror:
            self._mirror.look()

    def _in_mirror(self, candidate: str) -> str | None:
        return self._mirror.name_of(candidate) if self._mirror else None

    def _note_damage(self, found: str) -> None:
        files: Folders = self._files
        if self._mirror and (name := self._mirror.name_of(found)) is not None:
            self._mirror.found_damaged(name)
            files = self._mirror.location.storage
        else:
            self._damaged.add(found)
        # The checkpoint that we go back to may share the file, in a part that it does not read.
        damage_notes.record(files, found if scheme_of(found) else os.path.join(self._folder, found))

    def sync(self, teams: Teams | None = None) -> None:
        """Waits for the background save and the mirror, and raises the failure of either.

        In a cluster only the leader waits for the mirror, unless all workers pass their `teams`.
        """
        background.wait(raise_all=True)
        if (mirror := self._mirror) is None:
            return

        def catch_up() -> None:
            mirror.wait(mirror.offer(self.retention, self._damaged))

        if teams is not None:
            self._as_leader(teams(), catch_up, is_slow=True)
        elif self.is_leader:
            catch_up()

    def _as_leader(self, team: Team, action: Callable[[], None], is_slow: bool = False) -> None:
        """Has the leader act on the folder, and gives every worker the view that it then has."""
        self.is_leader = team.is_leader
        with team.reporting_failures():
            if team.is_leader:
                self._told = None
                with team.sending_heartbeats() if is_slow else contextlib.nullcontext():
                    action()
        if team.size > 1:
            view = team.exchange(dataclasses.asdict(self._view()) if team.is_leader else {})[0]
            view["records"] = [Record(**fields) for fields in view["records"]]
            self._told = None if team.is_leader else View(**view)


def _damage_met_by_any(team: Team, load: Callable[[str], object], path: str) -> str:
    """Restores, and says why if files are damaged or gone. All workers go back if one has to."""
    damage = ""
    with team.reporting_failures(), team.sending_heartbeats():
        try:
            load(path)
        except CheckpointError as error:
            is_gone = error._fault is Fault.MISSING and not isinstance(error, MismatchError)
            if not is_gone and not isinstance(error, CorruptCheckpointError):
                raise
            damage = str(error)
    return next(filter(None, (own["damage"] for own in team.exchange({"damage": damage}))), "")
