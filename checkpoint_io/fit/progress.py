"""How far a `fit` has come. The fields of these classes are stored under their names."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, TypeAlias

import msgspec

_INT64_MAX = (1 << 63) - 1
Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=_INT64_MAX)]
Int64: TypeAlias = Annotated[int, msgspec.Meta(ge=-_INT64_MAX, le=_INT64_MAX)]
Number: TypeAlias = Int64 | float
# The calls of each finished epoch, as pairs of [calls, number of such epochs in a row].
EpochCalls: TypeAlias = list[Annotated[list[Count], msgspec.Meta(min_length=2, max_length=2)]]


class Input(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """How a `fit` divides its input into batches. None is unknown."""

    batch_size: Count | None = None
    examples: Count | None = None
    batches: Count | None = None  # In one pass over the input.
    steps_per_epoch: Count | None = None  # If given, the input runs on from epoch to epoch.
    steps_per_call: Count = 1
    # Whether the batches are consecutive examples, in an order that is the same in every run.
    in_order: bool = False


class Fit(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A `fit` that has ended."""

    call: list[int]  # Identifies it within a script: its numbers of epochs and trainable weights.
    history: EpochCalls
    # The `epoch` and the numeric `history` of the `History` that it returned.
    epochs: list[Int64]
    logs: dict[str, list[Number]]


class Progress(msgspec.Struct, forbid_unknown_fields=True):
    """A position in a `fit`. A call is one run of the train function: one or more steps."""

    epoch: Count = 0  # The epoch under way, or else the next.
    calls: Count = 0  # In this epoch.
    batches: Count = 0  # In this epoch.
    step: Count = 0  # In all epochs.
    history: EpochCalls = msgspec.field(default_factory=list)
    iterator_epoch: Count = 0  # The epoch that first drew from the input iterator in use.
    stopped: bool = False  # Whether a callback ended the training.
    logs: dict[str, Number] = msgspec.field(default_factory=dict)
    drawn: Count = 0  # The batches of `history` and of this epoch.
    recounted: bool = False  # Whether the batch size has changed, so `step` counts other batches.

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
        """The index of each finished epoch, and its number of calls."""
        calls = (calls for calls, repeats in self.history for _ in range(repeats))
        return enumerate(calls, start=self.epoch - sum(repeats for _, repeats in self.history))
