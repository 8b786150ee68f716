"""Steers a running `fit`. Keras has no public way to, so its private names are all in here."""

from __future__ import annotations

import abc
import contextlib
import inspect
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import keras
import tensorflow as tf

from checkpoint_io.keras.progress import Progress


class FitLoop(abc.ABC):
    """The `fit` call that a callback is running under."""

    def __init__(self, model: Any, frame: FrameType, data: Any) -> None:
        self.model = model
        self.callbacks: list[Any] = frame.f_locals["callbacks"].callbacks
        self._data = data
        self._frame = (id(frame), frame.f_code)  # The frame itself would keep the dataset alive.

    @staticmethod
    def of(model: Any) -> FitLoop:
        """Finds the loop on the call stack."""
        is_keras3 = isinstance(model, keras.Model)
        if is_keras3 and keras.backend.backend() != "tensorflow":
            raise RuntimeError("ShardedCheckpoint needs the TensorFlow backend of Keras.")
        kind, name = (_Keras3, "epoch_iterator") if is_keras3 else (_Keras2, "data_handler")
        for frame in _stack(inspect.currentframe()):
            if frame.f_code.co_name == "fit" and name in frame.f_locals:
                return kind(model, frame, frame.f_locals[name])
        raise RuntimeError(
            "ShardedCheckpoint works only under the fit of Keras 3 or tf_keras. In a loop of your "
            "own, use checkpoint_io.CheckpointManager."
        )

    def is_running(self, frame: FrameType | None) -> bool:
        """Whether `frame` is inside this `fit`. No callback hears of an exception."""
        return any((id(outer), outer.f_code) == self._frame for outer in _stack(frame))

    def build(self) -> None:
        """Makes every variable that training will make, by tracing a step without running it."""
        step = tf.autograph.experimental.do_not_convert(
            lambda data: self.model.distribute_strategy.run(self.model.train_step, args=(data,))
        )
        tf.function(step).get_concrete_function(self._element_spec())

    @contextlib.contextmanager
    def no_validation(self) -> Iterator[None]:
        """Keeps an epoch that is cut short from being validated."""
        vars(self.model)["_should_eval"] = lambda *_: False
        try:
            yield
        finally:
            del vars(self.model)["_should_eval"]

    def _override_once(self, name: str, replacement: Callable[..., Any]) -> None:
        """Replaces a method of the model for one call. The replacement gets the original first."""
        state, original = vars(self.model), getattr(self.model, name)
        was_own = name in state

        def once(*args: Any) -> Any:
            del state[name]
            if was_own:
                state[name] = original
            running = self.is_running(inspect.currentframe())
            return replacement(original, *args) if running else original(*args)

        state[name] = once

    @abc.abstractmethod
    def _element_spec(self) -> Any:
        """The spec of one batch."""

    @abc.abstractmethod
    def follow(self, progress: Progress) -> None:
        """Keeps `progress.iterator_epoch` up to date."""

    @abc.abstractmethod
    def seek(self, progress: Progress, first_epoch: int, replay_input: bool) -> None:
        """Makes the loop go on from `progress`, in the epoch `first_epoch`."""

    @abc.abstractmethod
    def release(self) -> None:
        """Undoes `seek`, once the loop has picked its first epoch."""

    @abc.abstractmethod
    def steps_in(self, batch: int, progress: Progress) -> int:
        """How many steps the call with the hook index `batch` took; 0 if it was a replay."""


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _discard(iterator: Any, batches: int) -> None:
    for _ in range(batches):
        if next(iterator, None) is None:
            return


