"""Asks Linux for huge pages. New memory otherwise costs a fault for every 4 KiB."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
from typing import Any

from numpy.typing import NDArray

from sharding_policies import log

HUGE_PAGE = 2 << 20


def prefer_huge(untouched: NDArray[Any]) -> None:
    """Hints that the aligned part of a contiguous, untouched array should use huge pages."""
    address = untouched.ctypes.data
    start = address + -address % HUGE_PAGE
    length = (address + untouched.nbytes - start) // HUGE_PAGE * HUGE_PAGE
    advice = getattr(mmap, "MADV_HUGEPAGE", None)
    if length > 0 and advice is not None and libc().madvise(start, length, advice):
        log.info("No huge pages: %s", os.strerror(ctypes.get_errno()), once=True)


@functools.cache
def libc() -> Any:
    """The C library. Python's `mmap` holds the GIL, and works only on its own mappings."""
    library = ctypes.CDLL(None, use_errno=True)
    pointer, size, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    library.mmap.argtypes = [pointer, size, number, number, number, ctypes.c_long]
    library.mmap.restype = pointer
    library.madvise.argtypes = [pointer, size, number]
    library.mincore.argtypes = [pointer, size, pointer]
    library.munmap.argtypes = [pointer, size]
    return library
