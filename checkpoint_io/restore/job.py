"""The one way to restore a state: pair it with a checkpoint, check all, and then fill it."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Sequence

from checkpoint_io.options import CheckpointOptions
from checkpoint_io.pairing.report import RestoreReport
from checkpoint_io.restore.filling import fill_live, fill_new
from checkpoint_io.restore.matching import Matcher
from checkpoint_io.restore.reader import Reader
from checkpoint_io.transfer.targets import Target


class Restorable(abc.ABC):
    """The half of a state that a restore uses.

    Attributes:
        is_live: Whether the targets are in use already. If so, checksums may be checked before
            any target changes, and an error says which have changed.
    """

    is_live = True

    @abc.abstractmethod
    def targets(
        self, matcher: Matcher, options: CheckpointOptions, dry_run: bool
    ) -> Sequence[Target]:
        """Pairs the state with the stored tensors, and changes no value.

        What does not fit is left with the matcher, which reports it all together.
        """

    @abc.abstractmethod
    def report(self) -> RestoreReport:
        """What has been paired so far, and what is missing or unused."""

    @abc.abstractmethod
    def finish(self) -> None:
        """Derives what follows from the new values, once all targets are filled."""

    def filling(self) -> contextlib.AbstractContextManager[object]:
        """The context that the targets are filled in."""
        return contextlib.nullcontext()

    def abandon(self) -> None:  # noqa: B027
        """Takes back what `targets` has arranged for later, after a failure or a dry run."""


def restore(state: Restorable, reader: Reader, options: CheckpointOptions) -> None:
    """Restores a state. If it does not match the checkpoint, nothing changes."""
    matcher = Matcher(reader, options.rules)
    try:
        targets = state.targets(matcher, options, dry_run=False)
        matcher.finish()
        with state.filling():
            (fill_live if state.is_live else fill_new)(reader, targets)
        state.finish()
    except BaseException:
        state.abandon()
        raise


def report_restore(state: Restorable, reader: Reader, options: CheckpointOptions) -> RestoreReport:
    """What a restore would do. No value changes."""
    try:
        state.targets(Matcher(reader, options.rules), options, dry_run=True)
        return state.report()
    finally:
        state.abandon()
