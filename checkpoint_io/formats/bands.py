"""Reads tensors in row-major order, in few passes even if they are stored as column slices."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from checkpoint_io.restore.reader import Reader
from checkpoint_io.runtime.budget import MIN_HELD_BYTES
from checkpoint_io.runtime.parallel import Scratch
from checkpoint_io.runtime.settings import Meter
from checkpoint_io.transfer.targets import Match
from sharding_policies import geometry
from sharding_policies.geometry import Box


def side_by_side(
    tensors: Sequence[tuple[Reader, Match]], most: int, meter: Meter | None
) -> Iterator[tuple[Box, list[NDArray[Any]]]]:
    """Yields each box of up to `most` elements with every tensor's values in it.

    A few rows lie in a checksum block of every column slice, so such tensors are fetched in bands
    that fill the budget. The arrays are valid until the next step. `meter` counts the first tensor.
    """
    whole, budget = tensors[0][1].box, tensors[0][0].settings.budget.total
    for reader, match in tensors:
        reader.check(match.requests(whole))
    buffers = {n: Scratch() for n, (r, m) in enumerate(tensors) if r.crosses(m.stored, [whole])}
    width = sum(tensors[n][1].dtype.itemsize for n in buffers)
    band_size = max(budget, MIN_HELD_BYTES) // width if width else whole.size

    def read(number: int, box: Box, out: NDArray[Any]) -> NDArray[Any]:
        reader, match = tensors[number]
        with reader.settings.budget.holding(min(band_size, whole.size) * width):
            reader.read(match.requests(box, out), None if number else meter)
        return out

    for band in geometry.runs(whole, 0, whole.size, band_size):
        held = {}
        for number, buffer in buffers.items():
            dtype = tensors[number][1].dtype
            memory = buffer.take(min(band_size, whole.size) * dtype.itemsize).view(dtype.numpy)
            held[number] = read(number, band, memory[: band.size].reshape(band.shape))
        for box in geometry.runs(band, 0, band.size, min(most, 1 << 18) if width else most):
            arrays = [
                held[number][geometry.index_in(box, band)]
                if number in held
                else read(number, box, np.empty(box.shape, match.dtype.numpy))
                for number, (_, match) in enumerate(tensors)
            ]
            yield box, arrays
