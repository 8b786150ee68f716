"""What workers have written, and how the leader joins it into one index."""

from __future__ import annotations

import base64
from collections.abc import Iterable, Sequence

from checkpoint_io.bundle.entries import StoredPiece, StoredTensor
from checkpoint_io.cluster.team import Message
from checkpoint_io.errors import CheckpointError
from checkpoint_io.save.checks import check_entry_count
from sharding_policies import dtypes, geometry
from sharding_policies.cover import find_cover_fault
from sharding_policies.geometry import Box
from sharding_policies.tensors import Piece, TensorInfo


def by_tensor(
    infos: Sequence[TensorInfo], pieces: Iterable[tuple[int, StoredPiece]]
) -> list[StoredTensor]:
    """Groups written pieces by tensor."""
    tensors: dict[str, StoredTensor] = {}
    for number, piece in pieces:
        info = infos[number]
        if info.key not in tensors:
            dtype = dtypes.BY_NAME[info.dtype]
            tensors[info.key] = StoredTensor(info.key, dtype, info.shape, [], info._sharding)
        tensors[info.key].pieces.append(piece)
    return list(tensors.values())


def encode(tensors: Sequence[StoredTensor], phases: Sequence[int]) -> Message:
    """A worker's report as JSON data: its pieces, and the audit phase of each of its files."""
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
                base64.b64encode(p.digests).decode(),
            ]
            for p in tensor.pieces
        ]
        rows.append([tensor.key, tensor.dtype.name, tensor.shape, tensor.sharding, pieces])
    return {"tensors": rows, "phases": phases}


def merge(reports: Sequence[Message]) -> list[StoredTensor]:
    """Joins the workers' reports, and checks that together they hold every element once."""
    tensors: dict[str, StoredTensor] = {}
    for report in reports:
        for key, dtype, shape, sharding, pieces in report["tensors"]:
            if key not in tensors:
                tensors[key] = StoredTensor(key, dtypes.BY_NAME[dtype], tuple(shape), [], sharding)
            for start, lengths, *numbers, sums, dashed, digests in pieces:
                piece = StoredPiece(Box(start, lengths), *numbers)
                piece.block_crcs, piece.dashed = base64.b64decode(sums), frozenset(dashed)
                piece.digests = base64.b64decode(digests)
                tensors[key].pieces.append(piece)
    for key, tensor in tensors.items():
        if fault := find_cover_fault(geometry.whole(tensor.shape), [p.box for p in tensor.pieces]):
            who = "several workers" if fault.repeated else "no worker"
            raise CheckpointError(
                f"The workers disagree on the plan: {who} wrote {Piece(key, fault.box)}."
            )
    check_entry_count(sum(len(t.pieces) + (len(t.pieces) > 1) for t in tensors.values()))
    return list(tensors.values())
