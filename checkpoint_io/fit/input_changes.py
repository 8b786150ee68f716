"""Converts a position to an input that is batched differently, without skipping any data."""

from __future__ import annotations

import msgspec

from checkpoint_io.fit.progress import Input, Progress
from sharding_policies import log

_WORDS = {
    "batch_size": "the batch size",
    "examples": "the number of examples",
    "batches": "the number of batches",
    "steps_per_epoch": "steps_per_epoch",
    "steps_per_call": "steps_per_execution",
}


def differences(old: Input | None, new: Input) -> str:
    """Describes how two inputs differ. Empty if no difference can be seen."""
    pairs = ((word, getattr(old or new, name), getattr(new, name)) for name, word in _WORDS.items())
    return ", ".join(f"{word} went from {a} to {b}" for word, a, b in pairs if a != b)


def carry_over(progress: Progress, old: Input, new: Input) -> None:
    """Recounts `progress` in the batches of the `new` input."""
    change = f"The input has changed ({differences(old, new)})"
    if old.steps_per_epoch or new.steps_per_epoch:
        log.warning("%s, so it starts over, and so does epoch %d.", change, progress.epoch + 1)
        progress.forget_input()
        return
    calls = _calls_done(progress, old, new, change) if progress.calls else 0
    epochs = sum(repeats for _, repeats in progress.history)
    progress.calls, progress.batches = calls, calls * new.steps_per_call
    progress.recounted = True
    # The finished epochs still count, since each has moved a seeded shuffle on.
    progress.history = [[-(-new.batches // new.steps_per_call), epochs]] if new.batches else []
    progress.drawn = (new.batches or 0) * epochs + progress.batches


def _calls_done(progress: Progress, old: Input, new: Input, change: str) -> int:
    if msgspec.structs.replace(old, steps_per_call=new.steps_per_call) == new:
        done, per_call, unit = progress.batches, new.steps_per_call, "batches"
    elif _has_same_examples(old, new) and old.batch_size and new.batch_size:
        done, unit = min(progress.batches * old.batch_size, old.examples or 1 << 63), "examples"
        per_call = new.batch_size * new.steps_per_call
    else:
        log.warning("%s, so epoch %d begins again.", change, progress.epoch + 1)
        return 0
    if again := done % per_call:
        log.warning("%s, so %d %s are trained on again.", change, again, unit)
    return done // per_call


def _has_same_examples(old: Input, new: Input) -> bool:
    """Whether both inputs are known to give the same examples in the same order."""
    return (
        old.in_order and new.in_order and old.examples is not None and old.examples == new.examples
    )
