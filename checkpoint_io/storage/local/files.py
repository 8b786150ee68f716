"""Writing and syncing local files."""

from __future__ import annotations

import errno
import os
import sys
from typing import Any

from absl import logging

from checkpoint_io.runtime.parallel import Bytes, Scratch
from checkpoint_io.storage.base import ShardFile

_BINARY = getattr(os, "O_BINARY", 0)
_DIRECT = getattr(os, "O_DIRECT", 0)
_PAGE = 4096
_SMALLEST_DIRECT = 1 << 20
_REFUSED = (errno.EINVAL, errno.EOPNOTSUPP, errno.ENOSYS)


class LocalFile(ShardFile):
    """A data file. Durable ones bypass the page cache, which they would only have to flush."""

    def __init__(self, path: str, size: int, durable: bool) -> None:
        self._path = path
        self._durable = durable
        self._direct = bool(_DIRECT) and durable and size >= _SMALLEST_DIRECT
        self._fd: int | None = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | _BINARY, 0o666)
        try:
            # A full disk shows now, and threads need not take turns to extend the file.
            if size >= _SMALLEST_DIRECT and hasattr(os, "posix_fallocate"):
                os.posix_fallocate(self._fd, 0, size)
        except BaseException as error:
            if getattr(error, "errno", None) not in _REFUSED:
                self.discard()
                raise

    @property
    def finishes_late(self) -> bool:
        # Its bytes have reached the device. What is left is a flush, which files can share.
        return self._direct

    def write(self, offset: int, data: Any) -> None:
        view = memoryview(data)
        pages = len(view) // _PAGE * _PAGE
        if self._direct and pages:
            try:
                self._write(offset, view[:pages], _DIRECT)
                offset, view = offset + pages, view[pages:]
            except OSError as error:
                if error.errno not in _REFUSED:
                    raise
                self._direct = False
                logging.info("Direct I/O was refused; writing %r through the cache.", self._path)
        if len(view):
            self._write(offset, view, 0)

    def _write(self, offset: int, view: memoryview, flags: int) -> None:
        fd = os.open(self._path, os.O_WRONLY | _BINARY | flags)
        try:
            os.lseek(fd, offset, os.SEEK_SET)
            while len(view):
                view = view[os.write(fd, view) :]
        finally:
            os.close(fd)

    def finish(self) -> None:
        if self._durable and self._fd is not None:
            os.fsync(self._fd)
        self.discard()

    def discard(self) -> None:
        fd, self._fd = self._fd, None
        if fd is not None:
            os.close(fd)


def write_new(path: str, data: bytes, durable: bool) -> None:
    """Writes a small file that does not exist yet."""
    file = LocalFile(path, 0, durable)
    try:
        file.write(0, data)
        file.finish()
    finally:
        file.discard()


def read_direct(path: str, offset: int, size: int, scratch: Scratch) -> Bytes | None:
    """Reads past the page cache. None if the system does not, or gives only a part."""
    if not _DIRECT:
        return None
    skip = offset % _PAGE
    pages = scratch.take(-(-(skip + size) // _PAGE) * _PAGE)
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | _DIRECT)
        try:
            count = os.preadv(fd, [pages.data], offset - skip)
        finally:
            os.close(fd)
    except OSError as error:
        if error.errno not in _REFUSED:
            raise
        logging.log_first_n(logging.INFO, "Direct I/O was refused; checking through the cache.", 1)
        return None
    return pages[skip : skip + size] if count >= skip + size else None


def sync_file(path: str) -> None:
    """Makes the bytes of a file durable, whoever wrote them."""
    fd = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        getattr(os, "fdatasync", os.fsync)(fd)
    finally:
        os.close(fd)


def sync_folder(folder: str) -> None:
    """Makes a folder's names durable, where the system has a call for that."""
    if sys.platform == "win32":
        return
    fd = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in _REFUSED:
            raise
        logging.log_first_n(logging.WARNING, "This file system cannot sync folders.", 1)
    finally:
        os.close(fd)


def make_folders(folder: str, durable: bool) -> None:
    """Like `os.makedirs`, but the new folders survive a power cut as well."""
    if not os.path.isdir(folder):
        parent = os.path.dirname(folder)
        if parent != folder:
            make_folders(parent, durable)
        os.makedirs(folder, exist_ok=True)
        if durable:
            sync_folder(parent)
