"""Snapshots values on accelerators for a background save: there if they fit, else on the host."""

from __future__ import annotations

import os
from collections.abc import Sequence

import numpy as np

from checkpoint_io.errors import CheckpointError
from checkpoint_io.runtime.budget import Budget
from checkpoint_io.runtime.parallel import Bytes
from checkpoint_io.runtime.settings import Settings
from checkpoint_io.runtime.tasks import shielded
from checkpoint_io.transfer.downloads import BoxStream, Downloads
from checkpoint_io.transfer.links import Link
from checkpoint_io.transfer.sources import TILE_BYTES, DeviceSource, Source
from sharding_policies import dtypes, log
from sharding_policies.sizes import format_size

_STEP = 4 << 20
_MOST_THREADS = 16
# The device memory taken by the tiles that are being copied to the host.
_IN_FLIGHT = 4 * TILE_BYTES[0]


def hold_snapshot(sources: Sequence[Source], settings: Settings) -> None:
    """Makes the sources outlast any later update or donation."""
    by_link: dict[Link, list[DeviceSource]] = {}
    for block in dict.fromkeys(each for source in sources for each in source.on_devices()):
        by_link.setdefault(block.link, []).append(block)
    if by_link:
        _hold(by_link, settings)


@shielded
def _hold(by_link: dict[Link, list[DeviceSource]], settings: Settings) -> None:
    allowances = {link: _allowance(link, own, settings) for link, own in by_link.items()}
    to_host = [
        each
        for link, own in by_link.items()
        for each in _keep_on_device(link, own, allowances[link])
    ]
    if to_host:
        size = format_size(sum(source.info.nbytes for source in to_host))
        log.info("The background save holds %s of its snapshot on the host.", size)
        _move_to_host(to_host, settings.budget)


def _allowance(link: Link, sources: Sequence[DeviceSource], settings: Settings) -> float:
    """How many bytes may stay on a device."""
    if settings.snapshot == "host":
        return 0
    free, needed = link.free_memory(), sum(source.info.nbytes for source in sources)
    if settings.snapshot == "auto":
        # The peak so far covers the training step, and half of the rest is left as a margin.
        # The peak also covers the last snapshot, which must not shrink the next one.
        spare = free.always - _IN_FLIGHT
        return max(spare / 2, min(link.last_snapshot, spare))
    if needed + _IN_FLIGHT > free.now:
        raise CheckpointError(
            f'snapshot="device" needs {format_size(needed + _IN_FLIGHT)} on {link.name}, which has '
            f'{format_size(int(free.now))} free. Nothing was saved. Use "auto" or "host".'
        )
    return needed


def _keep_on_device(
    link: Link, sources: Sequence[DeviceSource], allowance: float
) -> list[DeviceSource]:
    """Holds sources on their device as far as the allowance goes, and returns the others."""
    on_device, to_host, held = [], [], 0
    for source in sources:
        if held + source.info.nbytes <= allowance:
            on_device.append(source)
            held += source.info.nbytes
        else:
            to_host.append(source)
    mutable = [source for source in on_device if not source.is_immutable]
    for source, copy in zip(mutable, link.duplicate([s.buffer for s in mutable]), strict=True):
        if copy is None:
            to_host.append(source)
            held -= source.info.nbytes
        else:
            source.buffer, source.is_immutable = copy, True
    link.last_snapshot = held
    return to_host


def _move_to_host(sources: Sequence[DeviceSource], budget: Budget) -> None:
    """Moves sources to ordinary host memory, since a framework never frees pinned memory."""
    downloads = Downloads([(source, source.info.box) for source in sources], budget)
    arrays = [np.empty(s.info.box.shape, dtypes.BY_NAME[s.info.dtype].numpy) for s in sources]
    steps: list[tuple[BoxStream, Bytes, int]] = []
    for stream, array in zip(downloads.streams, arrays, strict=True):
        assert stream is not None
        flat = array.reshape(-1).view(np.uint8)
        steps += [(stream, flat[at : at + _STEP], at) for at in range(0, flat.size, _STEP)]
    downloads.run(
        steps,
        lambda step: [(step[0], step[2], step[2] + _STEP)],
        lambda step, _: step[0].fill(step[1], step[2]),
        min(os.cpu_count() or 1, _MOST_THREADS),
        2 * _STEP,
    )
    for source, array in zip(sources, arrays, strict=True):
        source.move_to_host(array)
