"""Steers a running `fit`. Keras has no public way to, so its private names are all in here."""

from __future__ import annotations

import abc
import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import keras
import tensorflow as tf
from absl import logging

from checkpoint_io.keras.private import inputs
from checkpoint_io.keras.progress import Input, Progress


class FitLoop(abc.ABC):
    """The `fit` call that a callback is running under."""

    def __init__(self, model: Any, frame: FrameType, data: Any) -> None:
        self.model = model
        self._callback_list = frame.f_locals["callbacks"]
        self.callbacks: list[Any] = self._callback_list.callbacks
        self.initial_epoch = int(frame.f_locals["initial_epoch"])
        given = frame.f_locals["x"]
        self._dataset = given if isinstance(given, tf.data.Dataset) else None
        self._shuffle = frame.f_locals["shuffle"]
        self._iterator: Any = None  # The one last drawn from.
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
        """Makes every variable that training will make. Only an eager model may run a step."""
        if not self.model.run_eagerly:
            self._build_without_running()
            return
        if self.model.train_step.__module__.startswith(("keras.", "tf_keras.")):
            try:
                self._build_without_running()
                return
            except Exception as error:  # The user's code may raise anything on a symbolic tensor.
                logging.info("Building the model by a step, as it needs values: %s", error)
        try:
            self._step(inputs.blank_batch(self._element_spec(), self.input().batch_size))
        except Exception as error:  # A real batch comes second, as it moves shuffles on.
            logging.info("Building the model on a real batch, as zeros will not do: %s", error)
            self._step(next(iter(self._batches())))

    def _step(self, data: Any) -> None:
        self.model.distribute_strategy.run(self.model.train_step, args=(data,))

    def _build_without_running(self) -> None:
        step = tf.autograph.experimental.do_not_convert(lambda data: self._step(data))
        tf.function(step).get_concrete_function(self._element_spec())

    def _element_spec(self) -> Any:
        return self._batches().element_spec

    def no_validation(self) -> contextlib.AbstractContextManager[None]:
        """Keeps an epoch that is cut short from being validated."""
        return replaced(self.model, "_should_eval", lambda *_: False)

    def no_averaging(self) -> contextlib.AbstractContextManager[None]:
        """Keeps the optimizer from putting its averages into the model as `fit` ends."""
        if self.model.optimizer is None:
            return contextlib.nullcontext()
        return replaced(self.model.optimizer, "finalize_variable_values", lambda *_: None)

    def before_epoch_end(
        self, action: Callable[[], None]
    ) -> contextlib.AbstractContextManager[None]:
        """Runs `action` before any callback hears that an epoch has ended."""
        tell_all = self._callback_list.on_epoch_end

        def on_epoch_end(*args: Any, **kwargs: Any) -> None:
            action()
            tell_all(*args, **kwargs)

        return replaced(self._callback_list, "on_epoch_end", on_epoch_end)

    def position(self, progress: Progress) -> bytes | None:
        """The state of the iterator, if the next step draws from it. See `inputs.position_of`."""
        if self._dataset is None:
            raise inputs.NoPositionError("the input is not a tf.data.Dataset")
        is_needed = self._iterator is not None and (progress.calls or self._keeps_iterator())
        return inputs.position_of(self._iterator) if is_needed else None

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
    def _batches(self) -> Any:
        """The dataset that the loop draws from."""

    @abc.abstractmethod
    def _keeps_iterator(self) -> bool:
        """Whether the next epoch goes on with the iterator of the one that has just ended."""

    @abc.abstractmethod
    def input(self) -> Input:
        """How the input is cut up."""

    @abc.abstractmethod
    def follow(self, progress: Progress) -> None:
        """Keeps track of the iterator, and `progress.iterator_epoch` up to date."""

    @abc.abstractmethod
    def seek(self, progress: Progress, replay_input: bool, position: bytes | None = None) -> None:
        """Makes the loop go on from `progress`. A `position` takes the place of the replay."""

    @abc.abstractmethod
    def skip(self, history: list[list[int]], epochs: int, draw: bool) -> None:
        """Makes the loop train nothing, and moves the input's shuffles on as `history` did."""

    @abc.abstractmethod
    def release(self) -> None:
        """Undoes `seek`, once the loop has picked its first epoch."""

    @abc.abstractmethod
    def steps_in(self, batch: int, progress: Progress) -> int:
        """How many steps the call with the hook index `batch` took; 0 if it was a replay."""


