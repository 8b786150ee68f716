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
    """Keeps the checkpoints of one name in a folder, and optionally in a mirror.

    It has no lock: `restore`, `sync` and each save first wait for the background save, and the
    catalog and the mirror publish immutable views. In a cluster only the leader changes the
    folder, and it sends its view to the other workers. `files` are the file operations for a
    folder that only a framework can reach.

    Attributes:
        is_leader: Whether this process writes to the folder. Each save and restore sets it.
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
        self._leader_view: View | None = None  # Set only on the other workers.
        self._is_fresh_start = False  # Whether the next save is the first of a fresh start.
        self._checks_mirror_only = mirror is None  # Only the first call of `best` does.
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
        """The prefix for the save with this number."""
        return self._format_prefix(self.catalog.name_for(number))

    def path(self, name: str) -> str:
        """The prefix to read a checkpoint from: the local copy, or else the mirror's."""
        return self._prefix_for_caller(self._view().elsewhere.get(name, name))

    def _prefix_for_caller(self, name: str) -> str:
        """Formats a prefix for a caller who may restore it without this manager."""
        if self._mirror:
            self._mirror.expect_restore()
        return self._format_prefix(name)

    def _format_prefix(self, name: str) -> str:
        """The prefix of a checkpoint, with the folder as the user wrote it if that still works."""
        if self._mirror and self._mirror.name_of(name) is not None:
            return self._mirror.format_prefix(name)
        folder = as_given(self.directory, self._folder)
        return name if scheme_of(name) else os.path.join(folder, name)

    def _all_damaged(self) -> set[str]:
        return self._damaged | (self._mirror.damaged() if self._mirror else set())

    def _view(self) -> View:
        """All checkpoints, as last read."""
        if self._leader_view is None and self._mirror:
            return self._mirror.view(self._all_damaged(), self.retention)
        return self._leader_view or self.catalog.view

    def _intact_view(self, read_mirror: bool = True) -> View:
        """The checkpoints not known to be damaged. `read_mirror` reads a mirror that is unknown."""
        if read_mirror and self._leader_view is None and self._mirror and self._mirror.is_unknown:
            self._mirror.refresh()
        view, damaged = self._view(), self._all_damaged()
        copies = (view.elsewhere.get(name, name) for name in view.listed)
        return View(
            [copy for copy in copies if copy not in damaged],
            [name for name in view.candidates if name not in damaged],
            [r for r in view.records if view.elsewhere.get(r.name, r.name) not in damaged],
            elsewhere=view.elsewhere,
        )

    @property
    def checkpoints(self) -> list[str]:
        """The prefixes that the retention rules keep, oldest first."""
        return [self._prefix_for_caller(name) for name in self._intact_view().listed]

    @property
    def latest(self) -> str | None:
        """The prefix that a restore would try first."""
        return next(map(self._prefix_for_caller, self._intact_view().candidates), None)

    @property
    def latest_record(self) -> Record | None:
        """The record of the `latest` checkpoint."""
        view = self._intact_view()
        first = view.candidates[:1]
        return next((r for r in view.records if view.elsewhere.get(r.name, r.name) in first), None)

    @property
    def records(self) -> list[Record]:
        """The records of the checkpoints that are not known to be damaged, oldest first."""
        return list(self._intact_view().records)

    @property
    def best(self) -> Record | None:
        """The record with the best metric. The first call warns if a mirror has a better one."""
        if self._checks_mirror_only:
            self._checks_mirror_only = False
            mirror_only = self.mirror_only()
            if better := mirror_only.among_best(self.records, self.retention):
                log.warning("%s", mirror_only.error_for(better, "Pass mirror= to count it."))
        return next(iter(self.retention.ranked(self.records)), None)

    def mirror_only(self) -> MirrorOnly:
        """The checkpoints that the folder lacks, for a reader that was not given the mirror."""
        if not isinstance(self._files, Storage):
            return MirrorOnly()
        local = Location(self._files, self._folder)
        return MirrorOnly.read(local, self.name, self.catalog.contents)

    def rank_by(self, metric: str | None = None, maximize: bool | None = None) -> None:
        """Sets the ranking. An argument of None follows the newest checkpoint with a score."""
        try:
            records = self._intact_view(read_mirror=metric is None or maximize is None).records
        except CheckpointError as error:  # A restore raises it, but a fresh start need not.
            log.info("Ranking by the local checkpoints alone: %s", error)
            records = self._intact_view(read_mirror=False).records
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
        self._leader_view = None
        self._is_fresh_start = True
        self._checks_mirror_only = False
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

        `is_finite` is called on the writing thread, before the write. Where the engine cannot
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
                ordered = dataclasses.replace(self._with_order(record), finite=is_finite())
                try:
                    if job is not None:
                        stored = dataclasses.replace(ordered, name=os.path.basename(name))
                        run_save(job, stored.to_json())
                except BaseException:
                    if self.is_leader:
                        self.catalog.expect(ordered)  # It may have been committed all the same.
                    raise
                self._damaged.discard(name)
                self._is_fresh_start = False
                self._as_leader(teams(), lambda: self._list(ordered, retention, options.durable))
                run_write_callbacks(options, self.prefix_for(number))

            return finish

        with throttle.saving():
            background.save(prepare, prefix, options.enable_async)
        return prefix

    def _with_order(self, record: Record) -> Record:
        """Orders a new save after the folder's saves, and the mirror's that it continues."""
        contents = self.catalog.contents
        last, known = contents.head, [entry.record for entry in contents.entries]
        # A save by TensorFlow's own ops is in the folder already, and must not follow itself.
        if last and last.name == record.name and not last.time:
            known.remove(last)
            last = known[-1] if known else None
        with_order = self._mirror.with_order if self._mirror else history.with_order
        record = with_order(record, last, known)
        return dataclasses.replace(record, since=record.order) if self._is_fresh_start else record

    @shielded
    def _list(self, record: Record, retention: Retention, durable: bool) -> None:
        self.catalog.add(record, retention, self._all_damaged() - {record.name}, durable)
        if self._mirror:
            self._mirror.request_update(retention, self._damaged, has_saved=True)

    def restore(
        self, load: Callable[[str], object], teams: Teams, name: str | None = None
    ) -> str | None:
        """Calls `load` with each prefix, newest first, until no worker finds damage.

        Returns the restored prefix, or None if there is no checkpoint. With a `name`, only the
        copies of that checkpoint are tried.
        """
        background.wait()
        failures: dict[str, str] = {}
        while True:
            # Read the folder each time, since a trainer may be retiring checkpoints meanwhile.
            self._as_leader(teams(), self._refresh, is_slow=True)
            view = self._view()
            untried = (n for n in view.candidates if n not in failures)
            found = next((n for n in untried if name in (None, n, self._name_in_mirror(n))), None)
            if found is None:
                break
            path = self._format_prefix(found)
            if not (failure := _try_restore(teams(), load, path)):
                self._damaged.discard(found)
                if failures:
                    log.warning("RESUMING FROM %s INSTEAD.", path)
                self._continue_mirrored_run()
                return path
            log.warning("SKIPPING THE DAMAGED CHECKPOINT %s: %s", path, failure)
            self._mark_damaged(found)
            failures[found] = f"  {failure}"
        if failures and name is not None:
            prefix = self._format_prefix(name)
            raise CorruptCheckpointError([f"{prefix} is not whole.", *failures.values()])
        if failures or (view.trouble and name is None):
            causes = failures.values() or [f"  Its state file {view.trouble}."]
            where = f"{self.directory} or its mirror" if self._mirror else self.directory
            raise CorruptCheckpointError(
                [
                    f"No checkpoint in {where} is whole. To start afresh, use another folder.",
                    *causes,
                ]
            )
        if name is None:
            self._continue_mirrored_run()
        return None

    def _continue_mirrored_run(self) -> None:
        """After a restore, continues the mirror's run and copies what a kill left uncopied."""
        if self._mirror and self.is_leader:
            self._mirror.continue_run(self.retention, self._damaged)
            self._mirror.request_update(self.retention, self._damaged)

    def _refresh(self) -> None:
        self.catalog.refresh()
        if self._mirror:
            self._mirror.refresh()

    def _name_in_mirror(self, candidate: str) -> str | None:
        return self._mirror.name_of(candidate) if self._mirror else None

    def _mark_damaged(self, found: str) -> None:
        files: Folders = self._files
        if self._mirror and (name := self._mirror.name_of(found)) is not None:
            self._mirror.mark_damaged(name)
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
            mirror.wait(mirror.request_update(self.retention, self._damaged))

        if teams is not None:
            self._as_leader(teams(), catch_up, is_slow=True)
        elif self.is_leader:
            catch_up()

    def _as_leader(self, team: Team, action: Callable[[], None], is_slow: bool = False) -> None:
        """Runs `action` on the leader, and then sends the leader's view to every worker."""
        self.is_leader = team.is_leader
        with team.reporting_failures():
            if team.is_leader:
                self._leader_view = None
                with team.sending_heartbeats() if is_slow else contextlib.nullcontext():
                    action()
        if team.size > 1:
            view = team.exchange(dataclasses.asdict(self._view()) if team.is_leader else {})[0]
            view["records"] = [Record(**fields) for fields in view["records"]]
            self._leader_view = None if team.is_leader else View(**view)


def _try_restore(team: Team, load: Callable[[str], object], path: str) -> str:
    """Restores on all workers. Returns why any found files damaged or missing, or else ""."""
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
