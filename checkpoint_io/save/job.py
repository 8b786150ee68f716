"""A save by several workers: each writes its own files, and the leader commits them all once."""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any

from checkpoint_io.bundle.entries import StoredPiece, StoredTensor
from checkpoint_io.bundle.index_writer import IndexWriter
from checkpoint_io.cluster.team import Message, Team
from checkpoint_io.errors import CheckpointError, Fault, explained
from checkpoint_io.runtime.settings import Settings
from checkpoint_io.runtime.tasks import shielded, stop_if_cancelled
from checkpoint_io.save.checks import check_entry_count, gather
from checkpoint_io.save.writer import write_shards
from checkpoint_io.storage import Location
from checkpoint_io.storage.base import Staging
from checkpoint_io.transfer.sources import Source
from sharding_policies import dtypes, geometry, limits
from sharding_policies.cover import find_cover_fault
from sharding_policies.errors import listing, printable
from sharding_policies.geometry import Box
from sharding_policies.tensors import Piece
from sharding_policies.validation import Layout

_AGREEMENTS = {"name": "prefix", "policy": "policy", "tensors": "variables, dtypes or shapes"}


@dataclasses.dataclass(frozen=True)
class Share:
    """What one worker writes, and a fingerprint of the tensors that all workers must have."""

    layout: Layout
    sources: Sequence[Source]
    fingerprint: str


@contextlib.contextmanager
def telling(team: Team | None) -> Iterator[None]:
    """Lets the other workers know if this one fails, so that they need not wait."""
    try:
        yield
    except BaseException as error:
        if team is not None:
            team.tell_failure(error)
        raise


@shielded
def write_together(
    team: Team, location: Location, share: Share, settings: Settings, record: str
) -> None:
    """Every worker calls this. It returns on all once the checkpoint is committed, or raises."""
    hello = {
        "name": os.path.basename(location.path),
        "policy": share.layout.policy,
        "tensors": share.fingerprint,
        "files": len(share.layout.shards),
    }

    def report_progress(done: int, total: int, own: Any = settings.progress) -> None:
        team.beat()
        if own is not None:
            own(done, total)

    settings = dataclasses.replace(settings, progress=report_progress)
    with contextlib.ExitStack() as closing, telling(team), explained("save", location.path):
        if team.leads:
            _lead(team, location, share, settings, hello, record, closing)
        else:
            _follow(team, location, share, settings, hello)


def _lead(
    team: Team,
    location: Location,
    share: Share,
    settings: Settings,
    hello: Message,
    record: str,
    closing: contextlib.ExitStack,
) -> None:
    hellos = team.gather(hello)
    for field, what in _AGREEMENTS.items():
        if others := [
            name for name, h in zip(team.names, hellos, strict=True) if h[field] != hello[field]
        ]:
            raise CheckpointError(
                f"The workers disagree on the plan: the {what} of {listing(others)} and of "
                f"{team.names[0]} differ. Every worker must make the same call with the same path."
            )
    firsts = list(itertools.accumulate((h["files"] for h in hellos), initial=0))
    if firsts[-1] > limits.MAX_SHARDS:
        raise CheckpointError(
            f"The workers plan {firsts[-1]:,} files; the limit is {limits.MAX_SHARDS:,}."
        )
    transaction = location.storage.begin(location.path, firsts[-1], settings.durable)
    closing.callback(transaction.close)
    team.send({"token": transaction.token, "firsts": firsts})
    reports = team.gather(_write(location, transaction, share, 0, settings))
    index = IndexWriter(merge_reports(reports), share.layout.policy, record)
    stop_if_cancelled()
    if not team.decide("commit"):
        raise CheckpointError(
            f"{team.names[0]} stalled until another worker gave up.", Fault.TIMEOUT
        )
    team.beat()
    transaction.commit(index.encode)
    team.send({"committed": True})


def _follow(
    team: Team, location: Location, share: Share, settings: Settings, hello: Message
) -> None:
    team.send(hello)
    start = team.receive()
    try:
        staging = location.storage.join(location.path, start["token"], settings.durable)
    except FileNotFoundError:
        raise CheckpointError(
            f"{team.names[team.rank]} shares no folder with {team.names[0]} at "
            f"{printable(os.path.dirname(location.path))}, or that worker has given up. "
            "Save to a file system or bucket that all workers see.",
            Fault.BAD_PATH,
        ) from None
    try:
        team.send(_write(location, staging, share, start["firsts"][team.rank], settings))
    except FileNotFoundError:
        team.receive()  # The leader has given up and removed the files; this raises its reason.
        raise
    try:
        team.receive()
    except CheckpointError as error:
        # Giving up must keep a slow leader from committing. If it has begun to, hear it out.
        if (
            error._fault is not Fault.TIMEOUT
            or getattr(error, "unreachable", False)
            or team.decide("abort")
        ):
            raise
        team.receive()


def _write(
    location: Location, staging: Staging, share: Share, first: int, settings: Settings
) -> Message:
    shards = dict(enumerate(share.layout.shards, start=first))
    pieces = write_shards(location.storage, staging, shards, share.sources, settings)
    return encode_report(gather(share.layout.tensors, pieces))


def encode_report(tensors: Sequence[StoredTensor]) -> Message:
    """What a worker has written, as JSON data."""
    rows = []
    for tensor in tensors:
        pieces = [
            [
                p.box.start,
                p.box.shape,
                p.shard,
                p.offset,
                p.size,
                p.crc,
                p.block_bytes,
                base64.b64encode(p.block_crcs).decode(),
                sorted(p.dashed),
            ]
            for p in tensor.pieces
        ]
        rows.append([tensor.key, tensor.dtype.name, tensor.shape, tensor.sharding, pieces])
    return {"tensors": rows}


def merge_reports(reports: Sequence[Message]) -> list[StoredTensor]:
    """Joins the workers' reports, and checks that together they hold every element once."""
    tensors: dict[str, StoredTensor] = {}
    for report in reports:
        for key, dtype, shape, sharding, pieces in report["tensors"]:
            if key not in tensors:
                tensors[key] = StoredTensor(key, dtypes.BY_NAME[dtype], tuple(shape), [], sharding)
            for start, lengths, *numbers, sums, dashed in pieces:
                piece = StoredPiece(Box(start, lengths), *numbers)
                piece.block_crcs, piece.dashed = base64.b64decode(sums), frozenset(dashed)
                tensors[key].pieces.append(piece)
    for key, tensor in tensors.items():
        if fault := find_cover_fault(geometry.whole(tensor.shape), [p.box for p in tensor.pieces]):
            who = "several workers" if fault.repeated else "no worker"
            raise CheckpointError(
                f"The workers disagree on the plan: {who} wrote {Piece(key, fault.box)}."
            )
    check_entry_count(sum(len(t.pieces) + (len(t.pieces) > 1) for t in tensors.values()))
    return list(tensors.values())
