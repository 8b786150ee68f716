"""A save from start to end: check, plan, write, commit."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Sequence

from checkpoint_io.bundle import entries
from checkpoint_io.bundle.entries import StoredPiece, StoredTensor
from checkpoint_io.bundle.index_writer import IndexWriter
from checkpoint_io.errors import CheckpointError, Fault, explained
from checkpoint_io.runtime.settings import Settings
from checkpoint_io.runtime.tasks import shielded, stop_if_cancelled
from checkpoint_io.save.writer import write_shards
from checkpoint_io.storage import Location, scheme_of
from checkpoint_io.storage.base import Transaction
from checkpoint_io.transfer.sources import Source
from sharding_policies import dtypes, geometry, limits
from sharding_policies.errors import printable
from sharding_policies.geometry import BoxIndex
from sharding_policies.tensors import TensorInfo
from sharding_policies.validation import Cut, Layout

# Writes some of the numbered shards by other means, and takes those out of the dict.
Delegate = Callable[[Transaction, dict[int, Sequence[Cut]]], list[tuple[int, StoredPiece]]]


def check_prefix(location: Location) -> None:
    """Refuses a prefix that names a folder, which would give files called just ".index"."""
    is_bucket = bool(scheme_of(location.path)) and location.path.count("/") < 3
    if is_bucket or os.path.basename(location.path) in ("", ".", ".."):
        raise CheckpointError(
            f"{printable(location.path)} names a folder, but a prefix is the start of the file "
            f"names, such as {printable(os.path.join(location.path, 'ckpt'))}.",
            Fault.BAD_PATH,
        )


def check_storable(layout: Layout) -> None:
    """Refuses, before anything is written, what a reader would refuse afterwards."""
    parts: dict[str, list[TensorInfo]] = {}
    for info in layout.tensors:
        parts.setdefault(info.key, []).append(info)
    for key, (first, *others) in parts.items():
        if problem := _problem(key, first, others):
            raise CheckpointError(f"Cannot save {printable(key)!r}: {problem}.")
    cuts = [cut for shard in layout.shards for cut in shard]
    sliced = {layout.tensors[n].key for n, box in cuts if box.shape != layout.tensors[n].shape}
    check_entry_count(len(cuts) + len(sliced))


def check_entry_count(count: int) -> None:
    """Refuses an index with too many entries: one for each piece and each sliced tensor."""
    if count > limits.MAX_ENTRIES:
        raise CheckpointError(
            f"The index would have {count:,} entries, over the limit of "
            f"{limits.MAX_ENTRIES:,}. Save fewer tensors or slices."
        )


def _problem(key: str, first: TensorInfo, others: Sequence[TensorInfo]) -> str:
    if not key or key[0] == "\0":
        return "the format reserves the empty key, and keys that start with a zero byte"
    if not key.isascii():
        try:
            entries.to_bytes(key)
        except UnicodeEncodeError:
            return "its key is not valid Unicode"
    if len(first.shape) > limits.MAX_RANK:
        return f"its rank is {len(first.shape)}, and the limit is {limits.MAX_RANK}"
    if not others and first.box.shape == first.shape:
        return ""
    if any((info.dtype, info.shape) != (first.dtype, first.shape) for info in others):
        return "its parts differ in dtype or full shape"
    boxes = [info.box for info in (first, *others)]
    index, ends = BoxIndex(boxes), geometry.whole(first.shape).stop
    if any(len(index.meeting(box)) != 1 for box in boxes):
        return "two of its parts hold the same elements"
    if any(sum(map(int.__lt__, box.stop, ends)) > limits.MAX_SLICED_RANK for box in boxes):
        return f"it is cut along more than {limits.MAX_SLICED_RANK} axes"
    return ""


def gather(
    infos: Sequence[TensorInfo], pieces: Iterable[tuple[int, StoredPiece]]
) -> list[StoredTensor]:
    """Sorts written pieces by tensor."""
    tensors: dict[str, StoredTensor] = {}
    for number, piece in pieces:
        info = infos[number]
        if info.key not in tensors:
            dtype = dtypes.BY_NAME[info.dtype]
            tensors[info.key] = StoredTensor(info.key, dtype, info.shape, [], info._sharding)
        tensors[info.key].pieces.append(piece)
    return list(tensors.values())


@shielded
def write_checkpoint(
    location: Location,
    layout: Layout,
    sources: Sequence[Source],
    settings: Settings,
    record: str = "",
    delegate: Delegate | None = None,
) -> None:
    """Writes the files of a checked layout and commits them, or leaves the prefix as it was."""
    # Even a checkpoint of nothing has a data file, so that tools find one.
    shards = dict(enumerate(layout.shards)) or {0: []}
    with explained("save", location.path):
        begun = location.storage.begin(location.path, len(shards), settings.durable)
        with contextlib.closing(begun) as transaction:
            pieces = delegate(transaction, shards) if delegate else []
            pieces += write_shards(location.storage, transaction, shards, sources, settings)
            index = IndexWriter(gather(layout.tensors, pieces), layout.policy, record)
            stop_if_cancelled()
            transaction.commit(index.encode)
