"""When the callback saves."""

from __future__ import annotations

import dataclasses
import datetime
import operator
import re

_DURATION = re.compile(r"(\d+\.?\d*|\.\d+)\s*(s|secs?|seconds?|m|mins?|minutes?|h|hours?)")
_SECONDS = {"s": 1, "m": 60, "h": 3600}


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Every so many steps, every so many seconds, or with neither, every epoch."""

    steps: int | None = None
    seconds: float | None = None

    @classmethod
    def parse(cls, save_freq: object) -> Schedule:
        """Reads the callback's `save_freq`."""
        seconds = 0.0
        if isinstance(save_freq, datetime.timedelta):
            seconds = save_freq.total_seconds()
        elif isinstance(save_freq, str):
            if save_freq == "epoch":
                return cls()
            if match := _DURATION.fullmatch(save_freq.strip().lower()):
                seconds = float(match[1]) * _SECONDS[match[2][0]]
        elif hasattr(save_freq, "__index__") and (steps := operator.index(save_freq)) > 0:
            return cls(steps=steps)
        if seconds <= 0:
            raise ValueError(
                'save_freq must be "epoch", a positive number of steps, or a time such as "10min", '
                f"but is {save_freq!r}."
            )
        return cls(seconds=seconds)

    @property
    def each_epoch(self) -> bool:
        """Whether every epoch ends with a save."""
        return self.steps is None and self.seconds is None

    def is_due(self, step: int, saved_step: int, seconds_since: float) -> bool:
        """Whether to save at this step. A call of several steps may pass a multiple."""
        if self.steps is not None:
            return step // self.steps > saved_step // self.steps
        return self.seconds is not None and seconds_since >= self.seconds
