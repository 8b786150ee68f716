"""Carries a position over to an input that is cut up differently. It never passes over data."""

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
    """In words, and empty if there are none that can be seen."""
    pairs = ((word, getattr(old or new, name), getattr(new, name)) for name, word in _WORDS.items())
    return ", ".join(f"{word} went from {a} to {b}" for word, a, b in pairs if a != b)


def carry_over(at: Progress, old: Input, new: Input) -> None:
    """Counts `at` anew, in the batches of an input that differs."""
    change = f"The input has changed ({differences(old, new)})"
    if old.steps_per_epoch or new.steps_per_epoch:
        log.warning("%s, so it starts over, and so does epoch %d.", change, at.epoch + 1)
        at.forget_input()
        return
    calls = _calls_done(at, old, new, change) if at.calls else 0
    epochs = sum(repeats for _, repeats in at.history)
    at.calls, at.batches, at.recounted = calls, calls * new.steps_per_call, True
    # The finished epochs still count, since each has moved a seeded shuffle on.
    at.history = [[-(-new.batches // new.steps_per_call), epochs]] if new.batches else []
    at.drawn = (new.batches or 0) * epochs + at.batches


def _calls_done(at: Progress, old: Input, new: Input, change: str) -> int:
    if msgspec.structs.replace(old, steps_per_call=new.steps_per_call) == new:
        done, per_call, unit = at.batches, new.steps_per_call, "batches"
    elif _has_same_examples(old, new) and old.batch_size and new.batch_size:
        done, unit = min(at.batches * old.batch_size, old.examples or 1 << 63), "examples"
        per_call = new.batch_size * new.steps_per_call
    else:
        log.warning("%s, so epoch %d begins again.", change, at.epoch + 1)
        return 0
    if again := done % per_call:
        log.warning("%s, so %d %s are trained on again.", change, again, unit)
    return done // per_call


def _has_same_examples(old: Input, new: Input) -> bool:
    """Of an input of unknown length, that cannot be told."""
    return (
        old.in_order and new.in_order and old.examples is not None and old.examples == new.examples
    )
