"""Brings a range of a file into Linux's page cache at nearly the speed of a direct read.

An ordinary read fills the cache in small pages, and on a fast disk making those takes longer than
the transfer. A fault in a mapping that asks for huge pages fetches 2 MiB as one.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import sys
from typing import Any

from absl import logging

from checkpoint_io.runtime.parallel import HUGE_PAGE

# Since Linux 5.14. Where touching the page would raise SIGBUS, this returns an error.
_MADV_POPULATE_READ = 22
_FAILED = ctypes.c_void_p(-1).value


def prefetch(fd: int, offset: int, size: int) -> None:
    """Waits until the huge pages under a large range are cached.

    It is only a hint: the read that follows fetches what is missing, and reports any real fault.
    """
    if size < HUGE_PAGE or sys.platform != "linux":
        return
    start = offset - offset % HUGE_PAGE
    length = -(-(offset + size - start) // HUGE_PAGE) * HUGE_PAGE
    try:
        _fault_in(fd, start, length)
    except OSError as error:
        logging.log_first_n(logging.INFO, "Reading without huge pages: %r", 1, error)


def _fault_in(fd: int, start: int, length: int) -> None:
    libc = _libc()
    address = libc.mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED, fd, start)
    _require(address != _FAILED)
    try:
        pages = range(address, address + length, HUGE_PAGE)
        # Of another user's file, the kernel may call every page cached.
        if os.geteuid() in (0, os.fstat(fd).st_uid) and all(map(_is_cached, pages)):
            return
        _require(not libc.madvise(address, length, mmap.MADV_HUGEPAGE))
        _require(not libc.madvise(address, length, mmap.MADV_RANDOM))  # One for each fault.
        for page in pages:
            _require(not libc.madvise(page, mmap.PAGESIZE, _MADV_POPULATE_READ))
    finally:
        libc.munmap(address, length)


def _is_cached(page: int) -> bool:
    state = ctypes.c_ubyte()
    _require(not _libc().mincore(page, 1, ctypes.byref(state)))
    return bool(state.value & 1)


def _require(succeeded: bool) -> None:
    if not succeeded:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


@functools.cache
def _libc() -> Any:
    """The C library, because `mmap.madvise` would hold the GIL while the disk works."""
    libc, pointer, size, number = (
        ctypes.CDLL(None, use_errno=True),
        ctypes.c_void_p,
        ctypes.c_size_t,
        ctypes.c_int,
    )
    libc.mmap.argtypes = [pointer, size, number, number, number, ctypes.c_long]
    libc.mmap.restype = pointer
    libc.madvise.argtypes = [pointer, size, number]
    libc.mincore.argtypes = [pointer, size, pointer]
    libc.munmap.argtypes = [pointer, size]
    return libc
