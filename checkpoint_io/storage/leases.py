"""Leases and process checks, which find dead writers where locks do not work across machines."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
from collections.abc import Callable

from sharding_policies import log

LEASE_SECONDS = 1800
RENEW_SECONDS = 120


def process_space() -> str:
    """An id that processes share only if they see the same process ids. Empty if unknown."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as boot:
            return (
                f"{socket.gethostname()} {boot.read().strip()} {os.readlink('/proc/self/ns/pid')}"
            )
    except OSError:
        return ""


def is_running(pid: int) -> bool:
    """Whether a process of this `process_space` is alive. A zombie is not."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as status:
            return status.read().rpartition(b") ")[2][:1] not in (b"Z", b"X")
    except (FileNotFoundError, ProcessLookupError):
        return False
    except PermissionError:
        return True


class Renewal:
    """A thread that calls `renew` every `RENEW_SECONDS`, between `start` and `stop`."""

    def __init__(self, name: str, renew: Callable[[], None]) -> None:
        self._name, self._renew = name, renew
        self._ended = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        """Starts the thread."""
        self._thread = threading.Thread(target=self._run, name="shardwright-lease", daemon=True)
        with contextlib.suppress(RuntimeError):  # At exit; the lease then has its full term.
            self._thread.start()

    def stop(self) -> None:
        """Stops the thread, and waits for a renewal that is under way."""
        self._ended.set()
        thread, self._thread = self._thread, None
        if thread is not None and thread.is_alive():
            thread.join()

    def _run(self) -> None:
        while not self._ended.wait(RENEW_SECONDS):
            try:
                self._renew()
            except OSError as error:
                log.warning("Could not renew the lease on %r: %r", self._name, error)
