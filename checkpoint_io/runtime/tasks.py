"""Work on a thread of its own, where no signal handler can cut into it.

Python runs signal handlers on the main thread, between any two steps. A handler that saves would
wait forever for a lock that the interrupted code holds, and Ctrl-C can land between taking a lock
and the code that releases it. So whatever takes locks runs as a task, and the main thread only
waits. The waiting uses no `threading.Event` or `Future`, whose inner locks have the same faults.
"""

from __future__ import annotations

import _thread
import contextvars
import functools
import inspect
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

from checkpoint_io.errors import CheckpointError
from sharding_policies import log

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_POLL_SECONDS = 0.05
_current: contextvars.ContextVar[Task[Any] | None] = contextvars.ContextVar("task", default=None)


class Cancelled(BaseException):
    """Unwinds a task whose caller was interrupted."""


class Task(Generic[Result]):
    """A call on a new thread, which has the context variables of the thread that made the task.

    The job runs at most once, and `done` is set last. Then `on_done` runs on the same thread.
    """

    def __init__(self, job: Callable[[], Result], on_done: Callable[[], object] = int) -> None:
        self.done = False
        self.error: BaseException | None = None
        self.cancelled = False
        self._jobs = [job]  # Taken by the thread, or by `cancel` if that comes first.
        self._on_done = on_done
        self._context = contextvars.copy_context()
        self._process = os.getpid()
        self._ending = threading.Lock()
        self._ending.acquire()

    def start(self, name: str) -> None:
        """Starts the thread. If Python can start no more threads, runs the job on the caller's."""

        def launch() -> None:
            try:
                threading.Thread(target=self._run, name=name, daemon=False).start()
            except RuntimeError:
                self._run()

        try:
            if sys.is_finalizing():
                raise RuntimeError("the interpreter is exiting")
            # `Thread.start` can be interrupted while it holds a lock. This call is a single step.
            _thread.start_new_thread(launch, ())
        except RuntimeError as error:
            log.info("Working without a thread: %r", error)
            self._run()

    def _run(self) -> None:
        try:
            jobs = [self._jobs.pop()]
        except IndexError:
            return  # It was cancelled.
        self._context.run(_current.set, self)
        try:
            self._value = self._context.run(jobs.pop())  # Nothing keeps the job's memory alive.
        except BaseException as error:
            self.error = error
        self.done = True
        self._ending.release()
        self._context.run(self._on_done)

    def cancel(self) -> None:
        """Makes the job stop at its next `stop_if_cancelled`, or never begin."""
        self.cancelled = True
        try:
            self._jobs.pop()
        except IndexError:
            return  # It has begun.
        self.error, self.done = Cancelled(), True

    def wait(self, seconds: float | None = None) -> bool:
        """Waits for the job to end, and returns whether it ended in time."""
        deadline = None if seconds is None else time.monotonic() + seconds
        while not self.done:
            if os.getpid() != self._process:
                raise CheckpointError("This call began before a fork, and goes on in the parent.")
            left = _POLL_SECONDS if deadline is None else deadline - time.monotonic()
            if left <= 0:
                return False
            # The lock only cuts the sleep short, so an interrupt that leaves it held does no harm.
            if self._ending.acquire(timeout=min(left, _POLL_SECONDS)):
                self._ending.release()
        return True

    def result(self) -> Result:
        """Returns the finished job's result, or raises its error."""
        if self.error is not None:
            raise self.error
        return self._value


def shielded(job: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Makes a function run off the main thread, so that signal handlers run but cannot cut into it.

    If a handler raises, the job is cancelled, and the error propagates once the job has cleaned up.
    A second error propagates at once, and the job cleans up by itself.
    """

    @functools.wraps(job)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        # A task is on the main thread only if Python would start no other.
        if threading.get_ident() != threading.main_thread().ident or _current.get():
            return job(*args, **kwargs)
        task = Task(functools.partial(job, *args, **kwargs))
        try:
            task.start("shardwright-work")
            task.wait()
        except BaseException:
            task.cancel()
            task.wait()
            raise
        return task.result()

    return call


def stop_if_cancelled() -> None:
    """Raises `Cancelled` if the current task has been cancelled."""
    task = _current.get()
    if task is not None and task.cancelled:
        raise Cancelled("interrupted")


def in_signal_handler() -> bool:
    """Whether this call comes from a signal handler, which has interrupted unrelated code."""
    codes = set()
    for handler in filter(callable, map(signal.getsignal, signal.valid_signals())):
        function: Any = getattr(handler, "func", handler)  # Unwraps a `functools.partial`.
        codes.add(getattr(function, "__code__", None) or getattr(function.__call__, "__code__", 0))
    return any(frame.f_code in codes for frame, _ in traceback.walk_stack(inspect.currentframe()))
