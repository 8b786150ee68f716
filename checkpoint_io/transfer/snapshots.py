"""Holds what lies on accelerators for a background save: there if it fits, else on the host."""

from __future__ import annotations

import os
from collections.abc import Sequence

import numpy as np

from checkpoint_io.errors import CheckpointError
from checkpoint_io.runtime.budget import Budget
from checkpoint_io.runtime.parallel import Bytes
from checkpoint_io.runtime.settings import Settings
from checkpoint_io.runtime.tasks import shielded
from checkpoint_io.transfer.downloads import Downloads, Feed
from checkpoint_io.transfer.links import Link
from checkpoint_io.transfer.sources import TILE_BYTES, DeviceSource, Source
from sharding_policies import dtypes, log
from sharding_policies.sizes import format_size

_STEP = 4 << 20
_MOST_THREADS = 16
# What the tiles on their way to the host take of the device.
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
    leaving = [each for link, own in by_link.items() for each in _keep(link, own, allowances[link])]
    if leaving:
        size = format_size(sum(source.info.nbytes for source in leaving))
        log.info("The background save holds %s of its snapshot on the host.", size)
        _move_to_host(leaving, settings.budget)


def _allowance(link: Link, sources: Sequence[DeviceSource], settings: Settings) -> float:
    """How many bytes may stay on a device."""
    if settings.snapshot == "host":
        return 0
    room, needed = link.room(), sum(source.info.nbytes for source in sources)
    if settings.snapshot == "auto":
        # The peak so far covers the training step, and the other half is for what is yet unseen.
        # It also covers the last snapshot, which should not make each one smaller than the last.
        spare = room.always - _IN_FLIGHT
        return max(spare / 2, min(link.last_snapshot, spare))
    if needed + _IN_FLIGHT > room.now:
        raise CheckpointError(
            f'snapshot="device" needs {format_size(needed + _IN_FLIGHT)} on {link.name}, which has '
            f'{format_size(int(room.now))} free. Nothing was saved. Use "auto" or "host".'
        )
    return needed


def _keep(link: Link, sources: Sequence[DeviceSource], allowance: float) -> list[DeviceSource]:
    """Holds sources on their device as far as the allowance goes, and returns the others."""
    staying, leaving, held = [], [], 0
    for source in sources:
        if held + source.info.nbytes <= allowance:
            staying.append(source)
            held += source.info.nbytes
        else:
            leaving.append(source)
    exposed = [source for source in staying if not source.is_steady]
    for source, copy in zip(exposed, link.duplicate([s.buffer for s in exposed]), strict=True):
        if copy is None:
            leaving.append(source)
            held -= source.info.nbytes
        else:
            source.buffer, source.is_steady = copy, True
    link.last_snapshot = held
    return leaving


def _move_to_host(sources: Sequence[DeviceSource], budget: Budget) -> None:
    """The copies are in ordinary memory, since a framework never gives pinned memory back."""
    downloads = Downloads([(source, source.info.box) for source in sources], budget)
    arrays = [np.empty(s.info.box.shape, dtypes.BY_NAME[s.info.dtype].numpy) for s in sources]
    steps: list[tuple[Feed, Bytes, int]] = []
    for feed, array in zip(downloads.feeds, arrays, strict=True):
        assert feed is not None
        flat = array.reshape(-1).view(np.uint8)
        steps += [(feed, flat[at : at + _STEP], at) for at in range(0, flat.size, _STEP)]
    downloads.run(
        steps,
        lambda step: [(step[0], step[2], step[2] + _STEP)],
        lambda step, _: step[0].fill(step[1], step[2]),
        min(os.cpu_count() or 1, _MOST_THREADS),
        2 * _STEP,
    )
    for source, array in zip(sources, arrays, strict=True):
        source.move_to_host(array)
