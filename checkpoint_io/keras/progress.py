"""How far a `fit` has come."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator


@dataclasses.dataclass
class Progress:
    """A position in a `fit`. A call is one run of the train function: one or more steps."""

    epoch: int = 0  # The one under way, or the next one.
    calls: int = 0  # In this epoch.
    batches: int = 0  # In this epoch.
    step: int = 0  # In all.
    # The calls of each finished epoch, as [calls, number of such epochs in a row].
    history: list[list[int]] = dataclasses.field(default_factory=list)
    iterator_epoch: int = 0  # When the input iterator in use was first drawn from.
    stopped: bool = False  # Whether a callback ended the training.
    logs: dict[str, float] = dataclasses.field(default_factory=dict)

    def end_epoch(self) -> None:
        """Moves to the start of the next epoch."""
        if not self.history or self.history[-1][0] != self.calls:
            self.history.append([self.calls, 0])
        self.history[-1][1] += 1
        self.epoch, self.calls, self.batches = self.epoch + 1, 0, 0

    def finished_epochs(self) -> Iterator[tuple[int, int]]:
        """The number and the calls of each."""
        calls = (calls for calls, repeats in self.history for _ in range(repeats))
        return enumerate(calls, start=self.epoch - sum(repeats for _, repeats in self.history))
