"""Makes our errors catchable as the errors that stock TensorFlow raises for the same faults."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence

import tensorflow as tf

from checkpoint_io.errors import CheckpointError, CorruptCheckpointError, Fault

_STOCK: dict[Fault, tuple[type[Exception], ...]] = {
    Fault.OTHER: (tf.errors.UnknownError,),
    Fault.MISSING: (tf.errors.NotFoundError,),
    Fault.DENIED: (tf.errors.PermissionDeniedError,),
    Fault.FULL: (tf.errors.ResourceExhaustedError,),
    Fault.BAD_PATH: (tf.errors.FailedPreconditionError,),
    Fault.DAMAGED: (tf.errors.DataLossError,),
    Fault.SHORT: (tf.errors.OutOfRangeError,),
    # Stock raises one of these for a whole variable, and the other for a partitioned variable.
    Fault.SHAPE: (tf.errors.InvalidArgumentError, ValueError),
    Fault.DTYPE: (tf.errors.InvalidArgumentError, ValueError),
    Fault.TIMEOUT: (tf.errors.DeadlineExceededError,),
}


@functools.cache
def _stock_class(ours: type, fault: Fault) -> type[CheckpointError]:
    """A subclass of our error class and of TensorFlow's error classes for a fault."""

    def __init__(
        self: CheckpointError, message: str | Sequence[str], _: Fault | None = None
    ) -> None:
        CheckpointError.__init__(self, message, fault)
        (text,) = self.args
        _STOCK[fault][0].__init__(self, None, None, text)
        self.args = (text,)

    def __reduce__(self: CheckpointError) -> tuple[object, ...]:
        return _stock_error, (ours, fault, self.lines)

    members = {"__init__": __init__, "__reduce__": __reduce__, "__module__": "checkpoint_io"}
    return type(ours.__name__, (ours, *_STOCK[fault]), members)


def _stock_error(ours: type, fault: Fault, lines: Sequence[str]) -> CheckpointError:
    return _stock_class(ours, fault)(lines)


@contextlib.contextmanager
def as_stock_errors() -> Iterator[None]:
    """Raises each `CheckpointError` as an error that is also of TensorFlow's class."""
    try:
        yield
    except CheckpointError as error:
        if isinstance(error, tf.errors.OpError):
            raise
        stock = _stock_error(type(error), error._fault, error.lines)
        raise stock.with_traceback(error.__traceback__) from error.__cause__


@contextlib.contextmanager
def reporting_damage() -> Iterator[None]:
    """Raises a `CorruptCheckpointError` where TensorFlow's own ops find a checkpoint unreadable."""
    try:
        yield
    except (tf.errors.NotFoundError, tf.errors.DataLossError, tf.errors.OutOfRangeError) as error:
        if isinstance(error, CheckpointError):
            raise
        raise CorruptCheckpointError(error.message) from error
