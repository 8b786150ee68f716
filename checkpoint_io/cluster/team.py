"""How the workers of a cluster talk during one collective call."""

from __future__ import annotations

import abc
import contextlib
import json
import math
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

from checkpoint_io.errors import CheckpointError, Fault
from checkpoint_io.runtime.tasks import stop_if_cancelled
from sharding_policies.errors import listing

Message = dict[str, Any]
DEFAULT_TIMEOUT = 300.0


def require_timeout(seconds: float) -> float:
    """Checks a `cluster_timeout`."""
    if not 0 < seconds < math.inf:
        raise ValueError(f"cluster_timeout must be positive seconds, but is {seconds!r}.")
    return seconds


class Board(abc.ABC):
    """A store of write-once values that all workers reach, with keys private to one call.

    Its methods raise `ConnectionError` if the first worker, which hosts it, does not answer.
    """

    names: Sequence[str]  # Of the workers. The first is the leader.
    rank: int

    @abc.abstractmethod
    def put(self, key: str, value: str) -> bool:
        """Sets a key, unless it is set. Returns whether this call did."""

    @abc.abstractmethod
    def get(self, key: str, seconds: float) -> str | None:
        """Waits for a key; None if it has not come in time."""

    @abc.abstractmethod
    def forget_earlier(self) -> None:
        """Frees the keys of the call before, once all workers have reached this one."""


class _NoBoard(Board):
    names, rank = ("This process",), 0

    def put(self, key: str, value: str) -> bool:
        return True

    def get(self, key: str, seconds: float) -> str | None:
        return None

    def forget_earlier(self) -> None:
        """Nothing is kept, since nobody listens."""


class Team:
    """A stream of messages from each worker to the leader, and one from the leader to all.

    A worker counts as lost once it has been silent for `timeout` seconds while it is waited for.
    One that makes progress says so, so a long save is no fault.
    """

    def __init__(self, board: Board, timeout: float) -> None:
        self._board = board
        self._timeout = timeout
        self.rank, self.size, self.names = board.rank, len(board.names), board.names
        self.leads = board.rank == 0
        self._sent = 0
        self._read = [0] * self.size
        self._last_sent = time.monotonic()
        self._lock = threading.Lock()

    @classmethod
    def alone(cls) -> Team:
        """The team of a single process."""
        return cls(_NoBoard(), DEFAULT_TIMEOUT)

    def send(self, message: Message) -> None:
        """Sends to the leader, or as the leader to all."""
        with self._lock:
            self._reach(self._board.put, f"{self.rank}/{self._sent}", json.dumps(message))
            self._sent += 1
            self._last_sent = time.monotonic()

    def beat(self) -> None:
        """Says, now and then, that this worker is making progress."""
        if time.monotonic() - self._last_sent > self._timeout / 4:
            self.send({"beat": True})

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        """Keeps beating through work that does not report its progress, such as a restore."""
        done = threading.Event()

        def keep_beating() -> None:
            with contextlib.suppress(_Relayed):  # The next exchange reports a lost leader.
                while not done.wait(self._timeout / 8):
                    self.beat()

        if self.size > 1:
            threading.Thread(target=keep_beating, name="shardwright-beat", daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def receive(self, rank: int = 0) -> Message:
        """The next message of a worker. Raises its failure, or that it is lost."""
        # Workers wait longer than the leader, so that they hear from it who is lost.
        patience = self._timeout * (1 if self.leads else 1.5)
        deadline = time.monotonic() + patience
        while (left := deadline - time.monotonic()) > 0:
            stop_if_cancelled()
            key = f"{rank}/{self._read[rank]}"
            text = self._reach(self._board.get, key, min(left, self._timeout / 8, 1))
            if self.leads:
                self.beat()
            if text is None:
                continue
            self._read[rank] += 1
            message: Message = json.loads(text)
            if "failure" in message:
                raise _Relayed(message["failure"], Fault[message["fault"]])
            if "beat" not in message:
                return message
            deadline = time.monotonic() + patience
        raise _Relayed(
            f"{self.names[rank]} has been silent for {patience:g} s. It died or stalled, or it did "
            "not make the same call as the other workers.",
            Fault.TIMEOUT,
        )

    def gather(self, own: Message) -> list[Message]:
        """As the leader, one message of each worker."""
        messages = [own, *(self.receive(rank) for rank in range(1, self.size))]
        self._reach(self._board.forget_earlier)
        return messages

    def exchange(self, own: Message) -> list[Message]:
        """Gives every worker the message of each."""
        with self.telling():
            if not self.leads:
                self.send(own)
                return list(self.receive()["all"])
            self.send({"all": (messages := self.gather(own))})
            return messages

    def agree(self, facts: Message) -> None:
        """Raises on every worker unless all have the same variables, as `facts` describe them."""
        found = self.exchange(facts)
        pairs = zip(self.names, found, strict=True)
        if others := [name for name, theirs in pairs if theirs != found[0]]:
            raise _Relayed(
                f"The workers disagree on the plan: the variables, dtypes or shapes of "
                f"{listing(others)} and of {self.names[0]} differ."
            )

    def await_commit(self) -> None:
        """As another worker, waits for the leader's word that the save is committed."""
        try:
            self.receive()
        except _Relayed as error:
            # Giving up must keep a slow leader from committing. If it has begun to, hear it out.
            if error._fault is not Fault.TIMEOUT or error.unreachable or self.decide("abort"):
                raise
            self.receive()

    def decide(self, verdict: str) -> bool:
        """Settles once whether the call commits or gives up. Returns whether `verdict` stands."""
        return bool(self._reach(self._board.put, "verdict", verdict)) or (
            self._reach(self._board.get, "verdict", self._timeout) == verdict
        )

    @contextlib.contextmanager
    def telling(self) -> Iterator[None]:
        """Lets the other workers know of a failure, so that they need not wait."""
        try:
            yield
        except BaseException as error:
            self._tell(error)
            raise

    def _tell(self, error: BaseException) -> None:
        text = str(error)
        if not isinstance(error, _Relayed):
            text = f"{self.names[self.rank]} failed: {text or type(error).__name__}"
        fault = error._fault if isinstance(error, CheckpointError) else Fault.OTHER
        if not getattr(error, "unreachable", False):
            try:
                self.send({"failure": text, "fault": fault.name})
            except _Relayed as unheard:
                error.__context__ = error.__context__ or unheard

    def _reach(self, request: Any, *arguments: Any) -> Any:
        try:
            return request(*arguments)
        except ConnectionError as error:
            lost = _Relayed(
                f"{self.names[0]}, which coordinates, died or stalled: {error}", Fault.TIMEOUT
            )
            lost.unreachable = True
            raise lost from None


class _Relayed(CheckpointError):
    """A failure whose message names its worker already."""

    unreachable = False


_Relayed.__name__ = _Relayed.__qualname__ = "CheckpointError"
