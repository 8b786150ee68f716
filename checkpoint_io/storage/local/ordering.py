"""Puts the windows of a file in order, for mounts that accept only sequential writes."""

from __future__ import annotations

import tempfile
import threading
from collections.abc import Callable
from typing import IO

_STALL_SECONDS = 1.0
_STEP_BYTES = 1 << 20


class InOrder:
    """Passes windows that arrive in any order to `append`, in the order of their offsets.

    An early window waits for its turn. Its predecessor may never come, if a thread has failed, or
    come only in a later batch of a reshard. So while nothing is written, early windows spill to a
    temporary file, and the thread that closes the gap appends them. `_changed` guards the state;
    the one thread that has set `_appending` calls `append` outside it.
    """

    def __init__(self, append: Callable[[memoryview], None]) -> None:
        self._append = append
        self._end = 0
        self._appending = False
        self._failure: BaseException | None = None
        self._changed = threading.Condition()
        self._spilled: dict[int, tuple[int, int]] = {}  # Offset to spill position and size.
        self._spill_file: IO[bytes] | None = None

    def write(self, offset: int, data: memoryview) -> None:
        """Returns once the window is written or spilled."""
        with self._changed:
            if not self._await_turn(offset):
                self._write_spill(offset, data)
                return
            self._appending = True
        try:
            self._append(data)
            end = offset + len(data)
            while spilled := self._advance(end):
                self._append_spilled(*spilled)
                end += spilled[1]
        except BaseException as error:
            with self._changed:
                self._failure = error
                self._changed.notify_all()
            raise

    def close(self) -> None:
        """Discards the windows that are still spilled."""
        if self._spill_file is not None:
            self._spill_file.close()

    def _await_turn(self, offset: int) -> bool:
        while self._failure is None:
            if self._appending:
                self._changed.wait()
            elif offset == self._end:
                return True
            else:
                has_moved = not self._spilled and self._changed.wait(_STALL_SECONDS)
                if not has_moved and not self._appending and offset != self._end:
                    return False
        raise self._failure

    def _advance(self, end: int) -> tuple[int, int] | None:
        """Returns the spilled window that starts at `end`, or else wakes the waiting threads."""
        with self._changed:
            if end in self._spilled:
                return self._spilled.pop(end)
            self._end, self._appending = end, False
            self._changed.notify_all()
            return None

    def _write_spill(self, offset: int, data: memoryview) -> None:
        self._spill_file = self._spill_file or tempfile.TemporaryFile()  # noqa: SIM115
        self._spilled[offset] = self._spill_file.seek(0, 2), len(data)
        self._spill_file.write(data)

    def _append_spilled(self, place: int, size: int) -> None:
        assert self._spill_file is not None
        self._spill_file.seek(place)  # Nothing is spilled while a thread appends.
        for done in range(0, size, _STEP_BYTES):
            self._append(memoryview(self._spill_file.read(min(_STEP_BYTES, size - done))))
