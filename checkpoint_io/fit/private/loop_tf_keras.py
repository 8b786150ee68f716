"""The `fit` of tf_keras."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from checkpoint_io.fit.private import inputs
from checkpoint_io.fit.private.fit_loop import discard, epochs_of
from checkpoint_io.fit.private.loop_tensorflow import TensorFlowLoop
from checkpoint_io.fit.progress import EpochCalls, Input, Progress
from checkpoint_io.fit.types import BatchIterator, Dataset, Logs


class TfKerasLoop(TensorFlowLoop):
    """The `fit` of tf_keras, resumed through the hook that `BackupAndRestore` uses."""

    _DATA = "data_handler"

    def _batches(self) -> Dataset:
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

    def track(self, progress: Progress) -> None:
        enumerate_epochs = self._data.enumerate_epochs

        def epochs() -> Iterator[Any]:
            for epoch, self._iterator in enumerate_epochs():
                yield epoch, self._iterator

        self._data.enumerate_epochs = epochs

    def skip(self, history: EpochCalls, epochs: int, draw: bool) -> None:
        data, done = self._data, epochs_of(history)
        if self._dataset is not None and not self.model._cluster_coordinator:
            data._initial_epoch, data._epochs = 0, done.epoch
            per_call = int(self.model._steps_per_execution.numpy())
            for (_, iterator), (_, calls) in itertools.zip_longest(
                data.enumerate_epochs(), done.finished_epochs()
            ):
                if draw and self._keeps_iterator():
                    discard(iterator, min(calls * per_call, data.inferred_steps))
        data.enumerate_epochs = lambda: iter(())

    def seek(self, progress: Progress, replay_input: bool, position: bytes | None = None) -> None:
        data, done, logs = self._data, progress.batches, dict(progress.logs)
        first_epoch = progress.epoch
        # tf_keras fails on an epoch with no step, so if it may be over, fake its last call again.
        faked = 0
        if done and done >= (data.inferred_steps or 0):
            faked = (done - 1) % int(self.model._steps_per_execution.numpy()) + 1
        self._override_once(
            "_maybe_load_initial_counters_from_ckpt", lambda *_: (first_epoch, done - faked)
        )
        if self.model._cluster_coordinator:
            return
        fresh_each_epoch = data._adapter.should_recreate_iterator()
        if replay_input and fresh_each_epoch:
            for _ in progress.finished_epochs():
                iter(data._dataset)  # Moves a seeded shuffle on.
        to_discard = (done if fresh_each_epoch else progress.drawn) if replay_input else 0
        if (found := self.input()).examples and found.batches and self._dataset is None:
            # Arrays are repeated only for the epochs from `initial_epoch` on.
            first = next(progress.finished_epochs(), (first_epoch,))[0]
            to_discard -= found.batches * min(
                max(self.initial_epoch - first, 0), to_discard // found.batches
            )

        def first_call(train: Callable[[BatchIterator], Logs], iterator: BatchIterator) -> Logs:
            if not inputs.move_to(iterator, position):
                discard(iterator, to_discard)
            if faked:
                return {name: tf.constant(value) for name, value in logs.items()}
            return train(iterator)

        self._override_once("train_function", first_call)

    def end_seek(self) -> None:
        """Does nothing, since the overrides of `seek` remove themselves."""

    def steps_in(self, batch: int, progress: Progress) -> int:
        return max(batch + 1 - progress.batches, 0)
