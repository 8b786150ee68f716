"""Keeps a save in a signal handler out of the graph that the interrupted code is tracing."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import tensorflow as tf

from checkpoint_io.runtime.tasks import in_signal_handler, shielded

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def outside_traces(save: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Makes a function run eagerly in a signal handler. Elsewhere, it may be traced as usual."""

    @functools.wraps(save)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        in_trace = not tf.executing_eagerly() and tf.compat.v1.executing_eagerly_outside_functions()
        if in_trace and in_signal_handler():
            # A trace, with its hooks for new variables, belongs to one thread.
            return shielded(save)(*args, **kwargs)
        return save(*args, **kwargs)

    return call
