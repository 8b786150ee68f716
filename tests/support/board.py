"""A cluster's message board in memory, for workers that are threads."""

import threading

from checkpoint_io.cluster.team import Board


class MemoryBoard(Board):
    def __init__(self, rank, names, values, changed):
        self.rank, self.names = rank, names
        self._values, self._changed = values, changed

    @classmethod
    def for_team(cls, size):
        shared = [f"worker {rank}" for rank in range(size)], {}, threading.Condition()
        return [cls(rank, *shared) for rank in range(size)]

    def put(self, key, value):
        with self._changed:
            fresh = key not in self._values
            self._values.setdefault(key, value)
            self._changed.notify_all()
        return fresh

    def get(self, key, seconds):
        with self._changed:
            self._changed.wait_for(lambda: key in self._values, seconds)
            return self._values.get(key)

    def forget_earlier(self):
        """It serves one call."""
