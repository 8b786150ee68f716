"""Holds a SIGTERM back until a checkpoint is safe."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable
from types import FrameType

from sharding_policies import log


class SigtermGuard:
    """Defers a SIGTERM until `release`, if `is_training` holds for the interrupted frame.

    The handler runs on the main thread, and only ever sets `received`, so there is no lock.
    """

    def __init__(self, is_training: Callable[[FrameType | None], bool]) -> None:
        self.received = False
        self._is_training = is_training
        self._installed = threading.current_thread() is threading.main_thread()
        if self._installed:
            self._earlier = signal.signal(signal.SIGTERM, self._handle)
        else:
            log.warning("fit is not on the main thread, so SIGTERM will not trigger a save.")

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._installed and self._is_training(frame):
            self.received = True
        elif callable(self._earlier):
            self._earlier(number, frame)
        elif self._earlier != signal.SIG_IGN:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)

    def release(self) -> None:
        """Reinstalls the earlier handler, and passes a deferred signal on to it."""
        if not self._installed:
            return
        self._installed = False
        if signal.getsignal(signal.SIGTERM) == self._handle:
            signal.signal(
                signal.SIGTERM, signal.SIG_DFL if self._earlier is None else self._earlier
            )
        if self.received:
            self._handle(signal.SIGTERM, None)
