"""Controls a running `fit`, for which Keras has no public API. Each `loop_` file has a kind."""

from __future__ import annotations

import abc
import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, ClassVar

from checkpoint_io.arrays import Array
from checkpoint_io.fit.private import inputs
from checkpoint_io.fit.progress import EpochCalls, Input, Progress
from checkpoint_io.fit.types import BatchIterator, Callback, Model
from checkpoint_io.keras.private.patching import patched
from checkpoint_io.keras.types import Variable


class FitLoop(abc.ABC):
    """The `fit` call that a callback is running under. Only the training thread may use it."""

    _DATA: ClassVar[str]  # The local variable of `fit` through which it draws its batches.

    def __init__(self, model: Model) -> None:
        """Finds the loop on the call stack."""
        frames = (f for f in _stack(inspect.currentframe()) if f.f_code.co_name == "fit")
        frame = next((frame for frame in frames if self._DATA in frame.f_locals), None)
        if frame is None:
            raise RuntimeError(
                "ShardedCheckpoint works only under the fit of Keras 3 or tf_keras. In a loop of "
                "your own, use checkpoint_io.CheckpointManager."
            )
        self.model = model
        self._callback_list = frame.f_locals["callbacks"]
        self.callbacks: list[Callback] = self._callback_list.callbacks
        self.initial_epoch = int(frame.f_locals["initial_epoch"])
        given = frame.f_locals["x"]
        self._dataset = given if inputs.is_dataset(given) else None
        self._shuffle = frame.f_locals["shuffle"]
        self._iterator: BatchIterator = None  # The last that `fit` drew from.
        self._data = frame.f_locals[self._DATA]
        self._frame = (id(frame), frame.f_code)  # The frame itself would keep the dataset alive.

    def is_running(self, frame: FrameType | None) -> bool:
        """Whether `frame` is inside this `fit`. An exception ends it without a hook."""
        return any((id(outer), outer.f_code) == self._frame for outer in _stack(frame))

    def no_validation(self) -> contextlib.AbstractContextManager[None]:
        """Keeps an epoch that is cut short from being validated."""
        return patched(self.model, "_should_eval", lambda *_: False)

    def no_averaging(self) -> contextlib.AbstractContextManager[None]:
        """Keeps the optimizer from putting its averages into the model as `fit` ends."""
        if self.model.optimizer is None:
            return contextlib.nullcontext()
        return patched(self.model.optimizer, "finalize_variable_values", lambda *_: None)

    def before_epoch_end(
        self, action: Callable[[], None]
    ) -> contextlib.AbstractContextManager[None]:
        """Runs `action` before the `on_epoch_end` of any callback."""
        original = self._callback_list.on_epoch_end

        def on_epoch_end(*args: Any, **kwargs: Any) -> None:
            action()
            original(*args, **kwargs)

        return patched(self._callback_list, "on_epoch_end", on_epoch_end)

    def position(self, progress: Progress) -> bytes | None:
        """The state of the iterator, if the next step draws from it. See `inputs.position_of`."""
        if self._dataset is None:
            raise inputs.NoPositionError("the input is not a tf.data.Dataset")
        is_needed = self._iterator is not None and (progress.calls or self._keeps_iterator())
        return inputs.position_of(self._source()) if is_needed else None

    def is_stepwise(self) -> bool:
        """Whether callbacks are called for each step before the next one begins."""
        return True

    def variable_scope(self) -> contextlib.AbstractContextManager[object]:
        """The context in which a new variable is made as the model's workers need it."""
        return contextlib.nullcontext()

    def _source(self) -> BatchIterator:
        """The `tf.data` iterator behind `_iterator`."""
        return self._iterator

    def _override_once(self, name: str, replacement: Callable[..., Any]) -> None:
        """Replaces a method of the model for one call. The replacement gets the original first."""
        state, original = self.model.__dict__, getattr(self.model, name)
        was_own = name in state

        def once(*args: Any) -> Any:
            del state[name]
            if was_own:
                state[name] = original
            running = self.is_running(inspect.currentframe())
            return replacement(original, *args) if running else original(*args)

        state[name] = once

    @abc.abstractmethod
    def on_any_worker(self, flags: Sequence[bool]) -> Sequence[bool]:
        """Whether each flag is set on any of the processes that train the model together."""

    @classmethod
    @abc.abstractmethod
    def read(cls, variables: Sequence[Variable]) -> list[Array]:
        """The value of each variable, on its own device and without a copy."""

    @abc.abstractmethod
    def are_equal(self, earlier: Array, later: Array) -> bool:
        """Whether two values of one shape from `read` are equal, NaN for NaN."""

    @classmethod
    @abc.abstractmethod
    def non_finite(cls, variables: Sequence[Variable]) -> list[Callable[[], set[str]]]:
        """For each variable, a function for any thread that finds its current non-finite kinds."""

    @abc.abstractmethod
    def build(self) -> None:
        """Makes every variable that training will make."""

    @abc.abstractmethod
    def expose_position(self) -> None:
        """Enables reading and setting the input's position. Call it before `position` or `seek`."""

    @abc.abstractmethod
    def keeping_values(self) -> contextlib.AbstractContextManager[object]:
        """Keeps what has been read from the model's variables valid, even if the model is run."""

    @abc.abstractmethod
    def _keeps_iterator(self) -> bool:
        """Whether the next epoch continues with the iterator of the epoch that has just ended."""

    @abc.abstractmethod
    def input(self) -> Input:
        """How the input is divided into batches."""

    @abc.abstractmethod
    def track(self, progress: Progress) -> None:
        """Tracks the iterator in use, and keeps `progress.iterator_epoch` up to date."""

    @abc.abstractmethod
    def seek(self, progress: Progress, replay_input: bool, position: bytes | None = None) -> None:
        """Makes the loop go on from `progress`. A `position` takes the place of the replay."""

    @abc.abstractmethod
    def skip(self, history: EpochCalls, epochs: int, draw: bool) -> None:
        """Makes the loop train nothing, and moves the input's shuffles on as `history` did."""

    @abc.abstractmethod
    def end_seek(self) -> None:
        """Undoes `seek`, once the loop has picked its first epoch."""

    @abc.abstractmethod
    def steps_in(self, batch: int, progress: Progress) -> int:
        """How many steps the call with the hook index `batch` took; 0 if it was a replay."""


def epochs_of(history: EpochCalls) -> Progress:
    """The progress at the end of the epochs in `history`."""
    return Progress(epoch=sum(repeats for _, repeats in history), history=history)


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def discard(iterator: BatchIterator, batches: int) -> None:
    """Draws and discards `batches` batches, or all that are left."""
    for _ in range(batches):
        if next(iterator, None) is None:
            return
