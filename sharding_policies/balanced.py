"""A fixed number of files, even in size."""

from __future__ import annotations

import collections
import heapq
from collections.abc import Sequence

from sharding_policies import dtypes, geometry, limits
from sharding_policies.base import ShardingPolicy
from sharding_policies.tensors import (
    Piece,
    TensorInfo,
    elements_within,
    piece_bytes,
    with_splittable,
)

# Keeping rows and small tensors whole may move a cut by up to this fraction of a file.
_TOLERANCE = 200


class BalancedPolicy(ShardingPolicy):
    """Makes `num_shards` files for each task, as even as the tensors allow.

    Tensors that cannot be cut are spread first, largest to smallest. The other tensors then level
    the files, to within 1% or one element, and at most `num_shards - 1` of them are cut. There are
    fewer files only if there are fewer elements and uncuttable tensors than `num_shards`.

    Args:
        num_shards: The number of files for each task.
        stock_compatible: As for `MaxShardSizePolicy`.

    Raises:
        TypeError, ValueError: If `num_shards` is not a whole number from 1 to 99,998.
    """

    num_shards: int

    def __init__(self, num_shards: int, *, stock_compatible: bool = True) -> None:
        if isinstance(num_shards, bool) or not hasattr(num_shards, "__index__"):
            raise TypeError(f"num_shards must be a whole number, but is {num_shards!r}.")
        if not 1 <= num_shards <= limits.MAX_SHARDS:
            raise ValueError(f"num_shards must be 1 to {limits.MAX_SHARDS:,}, but is {num_shards}.")
        self.num_shards = int(num_shards)
        self.stock_compatible = stock_compatible

    def plan(self, tensors: Sequence[TensorInfo]) -> list[list[Piece]]:
        tensors = with_splittable(tensors, self.stock_compatible)
        files: list[list[Piece]] = [[] for _ in range(self.num_shards)]
        loads = [(0, 0, number) for number in range(self.num_shards)]
        for tensor in sorted((t for t in tensors if not t.splittable), key=lambda t: -t.nbytes):
            load, count, number = loads[0]
            files[number].append(tensor.whole())
            heapq.heapreplace(loads, (load + tensor.nbytes, count + 1, number))

        stream = _Stream([tensor for tensor in tensors if tensor.splittable])
        left = sum(tensor.nbytes for tensor in tensors)
        empty = sum(not file for file in files)
        # Fullest first: a file already above the average takes nothing and drops out of it.
        for done, (load, count, number) in enumerate(sorted(loads, key=lambda x: (-x[0], -x[1]))):
            files_left = self.num_shards - done
            level = -(-left // files_left)
            empty -= not count
            taken = stream.take(
                files[number],
                nbytes=level - load if files_left > 1 else None,
                slack=level // _TOLERANCE,
                spare=empty,
            )
            left -= load + taken
        return files

    @property
    def description(self) -> str:
        return f"{self.num_shards} evenly sized files per task"

    def __repr__(self) -> str:
        opt_out = "" if self.stock_compatible else ", stock_compatible=False"
        return f"{type(self).__name__}({self.num_shards}{opt_out})"


class _Stream:
    """The elements of all splittable tensors as a single sequence, widest dtypes first."""

    def __init__(self, tensors: Sequence[TensorInfo]) -> None:
        self._tensors = collections.deque(
            sorted(tensors, key=lambda tensor: -(dtypes.BY_NAME[tensor.dtype].itemsize or 1 << 30))
        )
        self._position = 0
        self._elements = sum(tensor.box.size for tensor in tensors)

    def take(self, file: list[Piece], nbytes: int | None, slack: int, spare: int) -> int:
        """Moves about `nbytes` (None for all) into `file`, and returns the bytes moved.

        At least `spare` elements are left for the files that are still empty.
        """
        taken = 0
        while self._tensors:
            tensor, first = self._tensors[0], self._position
            last = tensor.box.size
            if nbytes is not None:
                last = _cut_point(tensor, first, max(nbytes - taken, 0), slack)
            last = min(last, first + self._elements - spare)
            last = max(last, first if file else first + 1)  # An empty file takes an element.
            for box in geometry.runs(tensor.box, first, last):
                file.append(Piece(tensor.key, box))
                taken += piece_bytes(tensor, box)
            self._elements -= last - first
            self._position = last % tensor.box.size
            if last < tensor.box.size:
                break
            self._tensors.popleft()
        return taken


def _cut_point(tensor: TensorInfo, first: int, nbytes: int, slack: int) -> int:
    """The row-major position `nbytes` past `first`, moved within `slack` to keep rows whole."""
    latest = first + elements_within(tensor, first, nbytes + slack)
    if latest == tensor.box.size:
        return latest
    earliest = first + elements_within(tensor, first, max(nbytes - slack, 0))
    ideal = first + elements_within(tensor, first, nbytes)
    for step in (tensor.box.size, *geometry.strides(tensor.box.shape)):
        nearest = (ideal + step // 2) // step * step
        if earliest <= nearest <= latest:
            return nearest
    return ideal
