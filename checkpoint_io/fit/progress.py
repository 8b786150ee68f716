"""How far a `fit` has come."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator


@dataclasses.dataclass(frozen=True)
class Input:
    """How a `fit` cuts up its input. None is unknown."""

    batch_size: int | None = None
    examples: int | None = None
    batches: int | None = None  # In one pass over it.
    steps_per_epoch: int | None = None  # If given, the input runs on from epoch to epoch.
    steps_per_call: int = 1
    # Whether the batches are stretches of a sequence of examples that is the same in every run.
    in_order: bool = False


@dataclasses.dataclass(frozen=True)
class Fit:
    """A `fit` that has ended."""

    call: list[int]  # What tells it from a script's others: epochs and trainable weights.
    history: list[list[int]]  # As in `Progress`.
    epochs: list[int]  # Those of the `History` that it returned.
    logs: dict[str, list[float]]  # The numbers in that.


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
    drawn: int = 0  # The batches of `history` and of this epoch.
    recounted: bool = False  # Whether those are counted in batches of another size than `step`.

    def forget_input(self) -> None:
        """Goes to the start of the epoch, with an input that nothing has been drawn from."""
        self.calls = self.batches = self.drawn = 0
        self.history, self.iterator_epoch = [], self.epoch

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
