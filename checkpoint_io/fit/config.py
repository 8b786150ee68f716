"""The callback's settings."""

from __future__ import annotations

import dataclasses

from checkpoint_io.fit.schedule import Schedule
from checkpoint_io.options import CheckpointOptions
from checkpoint_io.storage import PathLike
from sharding_policies import log
from sharding_policies.errors import printable


@dataclasses.dataclass(frozen=True)
class Config:
    """The callback's checked arguments."""

    directory: str
    schedule: Schedule
    monitor: str | None
    mode: str
    save_best_only: bool
    max_to_keep: int | None
    verbose: int
    resume: bool
    replay_input: bool
    save_iterator: bool
    options: CheckpointOptions
    mirror: PathLike | None

    def say(self, message: str) -> None:
        """Tells of a save or a resume."""
        if self.verbose:
            print(f"\n{printable(message)}", flush=True)
        else:
            log.info("%s", message)
