"""Decides which files to reuse, and where the rest goes, so that a long run does not fragment.

Every file, reused or new, holds a part of one file of the policy's plan for a full save. Whatever
the policy keeps apart therefore stays apart, and no file outgrows its cap.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Collection, Mapping, Sequence

from checkpoint_io.save.reuse.bases import Base
from checkpoint_io.save.reuse.matching import RowRange
from sharding_policies.validation import Cut

# The files that a worker may have beyond two for each that the policy plans.
SPARE_FILES = 30
# Unchanged bytes get a file of their own, unless the changed ones are this many times as large.
_SPLIT_RATIO = 32

Kept = dict[int, list[RowRange]]  # By the number of the file in the base.


def most_files(planned: int) -> int:
    """The most files that a worker may have, given how many the policy plans."""
    return 2 * planned + SPARE_FILES


def worth_keeping(ranges: Sequence[RowRange], base: Base) -> Kept:
    """The files with enough unchanged bytes to reuse, each with its ranges of one planned file."""
    groups: dict[int, dict[int, list[RowRange]]] = {}
    for part in ranges:
        if part.piece is not None:
            groups.setdefault(part.piece.shard, {}).setdefault(part.planned.file, []).append(part)
    kept = {}
    for shard, by_planned_file in sorted(groups.items()):
        own, size = max(by_planned_file.values(), key=_nbytes), base.stamps[shard].size
        # A file that loses much at once mixes frozen and trained weights, so it is split.
        most_unused = size // 2 if base.reader.header.is_reused(shard) else size // 4
        if size - _nbytes(own) <= most_unused:
            kept[shard] = own
    return kept


def arrange(
    ranges: Sequence[RowRange], kept: Mapping[int, list[RowRange]]
) -> tuple[Kept, list[list[Cut]]]:
    """The files that are reused within the bound on files, and the cuts of the new ones."""
    bound = most_files(len({part.planned.file for part in ranges}))
    order = sorted(kept, key=lambda shard: -_nbytes(kept[shard]))
    while True:
        written = _new_files(ranges, {part for shard in order for part in kept[shard]})
        excess = len(order) + len(written) - bound
        if excess <= 0:
            return {shard: kept[shard] for shard in sorted(order)}, written
        del order[-excess:]  # The smallest are merged, which costs the least.


def _new_files(ranges: Sequence[RowRange], reused: Collection[RowRange]) -> list[list[Cut]]:
    """The cuts of the new files. Unchanged rows go apart, so that the next save can reuse them."""
    by_planned_file = collections.defaultdict(list)
    for part in ranges:
        if part not in reused:
            by_planned_file[part.planned.file].append(part)
    files = []
    for own in by_planned_file.values():
        moved = [part for part in own if part.piece is not None]
        changed = [part for part in own if part.piece is None]
        is_split = _nbytes(moved) * _SPLIT_RATIO > _nbytes(changed)
        files += [_joined(group) for group in ([moved, changed] if is_split else [own]) if group]
    return files


def _joined(ranges: Sequence[RowRange]) -> list[Cut]:
    cuts = []
    for planned, own in itertools.groupby(ranges, lambda part: part.planned):
        joined: list[range] = []
        for part in own:
            follows = joined and joined[-1].stop == part.rows.start
            joined.append(range(joined.pop().start, part.rows.stop) if follows else part.rows)
        cuts += [Cut(planned.cut.tensor, planned.box(rows)) for rows in joined]
    return cuts


def _nbytes(ranges: Sequence[RowRange]) -> int:
    return sum(part.nbytes for part in ranges)
