"""A checked plan: the files of a checkpoint and what is in each."""

from __future__ import annotations

import dataclasses

from sharding_policies.sizes import format_size
from sharding_policies.tensors import Piece


@dataclasses.dataclass(frozen=True)
class Shard:
    """A data file: the task that holds its tensors, its pieces, and its size in bytes.

    A file that is `reused` comes from an earlier checkpoint, and may hold more than its pieces.
    """

    task: str
    pieces: tuple[Piece, ...]
    nbytes: int
    reused: bool = False


@dataclasses.dataclass(frozen=True)
class Plan:
    """The layout of a checkpoint.

    Attributes:
        policy: The description of the policy that made the plan.
        shards: The data files in order, each with `task`, `pieces`, `nbytes` and `reused`.
    """

    policy: str
    shards: tuple[Shard, ...]

    @property
    def file_sizes(self) -> list[int]:
        """The size of each data file in bytes."""
        return [shard.nbytes for shard in self.shards]

    @property
    def written_bytes(self) -> int:
        """The size of the data files that are not reused."""
        return sum(shard.nbytes for shard in self.shards if not shard.reused)

    def __str__(self) -> str:
        total = format_size(sum(self.file_sizes))
        lines = [f"{self.policy}: {total} in {len(self.shards)} file(s)"]
        if reused := sum(shard.reused for shard in self.shards):
            lines[0] += f", {reused} reused; {format_size(self.written_bytes)} written"
        for number, shard in enumerate(self.shards):
            mark = ", reused" if shard.reused else ""
            lines.append(f"shard {number}: {format_size(shard.nbytes)}{mark}")
            lines += [f"  {piece}" for piece in shard.pieces]
        return "\n".join(lines)
