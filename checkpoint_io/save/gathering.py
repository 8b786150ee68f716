"""Reads ahead for a reshard whose new pieces cut across the stored ones.

A column of a stored matrix lies in every checksum block of it. Fetching a budget's worth of such
boxes in one go reads each block once for all of them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

from checkpoint_io.restore.reader import Reader
from checkpoint_io.restore.stored_source import StoredSource
from checkpoint_io.runtime.budget import Budget
from checkpoint_io.runtime.parallel import Scratch
from checkpoint_io.transfer.sources import Source
from checkpoint_io.transfer.targets import Request
from sharding_policies import dtypes
from sharding_policies.geometry import Box
from sharding_policies.validation import Cut

_WIDEST_ELEMENT = 16


def assign_rounds(
    cuts: Iterable[Cut], sources: Mapping[int, Source] | Sequence[Source], limit: int
) -> dict[int, int]:
    """Numbers the tensors that need gathering. The tensors of a round fit `limit` together."""
    boxes: dict[int, tuple[StoredSource, list[Box]]] = {}
    for tensor, box in cuts:
        if isinstance(source := sources[tensor], StoredSource):
            boxes.setdefault(tensor, (source, []))[1].append(box)
    crossed = [tensor for tensor, (source, own) in boxes.items() if source.is_crossed_by(own)]
    # In the order of the files' contents, so that a round is one range of each file.
    crossed.sort(key=lambda n: (-dtypes.BY_NAME[sources[n].info.dtype].itemsize, n))
    rounds, number, held = {}, 0, 0
    for tensor in crossed:
        nbytes = sources[tensor].info.nbytes
        if held + nbytes > limit:
            number, held = number + 1, 0
        rounds[tensor], held = number, held + nbytes
    return rounds


@contextlib.contextmanager
def gathered(
    cuts: Sequence[Cut], sources: Mapping[int, Source] | Sequence[Source], budget: Budget
) -> Iterator[None]:
    """Prefetches boxes. The `with` block must read each from its source once."""
    sizes = [box.size * dtypes.BY_NAME[sources[n].info.dtype].itemsize for n, box in cuts]
    held = sum(sizes) + _WIDEST_ELEMENT * len(sizes)
    buffer, position = Scratch().take(held), 0
    requests: dict[Reader, list[Request]] = {}
    for (tensor, box), size in zip(cuts, sizes, strict=True):
        if isinstance(source := sources[tensor], StoredSource):
            own = source.expect(box, buffer[position : position + size])
            requests.setdefault(source.reader, []).extend(own)
        position += size + -size % _WIDEST_ELEMENT
    del buffer  # It is freed when the last box has been read.
    with budget.holding(held):
        for reader in list(requests):
            reader.read(requests.pop(reader))
        yield
