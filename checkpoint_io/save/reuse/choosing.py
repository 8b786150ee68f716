"""Decides which files to reuse, and where the rest goes, so that a long run does not decay.

Every file, reused or new, holds a part of one file of the policy's plan for a full save. Whatever
the policy keeps apart therefore stays apart, and no file outgrows its cap.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Collection, Mapping, Sequence

from checkpoint_io.save.reuse.bases import Base
from checkpoint_io.save.reuse.matching import Run
from sharding_policies.validation import Cut

# The files that a worker may have beyond two for each that the policy plans.
SPARE_FILES = 30
# Unchanged bytes get a file of their own, unless the changed ones are this many times as large.
_WORTH_A_FILE = 32

Kept = dict[int, list[Run]]  # By the number of the file in the base.


def most_files(planned: int) -> int:
    """The bound on a worker's files."""
    return 2 * planned + SPARE_FILES


def worth_keeping(runs: Sequence[Run], base: Base) -> Kept:
    """The files that are in use enough, each with its runs that belong to one planned file."""
    groups: dict[int, dict[int, list[Run]]] = {}
    for run in runs:
        if run.piece is not None:
            groups.setdefault(run.piece.shard, {}).setdefault(run.planned.file, []).append(run)
    kept = {}
    for shard, by_planned_file in sorted(groups.items()):
        own, size = max(by_planned_file.values(), key=_nbytes), base.stamps[shard].size
        # A file that loses much at once holds frozen and trained weights. Parting them ends that.
        most_dead = size // 2 if base.reader.header.is_reused(shard) else size // 4
        if size - _nbytes(own) <= most_dead:
            kept[shard] = own
    return kept


def arrange(runs: Sequence[Run], kept: Mapping[int, list[Run]]) -> tuple[Kept, list[list[Cut]]]:
    """The files that are reused within the bound on files, and the cuts of the new ones."""
    bound = most_files(len({run.planned.file for run in runs}))
    order = sorted(kept, key=lambda shard: -_nbytes(kept[shard]))
    while True:
        written = _new_files(runs, {run for shard in order for run in kept[shard]})
        excess = len(order) + len(written) - bound
        if excess <= 0:
            return {shard: kept[shard] for shard in sorted(order)}, written
        del order[-excess:]  # The smallest are merged, which costs the least.


def _new_files(runs: Sequence[Run], reused: Collection[Run]) -> list[list[Cut]]:
    """What has not changed but must move goes apart from what has, so that it can then stay."""
    by_planned_file = collections.defaultdict(list)
    for run in runs:
        if run not in reused:
            by_planned_file[run.planned.file].append(run)
    files = []
    for own in by_planned_file.values():
        moved = [run for run in own if run.piece is not None]
        changed = [run for run in own if run.piece is None]
        apart = _nbytes(moved) * _WORTH_A_FILE > _nbytes(changed)
        files += [_joined(group) for group in ([moved, changed] if apart else [own]) if group]
    return files


def _joined(runs: Sequence[Run]) -> list[Cut]:
    cuts = []
    for planned, own in itertools.groupby(runs, lambda run: run.planned):
        ranges: list[range] = []
        for run in own:
            follows = ranges and ranges[-1].stop == run.rows.start
            ranges.append(range(ranges.pop().start, run.rows.stop) if follows else run.rows)
        cuts += [Cut(planned.cut.tensor, planned.box(rows)) for rows in ranges]
    return cuts


def _nbytes(runs: Sequence[Run]) -> int:
    return sum(run.nbytes for run in runs)
