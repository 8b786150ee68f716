"""The byte budget that limits all staging and I/O of a call."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

# Both come out of the 64 MiB that the memory bound allows beyond the budget: the bytes of a tensor
# that a rewrite may hold under any budget, and the bytes for I/O threads when the budget is full.
MIN_HELD_BYTES = 16 << 20
SPARE_BYTES = 24 << 20


class Budget:
    """Counts the bytes that a call holds in memory, and sizes its I/O threads to fit the rest.

    It has no lock and never blocks, so nested reads and signal handlers cannot deadlock on it.
    """

    def __init__(self, total: int) -> None:
        self.total = total
        # The most bytes to stage at once. A framework copies them, and reads continue meanwhile.
        self.batch = max(total // 4, 1 << 20)
        self._held: list[int] = []

    @contextlib.contextmanager
    def holding(self, nbytes: int) -> Iterator[None]:
        """Counts `nbytes` against the budget during the `with` block."""
        self._held.append(nbytes)
        try:
            yield
        finally:
            self._held.remove(nbytes)

    @contextlib.contextmanager
    def workers(self, most: int, bytes_each: int) -> Iterator[int]:
        """Reserves memory for as many workers as fit, at least one, and yields their number."""
        room = min(self.total, max(self.total - sum(self._held), SPARE_BYTES))
        count = max(min(most, room // max(bytes_each, 1)), 1)
        with self.holding(count * bytes_each):
            yield count
