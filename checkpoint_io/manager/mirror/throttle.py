"""Pauses copies while training waits for a save, which then gets the disk and the processors."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Iterator

_FIRST_ALLOWANCE = 1.0
_POLL_SECONDS = 0.01

_saves: set[object] = set()  # No lock guards it, since a signal handler may save.


@contextlib.contextmanager
def saving() -> Iterator[None]:
    """Marks a call that holds up training."""
    token = object()
    try:
        _saves.add(token)
        yield
    finally:
        _saves.discard(token)


class Throttle:
    """Pauses one copy for saves. Its pauses exceed its work by at most a second, so it ends."""

    def __init__(self) -> None:
        self._start, self._paused = time.monotonic(), 0.0
        self._lock = threading.Lock()  # One thread keeps the time, and the others queue behind it.

    def pause(self) -> None:
        """Returns once no save is under way, or the copy has reached its limit of pauses."""
        with self._lock:
            began = time.monotonic()
            worked = began - self._start - self._paused
            deadline = began + _FIRST_ALLOWANCE + worked - self._paused
            while _saves and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
            self._paused += time.monotonic() - began


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_saves.clear)
