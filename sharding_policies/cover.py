"""Checks that boxes cover a region exactly once, in time linear in their number."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence

from sharding_policies.geometry import Box, intersect


@dataclasses.dataclass(frozen=True)
class CoverFault:
    """Elements that are in no box, or in more than one."""

    box: Box
    repeated: bool


def find_cover_fault(region: Box, boxes: Sequence[Box]) -> CoverFault | None:
    """Returns the first gap or overlap among `boxes`, which must lie inside `region`.

    A box is a signed sum of the orthants that begin at its corners. The boxes add up to the
    region exactly when all corners cancel, and the first corner left over is an element that is
    covered wrongly.
    """
    if not region.size or (len(boxes) == 1 and boxes[0] == region):
        return None
    ends = region.stop
    weights: collections.Counter[tuple[int, ...]] = collections.Counter({region.start: -1})
    for box in boxes:
        corners = [(box.start, 1)]
        for axis, stop in enumerate(box.stop):
            if stop < ends[axis]:  # An orthant that begins past the region adds nothing to it.
                corners += [((*at[:axis], stop, *at[axis + 1 :]), -sign) for at, sign in corners]
        if box.size:
            for corner, sign in corners:
                weights[corner] += sign
    point = min((corner for corner, weight in weights.items() if weight), default=None)
    if point is None:
        return None
    element = Box(point, (1,) * len(point))
    if weights[point] < 0:
        return CoverFault(_grow_gap(element, region, boxes), repeated=False)
    first, second, *_ = (box for box in boxes if intersect(box, element))
    return CoverFault(intersect(first, second) or element, repeated=True)


def _grow_gap(gap: Box, region: Box, boxes: Sequence[Box]) -> Box:
    """Grows an uncovered box along each axis until it reaches a covered element."""
    for axis in reversed(range(len(gap.shape))):
        shape = list(gap.shape)
        shape[axis] = region.stop[axis] - gap.start[axis]
        reach = Box(gap.start, shape)
        edges = (shared.start[axis] for box in boxes if (shared := intersect(box, reach)))
        shape[axis] = min(edges, default=region.stop[axis]) - gap.start[axis]
        gap = Box(gap.start, shape)
    return gap
