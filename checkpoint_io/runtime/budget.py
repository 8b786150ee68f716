"""The one byte budget that admits all staging and I/O of a call."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

# Both come out of the 64 MiB that the memory bound allows beyond the budget: what a rewrite may
# hold of a tensor under any budget, and what its threads may use while that fills the budget.
LEAST_HELD = 16 << 20
SPARE_BYTES = 24 << 20


class Budget:
    """A ledger. Whoever stages values enters them, and I/O gets as many threads as the rest allows.

    Nothing ever waits for it, so nested reads and signal handlers cannot deadlock on it.
    """

    def __init__(self, total: int) -> None:
        self.total = total
        # The most to stage at once. A framework copies it, and reads go on beside both.
        self.batch = max(total // 4, 1 << 20)
        self._held: list[int] = []

    @contextlib.contextmanager
    def holding(self, nbytes: int) -> Iterator[None]:
        """Enters bytes that are in memory for the length of the block."""
        self._held.append(nbytes)
        try:
            yield
        finally:
            self._held.remove(nbytes)

    @contextlib.contextmanager
    def workers(self, most: int, bytes_each: int) -> Iterator[int]:
        """Admits as many workers as there is room for, and always one."""
        room = min(self.total, max(self.total - sum(self._held), SPARE_BYTES))
        count = max(min(most, room // max(bytes_each, 1)), 1)
        with self.holding(count * bytes_each):
            yield count
