"""A tensor that is held in blocks on a mesh, as sources."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from checkpoint_io.transfer.sources import DeviceSource, Source
from sharding_policies import dtypes, geometry, limits
from sharding_policies.geometry import Box, BoxIndex
from sharding_policies.mesh import Sharding, to_json
from sharding_policies.tensors import TensorInfo, with_details


class _Joined(Source):
    """The whole tensor, put together from its blocks one box at a time."""

    def __init__(self, blocks: Sequence[Source]) -> None:
        first = blocks[0].info
        self.info = TensorInfo(first.key, first.dtype, first.shape, None, first.device, first.task)
        self.info = with_details(self.info, _sharding=first._sharding)
        self._blocks = blocks
        self._index = BoxIndex([block.info.box for block in blocks])

    def read(self, box: Box) -> NDArray[Any]:
        values = np.empty(box.shape, dtypes.BY_NAME[self.info.dtype].numpy)
        for number, shared in self._index.overlapping(box):
            values[geometry.index_in(shared, box)] = self._blocks[number].read(shared)
        return values

    def on_devices(self) -> Sequence[DeviceSource]:
        return [source for block in self._blocks for source in block.on_devices()]

    def release(self) -> None:
        del self._blocks


def needs_joining(dtype: str, rank: int, stock_compatible: bool) -> bool:
    """Whether blocks must be written as one entry, for stock TensorFlow to read them."""
    return rank > limits.MAX_SLICED_RANK or (
        stock_compatible and not dtypes.BY_NAME[dtype].stock_reassembles
    )


def block_sources(
    blocks: Sequence[Source], sharding: Sharding | None, stock_compatible: bool
) -> Sequence[Source]:
    """The sources to save for the distinct blocks of one tensor, with its sharding recorded."""
    if len(blocks) > 1:
        info = blocks[0].info
        if info.dtype != "string" and needs_joining(info.dtype, len(info.shape), stock_compatible):
            blocks = [_Joined(blocks)]
    if sharding is not None:
        record = to_json(sharding)
        for block in blocks:
            block.info = with_details(block.info, _sharding=record)
    return blocks