class _Keras3(FitLoop):
    _replay_input = True
    _replayed = None  # The iterator that a resume drew the finished epochs from.

    def __init__(self, model: Any, frame: FrameType, data: Any) -> None:
        super().__init__(model, frame, data)
        self._before_3_7 = not hasattr(data, "_enumerate_iterator")
        # The method that yields an item for each call of an epoch. An item ends with the iterator.
        self._calls_method = "enumerate_epoch" if self._before_3_7 else "_enumerate_iterator"
        if self._before_3_7 and data.steps_per_execution > 1:
            # There, a call that runs out of input is aborted part way, and no callback is told.
            raise RuntimeError(
                f"With steps_per_execution above 1, ShardedCheckpoint needs Keras 3.7 or later, "
                f"but this is {keras.__version__}. Upgrade Keras, or use steps_per_execution=1."
            )

    def _element_spec(self) -> Any:
        return self._data._distributed_dataset.element_spec

    def build(self) -> None:
        # An eager step may not be traceable, and early Keras cannot mirror slots made in a trace.
        if self.model.run_eagerly or (self._before_3_7 and self.model._distribute_strategy):
            with self.model.distribute_strategy.scope():
                self.model._symbolic_build(
                    data_batch=self._data.data_adapter.get_tf_dataset().element_spec
                )
        if not self.model.run_eagerly:
            super().build()

    def follow(self, progress: Progress) -> None:
        enumerate_epoch, last = getattr(self._data, self._calls_method), None

        def epoch() -> Iterator[Any]:
            nonlocal last
            done = progress.calls  # Above 0 only in the epoch that resumes.
            for call, item in enumerate(enumerate_epoch()):
                if item[-1] is not last and (last is not None or item[-1] is not self._replayed):
                    progress.iterator_epoch = progress.epoch
                last = item[-1]
                if call >= done:
                    yield item
                elif self._replay_input:
                    _discard(last, self._data.steps_per_execution)

        setattr(self._data, self._calls_method, epoch)

    def seek(self, progress: Progress, first_epoch: int, replay_input: bool) -> None:
        self.model._initial_epoch = first_epoch
        self._replay_input, data = replay_input, self._data
        if self._before_3_7:
            self._keep_best_values()
        # No step may be left to give the epoch its logs. Keras 3.2 reads the metrics instead.
        if progress.calls and hasattr(self.model, "_get_metrics_result_or_logs"):
            saved = dict(progress.logs)
            self._override_once("_get_metrics_result_or_logs", lambda f, logs: f(logs or saved))
        if not replay_input or first_epoch != progress.epoch:
            return
        # Keras's own loop runs dry, so it makes iterators, and so shuffles, just as it did before.
        for epoch, calls in progress.finished_epochs():
            draws = data.steps_per_epoch and epoch >= progress.iterator_epoch
            with data.catch_stop_iteration():
                for call, (*_, iterator) in enumerate(getattr(data, self._calls_method)()):
                    if call == calls:
                        raise StopIteration
                    if draws:
                        _discard(iterator, data.steps_per_execution)
                        self._replayed = iterator

    def _keep_best_values(self) -> None:
        """Before 3.7, `EarlyStopping` clears `best` as it picks a direction, so it picks now."""
        for callback in self.callbacks:
            if isinstance(callback, keras.callbacks.EarlyStopping) and callback.monitor_op is None:
                best = getattr(callback, "best", None)
                if best is not None:
                    callback._set_monitor_op()
                    callback.best = best

    def release(self) -> None:
        self.model._initial_epoch = None

    def steps_in(self, batch: int, progress: Progress) -> int:
        # Not from `batch`, which is the call's first step before Keras 3.11 and its last since.
        end = progress.batches + self._data.steps_per_execution
        # The last call of an epoch may be short, unless the input runs on into the next epoch.
        known = None if self._data.steps_per_epoch else self._data.data_adapter.num_batches
        return int(min(end, known or end) - progress.batches)


class _Keras2(FitLoop):
    def _element_spec(self) -> Any:
        return self._data._dataset.element_spec

    def follow(self, progress: Progress) -> None:
        """The iterator is either new in every epoch or the same in all."""

    def seek(self, progress: Progress, first_epoch: int, replay_input: bool) -> None:
        data, done, logs = self._data, progress.batches, dict(progress.logs)
        # tf_keras fails on an epoch with no step, so if it may be over, repeat the last call dry.
        dry = 0
        if done and done >= (data.inferred_steps or 0):
            dry = (done - 1) % int(self.model._steps_per_execution.numpy()) + 1
        self._override_once(
            "_maybe_load_initial_counters_from_ckpt", lambda *_: (first_epoch, done - dry)
        )
        if (
            first_epoch != progress.epoch
            or first_epoch >= data._epochs
            or self.model._cluster_coordinator
        ):
            return
        fresh_each_epoch = data._adapter.should_recreate_iterator()
        if replay_input and fresh_each_epoch:
            for _ in progress.finished_epochs():
                iter(data._dataset)  # Moves a seeded shuffle on.
        behind = (done if fresh_each_epoch else progress.step) if replay_input else 0

        def first_call(train: Callable[[Any], Any], iterator: Any) -> Any:
            _discard(iterator, behind)
            return {name: tf.constant(v) for name, v in logs.items()} if dry else train(iterator)

        self._override_once("train_function", first_call)

    def release(self) -> None:
        """The overrides have removed themselves."""

    def steps_in(self, batch: int, progress: Progress) -> int:
        return max(batch + 1 - progress.batches, 0)


class BothKerases(keras.callbacks.Callback):  # type: ignore[misc]
    """A Keras 3 callback with what tf_keras asks of one besides."""

    _supports_tf_logs = True
    _chief_worker_only = False

    def _implements_train_batch_hooks(self) -> bool:
        # Parameter servers run steps out of step with the callbacks, so they save by epoch.
        return not tf.distribute.get_strategy()._should_use_with_coordinator

    def _implements_test_batch_hooks(self) -> bool:
        return False

    def _implements_predict_batch_hooks(self) -> bool:
        return False