@contextlib.contextmanager
def replaced(obj: Any, name: str, method: Callable[..., Any]) -> Iterator[None]:
    """Gives one object another method, unseen by Keras's tracking of attributes."""
    vars(obj)[name] = method
    try:
        yield
    finally:
        vars(obj).pop(name, None)


def _epochs_of(history: list[list[int]]) -> Progress:
    return Progress(epoch=sum(repeats for _, repeats in history), history=history)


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
    _position: bytes | None = None
    _length_is_recalled = False  # Whether Keras has its length of the input from an earlier run.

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

    def _batches(self) -> Any:
        return self._data._distributed_dataset

    def _keeps_iterator(self) -> bool:
        return bool(self._data.steps_per_epoch) and self._data._current_iterator is self._iterator

    def input(self) -> Input:
        data, adapter = self._data, self._data.data_adapter
        found = Input(None, None, adapter.num_batches, data.steps_per_epoch)
        return inputs.described(
            found, data.steps_per_execution, self._dataset, self._shuffle, *self._array_sizes()
        )

    def _array_sizes(self) -> tuple[int | None, int | None]:
        adapter = self._data.data_adapter
        if type(adapter).__name__ != "ArrayDataAdapter":
            return None, None
        return adapter._batch_size, adapter._num_samples

    def _build_without_running(self) -> None:
        # An eager step may not be traceable, and early Keras cannot mirror slots made in a trace.
        if self.model.run_eagerly or (self._before_3_7 and self.model._distribute_strategy):
            with self.model.distribute_strategy.scope():
                self.model._symbolic_build(
                    data_batch=self._data.data_adapter.get_tf_dataset().element_spec
                )
        if not self.model.run_eagerly:
            super()._build_without_running()

    def follow(self, progress: Progress) -> None:
        enumerate_epoch = getattr(self._data, self._calls_method)

        def calls_after(done: int, draw: bool) -> Iterator[Any]:
            for call, item in enumerate(enumerate_epoch()):
                iterator, last = item[-1], self._iterator
                if self._position is not None:
                    draw = draw and not self._place(iterator, progress)
                elif iterator is not last and (last is not None or iterator is not self._replayed):
                    progress.iterator_epoch = progress.epoch
                self._iterator = iterator
                if call >= done:
                    yield item
                elif draw:
                    _discard(iterator, self._data.steps_per_execution)

        def epoch() -> Iterator[Any]:
            # `calls` starts above 0 only in the epoch that resumes.
            yield from calls_after(progress.calls, self._replay_input)
            recalled, self._length_is_recalled = self._length_is_recalled, False
            if recalled and next(self._iterator, None) is not None:
                logging.warning("The input is longer than it was, so epochs are longer from now.")
                self._data._num_batches = None
                yield from calls_after(progress.calls, True)

        setattr(self._data, self._calls_method, epoch)

    def _place(self, iterator: Any, progress: Progress) -> bool:
        """Gives the iterator the stored position. Failing that, it replays the finished epochs."""
        position, self._position = self._position, None
        if inputs.move_to(iterator, position):
            return True
        if self._data.steps_per_epoch:
            calls = (n for at, n in progress.finished_epochs() if at >= progress.iterator_epoch)
            _discard(iterator, sum(calls) * self._data.steps_per_execution)
        return False

    def skip(self, history: list[list[int]], epochs: int, draw: bool) -> None:
        self.model._initial_epoch = epochs
        if self._dataset is not None:
            self._run_dry(_epochs_of(history), draw)

    def seek(self, progress: Progress, replay_input: bool, position: bytes | None = None) -> None:
        self.model._initial_epoch = progress.epoch
        self._replay_input, self._position, data = replay_input, position, self._data
        if self._before_3_7:
            self._keep_best_values()
        # No step may be left to give the epoch its logs. Keras 3.2 reads the metrics instead.
        if progress.calls and hasattr(self.model, "_get_metrics_result_or_logs"):
            saved = dict(progress.logs)
            self._override_once("_get_metrics_result_or_logs", lambda f, logs: f(logs or saved))
        is_endless = data.steps_per_epoch and not data.data_adapter.num_batches
        if replay_input and (position is None or not is_endless):
            was_unknown = data.num_batches is None
            self._run_dry(progress, draw=position is None)
            self._length_is_recalled = was_unknown and data.num_batches is not None

    def _run_dry(self, progress: Progress, draw: bool) -> None:
        """Keras's own loop runs dry, so it makes iterators, and shuffles, just as it did before."""
        data = self._data
        for epoch, calls in progress.finished_epochs():
            draws = draw and data.steps_per_epoch and epoch >= progress.iterator_epoch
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
    def _batches(self) -> Any:
        return self._data._dataset

    def _keeps_iterator(self) -> bool:
        return not self._data._adapter.should_recreate_iterator()

    def input(self) -> Input:
        adapter, steps = self._data._adapter, self._data._steps_per_epoch
        size = examples = None
        batches = adapter.get_size()
        if type(adapter).__name__.endswith(("TensorLikeDataAdapter", "ArrayLikeDataAdapter")):
            size = adapter.batch_size()
            examples = (batches - 1) * size + (adapter.partial_batch_size() or size)
        elif self._dataset is not None:
            batches = max(int(self._dataset.cardinality()), 0) or None
        found = Input(None, None, batches, steps if steps and steps > 0 else None)
        per_call = self.model._steps_per_execution.numpy()
        return inputs.described(found, per_call, self._dataset, self._shuffle, size, examples)

    def follow(self, progress: Progress) -> None:
        enumerate_epochs = self._data.enumerate_epochs

        def epochs() -> Iterator[Any]:
            for epoch, self._iterator in enumerate_epochs():
                yield epoch, self._iterator

        self._data.enumerate_epochs = epochs

    def skip(self, history: list[list[int]], epochs: int, draw: bool) -> None:
        data, done = self._data, _epochs_of(history)
        if self._dataset is not None and not self.model._cluster_coordinator:
            data._initial_epoch, data._epochs = 0, done.epoch
            per_call = int(self.model._steps_per_execution.numpy())
            for (_, iterator), (_, calls) in itertools.zip_longest(
                data.enumerate_epochs(), done.finished_epochs()
            ):
                if draw and self._keeps_iterator():
                    _discard(iterator, min(calls * per_call, data.inferred_steps))
        data.enumerate_epochs = lambda: iter(())

    def seek(self, progress: Progress, replay_input: bool, position: bytes | None = None) -> None:
        data, done, logs = self._data, progress.batches, dict(progress.logs)
        first_epoch = progress.epoch
        # tf_keras fails on an epoch with no step, so if it may be over, repeat the last call dry.
        dry = 0
        if done and done >= (data.inferred_steps or 0):
            dry = (done - 1) % int(self.model._steps_per_execution.numpy()) + 1
        self._override_once(
            "_maybe_load_initial_counters_from_ckpt", lambda *_: (first_epoch, done - dry)
        )
        if self.model._cluster_coordinator:
            return
        fresh_each_epoch = data._adapter.should_recreate_iterator()
        if replay_input and fresh_each_epoch:
            for _ in progress.finished_epochs():
                iter(data._dataset)  # Moves a seeded shuffle on.
        behind = (done if fresh_each_epoch else progress.drawn) if replay_input else 0
        if (found := self.input()).examples and found.batches and self._dataset is None:
            # Arrays are repeated only for the epochs from `initial_epoch` on.
            first = next(progress.finished_epochs(), (first_epoch,))[0]
            behind -= found.batches * min(
                max(self.initial_epoch - first, 0), behind // found.batches
            )

        def first_call(train: Callable[[Any], Any], iterator: Any) -> Any:
            if not inputs.move_to(iterator, position):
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
