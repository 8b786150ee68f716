"""Brings a range of a file into Linux's page cache at nearly the speed of a direct read.

An ordinary read fills the cache in small pages, and on a fast disk making those takes longer than
the transfer. A fault in a mapping that asks for huge pages fetches 2 MiB as one.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import sys
from collections.abc import Iterator

from checkpoint_io.runtime.pages import HUGE_PAGE, libc
from sharding_policies import log

# Since Linux 5.14. Where touching the page would raise SIGBUS, this returns an error.
_MADV_POPULATE_READ = 22
_FAILED = ctypes.c_void_p(-1).value


def prefetch(fd: int, offset: int, size: int) -> None:
    """Waits until the huge pages under a large range are cached.

    This is only a hint: the read that follows fetches what is missing, and reports real errors.
    """
    if size < HUGE_PAGE or sys.platform != "linux":
        return
    start = offset - offset % HUGE_PAGE
    length = -(-(offset + size - start) // HUGE_PAGE) * HUGE_PAGE
    try:
        _fault_in(fd, start, length)
    except OSError as error:
        log.info("Reading without huge pages: %r", error, once=True)


def is_uncached(path: str, offset: int) -> bool:
    """Whether the page at an offset is known not to be in the cache."""
    if sys.platform != "linux":
        return False
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        with _mapped(fd, offset - offset % mmap.PAGESIZE, mmap.PAGESIZE) as page:
            return not _is_cached(page)
    except OSError as error:
        log.info("Cannot tell what the page cache holds: %r", error, once=True)
        return False
    finally:
        os.close(fd)


@contextlib.contextmanager
def _mapped(fd: int, start: int, length: int) -> Iterator[int]:
    address = libc().mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED, fd, start)
    _require(address != _FAILED)
    try:
        yield address
    finally:
        libc().munmap(address, length)


def _fault_in(fd: int, start: int, length: int) -> None:
    with _mapped(fd, start, length) as address:
        pages = range(address, address + length, HUGE_PAGE)
        # For another user's file, the kernel may report every page as cached.
        if os.geteuid() in (0, os.fstat(fd).st_uid) and all(map(_is_cached, pages)):
            return
        _require(not libc().madvise(address, length, mmap.MADV_HUGEPAGE))
        _require(not libc().madvise(address, length, mmap.MADV_RANDOM))  # No readahead.
        for page in pages:
            _require(not libc().madvise(page, mmap.PAGESIZE, _MADV_POPULATE_READ))


def _is_cached(page: int) -> bool:
    state = ctypes.c_ubyte()
    _require(not libc().mincore(page, 1, ctypes.byref(state)))
    return bool(state.value & 1)


def _require(succeeded: bool) -> None:
    if not succeeded:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
