"""The atomic commit on a local file system. docs/guarantees.md explains the steps."""

from __future__ import annotations

import functools
import itertools
import os

from checkpoint_io.bundle import entries
from checkpoint_io.errors import FormatError
from checkpoint_io.storage.base import Folders, IndexFor, ShardFile, Staging, Transaction
from checkpoint_io.storage.local.files import (
    LocalFile,
    make_folders,
    sync_file,
    sync_folder,
    write_new,
)
from checkpoint_io.storage.local.mounts import mount_of
from checkpoint_io.storage.local.workspace import Workspace
from sharding_policies import log


class LocalStaging(Staging):
    """Data files in a workspace, named by their numbers."""

    def __init__(self, workspace: str, durable: bool) -> None:
        self.workspace = workspace
        self._durable = durable

    @functools.cached_property
    def takes_any_order(self) -> bool:
        return mount_of(self.workspace).takes_any_order

    def create(self, shard: int, size: int) -> ShardFile:
        return LocalFile(self._staged(shard), size, self._durable)

    def borrow(self, shard: int, path: str, size: int) -> OSError | None:
        try:
            # A link to a symbolic link would last only as long as the file that it points to.
            os.link(os.path.realpath(path), self._staged(shard))
        except OSError as refusal:
            return refusal
        if self._durable:  # The save that wrote the file may not have synced it.
            sync_file(self._staged(shard))
        return None

    def withdraw(self, shard: int) -> None:
        os.unlink(self._staged(shard))

    def adopt(self, shard: int, path: str) -> None:
        """Moves in a data file that another process has written in the workspace."""
        if self._durable:
            sync_file(path)
        os.replace(path, self._staged(shard))

    def _staged(self, shard: int) -> str:
        return os.path.join(self.workspace, str(shard))


class LocalTransaction(LocalStaging, Transaction):
    """Writes into a workspace, then switches the prefix over with one rename of the index."""

    def __init__(self, files: Folders, prefix: str, num_shards: int, durable: bool) -> None:
        self._files = files
        self._prefix = prefix
        self._count = num_shards
        folder = os.path.dirname(prefix)
        make_folders(folder, durable)
        self._workspace = Workspace(files, folder, durable)
        super().__init__(self._workspace.path, durable)
        self._workspace.open()
        self._workspace.keep_alive()

    @property
    def token(self) -> str:
        return os.path.basename(self.workspace)

    def commit(self, index_for: IndexFor) -> None:
        base = os.path.basename(self._prefix)
        with self._workspace.exclusive():
            self._workspace.write_journal(base)
            # The old files keep their names for now, and the new files get other names.
            count = self._free_count(base)
            self._move_shards(count)
            is_linked = count != self._count and self._link_back(count)
            self._publish(index_for, count)
            if not is_linked:
                self._workspace.remove_old_data(base, count)
            elif self._take_usual_names(index_for):
                self._workspace.remove_old_data(base, self._count)

    def close(self) -> None:
        self._workspace.close()

    def _free_count(self, base: str) -> int:
        """The lowest shard count for the new names that the current index cannot refer to."""
        try:
            taken = {self._workspace.live_count(base)}
        except (FormatError, FileNotFoundError):  # The index may be from a later release.
            taken = set(self._workspace.data_files(base).values())
        return next(count for count in itertools.count(self._count) if count not in taken)

    def _move_shards(self, count: int) -> None:
        for shard in range(self._count):
            os.replace(self._staged(shard), entries.data_path(self._prefix, shard, count))

    def _link_back(self, count: int) -> bool:
        """Links the shards named for `count` back into the workspace. Returns whether it could."""
        try:
            for shard in range(self._count):
                os.link(entries.data_path(self._prefix, shard, count), self._staged(shard))
        except OSError as error:
            log.info("No hard links (%r): %r is named for %d shards.", error, self._prefix, count)
            return False
        return True

    def _take_usual_names(self, index_for: IndexFor) -> bool:
        try:
            self._move_shards(self._count)
            self._publish(index_for, self._count)
        except OSError as error:
            log.warning("%r is saved, perhaps under other file names: %r", self._prefix, error)
            return False
        return True

    def _publish(self, index_for: IndexFor, count: int) -> None:
        index = os.path.join(self._workspace.path, f"index-{count}")
        write_new(index, index_for(count), self._durable)
        self._sync()
        os.replace(index, entries.index_path(self._prefix))
        try:
            self._sync()
        except OSError as error:
            problem = f"the new checkpoint is in place but may not be on disk ({error.strerror})"
            raise OSError(error.errno, problem) from error

    def _sync(self) -> None:
        if self._durable:
            sync_folder(self._workspace.folder)
