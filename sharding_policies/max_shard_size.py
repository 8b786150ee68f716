"""Files no larger than a cap."""

from __future__ import annotations

import bisect
from collections.abc import Sequence

from sharding_policies import geometry, limits
from sharding_policies.base import ShardingPolicy, warn_uncut
from sharding_policies.errors import PolicyError
from sharding_policies.sizes import parse_size
from sharding_policies.tensors import (
    Piece,
    TensorInfo,
    elements_within,
    piece_bytes,
    with_splittable,
)

# A gap below this fraction of the cap is not worth another slice.
_SMALLEST_GAP = 8


class MaxShardSizePolicy(ShardingPolicy):
    """Keeps every data file at or under `max_shard_size` bytes.

    A tensor that fits in a file is never cut. A larger one is cut into contiguous pieces, whole
    rows where a row fits. A tensor that is too large and cannot be cut gets a file of its own,
    with a warning.

    Apart from such files, a task has at most 2 * ceil(total / cap). If no uncut tensor or row is
    above cap / 8, every file but one is more than 7/8 full.

    Args:
        max_shard_size: Bytes, or text such as "500MB" or "1.5 GiB".
        stock_compatible: With False, also cuts dtypes that stock TensorFlow cannot reassemble,
            such as float16 and strings. Only Shardwright can then restore them.

    Raises:
        TypeError, ValueError: If `max_shard_size` is not a positive size.
    """

    def __init__(self, max_shard_size: int | str, *, stock_compatible: bool = True) -> None:
        self.max_shard_size = parse_size(max_shard_size, "max_shard_size")
        self.stock_compatible = stock_compatible

    def plan(self, tensors: Sequence[TensorInfo]) -> list[list[Piece]]:
        cap = self.max_shard_size
        fitting: list[TensorInfo] = []
        large: list[TensorInfo] = []
        uncut: list[TensorInfo] = []
        for tensor in with_splittable(tensors, self.stock_compatible):
            if tensor._measured and tensor.nbytes <= cap:
                fitting.append(tensor)
            elif tensor.splittable:
                large.append(tensor)
            else:
                uncut.append(tensor)
        if sum(min(t.nbytes // cap, t.box.size) for t in large) > limits.MAX_SHARDS:
            raise PolicyError(
                f"{self!r} needs more than the {limits.MAX_SHARDS:,} files that a checkpoint can "
                f"have, for {sum(t.nbytes for t in tensors):,} bytes. Raise max_shard_size."
            )
        files = _Files(cap)
        for tensor in sorted(fitting, key=lambda tensor: -tensor.nbytes):
            files.add(tensor.whole(), tensor.nbytes, files.best_fit(tensor.nbytes))
        alone = [tensor.whole() for tensor in uncut]
        for tensor in large:
            if too_large := _split_into(tensor, files):
                alone += too_large
                uncut.append(tensor)
        warn_uncut(
            self,
            uncut,
            "cannot split some tensors to fit the cap, and gives each a file of its own",
            "Raise max_shard_size" if all(t._measured for t in uncut) else "Save eagerly",
        )
        return files.pieces + [[piece] for piece in alone]

    @property
    def description(self) -> str:
        return f"Files of at most {self.max_shard_size:,} bytes"

    def __repr__(self) -> str:
        opt_out = "" if self.stock_compatible else ", stock_compatible=False"
        return f"{type(self).__name__}({self.max_shard_size}{opt_out})"


class _Files:
    """The files planned so far. `gaps` has an entry for each file, and stays sorted."""

    def __init__(self, cap: int) -> None:
        self.cap = cap
        self.pieces: list[list[Piece]] = []
        self.gaps: list[tuple[int, int]] = []  # Free bytes and file number.

    def best_fit(self, nbytes: int) -> int:
        """The position of the smallest gap that holds `nbytes`; past the end if none does."""
        return bisect.bisect_left(self.gaps, (nbytes, 0))

    def add(self, piece: Piece, nbytes: int, gap: int) -> None:
        """Adds a piece to the file of `gaps[gap]`, or to a new file if `gap` is past the end."""
        if gap < len(self.gaps):
            free, number = self.gaps.pop(gap)
        else:
            free, number = self.cap, len(self.pieces)
            self.pieces.append([])
        self.pieces[number].append(piece)
        bisect.insort(self.gaps, (free - nbytes, number))


def _split_into(tensor: TensorInfo, files: _Files) -> list[Piece]:
    """Cuts a tensor into the widest gaps, then new files. Returns the elements over the cap."""
    too_large, position = [], 0
    while position < tensor.box.size:
        most = elements_within(tensor, position, files.cap)
        box, row = geometry.run_at(tensor.box, position, max(most, 1))
        if most:
            gap = len(files.gaps)
            free = files.gaps[-1][0] if files.gaps else 0
            fit = elements_within(tensor, position, free)
            if fit >= row and free * _SMALLEST_GAP >= files.cap:
                box, _ = geometry.run_at(tensor.box, position, fit)
                gap -= 1
            files.add(Piece(tensor.key, box), piece_bytes(tensor, box), gap)
        else:
            too_large.append(Piece(tensor.key, box))
        position += box.size
    return too_large
