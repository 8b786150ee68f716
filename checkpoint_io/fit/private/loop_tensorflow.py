"""A `fit` on TensorFlow, which makes variables as late as its first step."""

from __future__ import annotations

import abc
import contextlib
from typing import Any

import tensorflow as tf

from checkpoint_io.fit.private.fit_loop import FitLoop
from checkpoint_io.fit.private.loop_keras3 import Keras3Loop
from sharding_policies import log

_BLANK_LENGTH = 2  # Of an axis whose length is unknown. Some layers refuse a batch of one.


class TensorFlowLoop(FitLoop):
    """What Keras 3 and tf_keras have in common there."""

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
                log.info("Building the model by a step, as it needs values: %s", error)
        try:
            self._step(_blank_batch(self._element_spec(), self.input().batch_size))
        except Exception as error:  # A real batch comes second, as it moves shuffles on.
            log.info("Building the model on a real batch, as zeros will not do: %s", error)
            self._step(next(iter(self._batches())))

    def _step(self, data: Any) -> None:
        self.model.distribute_strategy.run(self.model.train_step, args=(data,))

    def _build_without_running(self) -> None:
        step = tf.autograph.experimental.do_not_convert(lambda data: self._step(data))
        tf.function(step).get_concrete_function(self._element_spec())

    def _element_spec(self) -> Any:
        return self._batches().element_spec

    def expose_position(self) -> None:
        """The loop draws straight from TensorFlow's iterator."""

    def keeping_values(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()  # A variable leaves a buffer that has been read alone.

    @abc.abstractmethod
    def _batches(self) -> Any:
        """The dataset that the loop draws from."""


class Keras3OnTensorFlow(Keras3Loop, TensorFlowLoop):
    """Keras 3's."""

    def _batches(self) -> Any:
        return self._data._distributed_dataset

    def _build_without_running(self) -> None:
        # An eager step may not be traceable, and early Keras cannot mirror slots made in a trace.
        if self.model.run_eagerly or (self._before_3_7 and self.model._distribute_strategy):
            with self.model.distribute_strategy.scope():
                self.model._symbolic_build(
                    data_batch=self._data.data_adapter.get_tf_dataset().element_spec
                )
        if not self.model.run_eagerly:
            super()._build_without_running()


def _blank_batch(spec: Any, batch_size: int | None) -> Any:
    """A batch of zeros."""

    def blank(leaf: Any) -> Any:
        if not isinstance(leaf, tf.TensorSpec):
            raise TypeError(f"there are no zeros for a {type(leaf).__name__}")
        guesses = [batch_size or _BLANK_LENGTH, *[_BLANK_LENGTH] * leaf.shape.rank]
        shape = [guess if n is None else n for n, guess in zip(leaf.shape, guesses, strict=False)]
        return tf.zeros(shape, leaf.dtype)

    return tf.nest.map_structure(lambda leaf: None if leaf is None else blank(leaf), spec)
