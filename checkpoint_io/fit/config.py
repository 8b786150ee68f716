"""The callback's settings."""

from __future__ import annotations

import dataclasses

from absl import logging

from checkpoint_io.fit.schedule import Schedule
from checkpoint_io.options import CheckpointOptions
from checkpoint_io.storage import PathLike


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
            print(f"\n{message}", flush=True)
        else:
            logging.info("%s", message)
