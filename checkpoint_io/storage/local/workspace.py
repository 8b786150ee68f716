"""A hidden folder where one writer prepares files, and which others clear once it is dead."""

from __future__ import annotations

import contextlib
import os
import re
import secrets
import shutil
import stat

from absl import logging

from checkpoint_io.bundle import entries
from checkpoint_io.errors import FormatError
from checkpoint_io.storage.base import Folders
from checkpoint_io.storage.local import locks
from checkpoint_io.storage.local.files import sync_folder, write_new

_NAME = re.compile(r"\.shardwright-[0-9a-f]{16}")
_OWNER = "owner"  # Locked while the writer lives.
_JOURNAL = "journal"  # Names a prefix that may have data files to spare.


class Workspace:
    """One writer's folder, beside the checkpoints."""

    def __init__(self, files: Folders, folder: str, durable: bool, name: str = "") -> None:
        self._files = files
        self._durable = durable
        self.folder = folder
        self.path = os.path.join(folder, name or f".shardwright-{secrets.token_hex(8)}")
        self._owner = locks.FileLock(os.path.join(self.path, _OWNER))

    def exclusive(self) -> contextlib.AbstractContextManager[None]:
        """The folder's lock. Whoever changes the names in the folder holds it."""
        return locks.holding(os.path.join(self.folder, ".shardwright-lock"))

    def open(self) -> None:
        """Makes the workspace, and clears those of dead writers."""
        try:
            with self.exclusive():
                # Clear first: on a full disk there may be no room until then.
                for name in filter(_NAME.fullmatch, os.listdir(self.folder)):
                    Workspace(self._files, self.folder, self._durable, name)._clear_if_dead()
                os.mkdir(self.path)
                # Whoever may save in the folder may then clear this one, should we be killed.
                locks.set_mode(self.path, stat.S_IMODE(os.stat(self.folder).st_mode) | stat.S_IRWXU)
                self._owner.try_acquire()
        except BaseException:
            self.close()
            raise

    def journal(self, base: str) -> None:
        """Notes that the files of the prefix `base` are about to change."""
        draft = os.path.join(self.path, "draft")
        write_new(draft, os.fsencode(base), durable=False)
        locks.set_mode(draft, 0o644)
        os.replace(draft, os.path.join(self.path, _JOURNAL))

    def close(self) -> None:
        """Removes the workspace and spare data files, or else leaves them to the next save."""
        try:
            if os.path.isdir(self.path):
                try:
                    self._clear_under_lock()
                except OSError:
                    self._clear_under_lock()  # One passing fault should leave no litter.
        except OSError as error:
            logging.warning("Could not clear %r; the next save will: %r", self.path, error)
        finally:
            self._owner.release()

    def _clear_under_lock(self) -> None:
        if _JOURNAL in os.listdir(self.path):
            with self.exclusive():
                self._clear()
        else:
            self._remove()  # Needs no lock file, for which a full disk has no room.

    def _clear_if_dead(self) -> None:
        try:
            if (
                not os.path.islink(self.path)
                and self._owner.try_acquire()
                and self._owner.supported
            ):
                self._clear()
        except FileNotFoundError:
            pass  # Its writer has just removed it.
        except OSError as error:
            logging.warning("Could not clear the leftovers in %r: %r", self.path, error)
        finally:
            self._owner.release()

    def _clear(self) -> None:
        if _JOURNAL in os.listdir(self.path):
            with open(os.path.join(self.path, _JOURNAL), "rb") as journal:
                base = os.fsdecode(journal.read(4096))
            if base:  # A power cut can leave the journal empty.
                self._remove_spare_data(base)
        self._remove()

    def _remove(self) -> None:
        self._owner.release()  # NFS cannot remove a folder that holds an open file.
        shutil.rmtree(self.path, ignore_errors=True)  # Another writer may be clearing it too.
        if os.path.isdir(self.path):
            with contextlib.suppress(FileNotFoundError):
                shutil.rmtree(self.path)

    def _remove_spare_data(self, base: str) -> None:
        """Removes the data files of a prefix that its index does not point to."""
        counts = entries.data_files(os.listdir(self.folder), base)
        try:
            live = self._files.header(os.path.join(self.folder, base)).num_shards if counts else -1
        except FileNotFoundError:
            live = -1
        except FormatError:
            return  # With a damaged index there is no telling which files are spare.
        spare = [name for name, count in counts.items() if count != live]
        if spare and self._durable:
            sync_folder(self.folder)  # The old index must be gone for good before its files go.
        for name in spare:
            os.unlink(os.path.join(self.folder, name))
