"""Presents raw tensors in other formats' files as a checkpoint, so that one engine reads all."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Hashable, Iterator, Sequence
from typing import IO, Any

import numpy as np

from checkpoint_io.bundle.entries import Header, Index, StoredPiece, StoredTensor
from checkpoint_io.convert import bands
from checkpoint_io.errors import CheckpointError, Fault, FormatError, explained
from checkpoint_io.restore.reader import BundleReader
from checkpoint_io.runtime.settings import Meter, Settings
from checkpoint_io.storage import Location
from checkpoint_io.transfer.targets import Match
from sharding_policies import geometry, limits
from sharding_policies.dtypes import DType
from sharding_policies.errors import listing, printable


def raw_tensor(key: str, dtype: DType, shape: Any, file: int, offset: int) -> StoredTensor:
    """A tensor that lies in row-major order in a file, with no checksum."""
    if (
        not isinstance(shape, list | tuple)
        or len(shape) > limits.MAX_RANK
        or not all(type(n) is int and n >= 0 for n in shape)
        or geometry.whole([n or 1 for n in shape]).size >= 1 << 58
    ):
        raise FormatError(f"{printable(key)} has an impossible shape")
    box = geometry.whole(shape)
    piece = StoredPiece(box, file, offset, box.size * dtype.itemsize, crc=0, has_crc=False)
    return StoredTensor(key, dtype, box.shape, [piece])


class RawReader(BundleReader):
    """Reads raw tensors from numbered files."""

    def __init__(
        self,
        location: Location,
        settings: Settings,
        files: Sequence[str],
        tensors: Sequence[StoredTensor],
    ) -> None:
        self._files = files
        self._index = Index(Header(len(files)), {tensor.key: tensor for tensor in tensors})
        super().__init__(location, settings)

    def _read_index(self) -> tuple[Hashable, Index]:
        return None, self._index

    def data_path(self, shard: int) -> str:
        return self._files[shard]

    def is_current(self) -> bool:
        return True


def refuse_unfit(matches: Sequence[Match], holds: Any, name: str) -> None:
    """Names the tensors whose dtype a format cannot hold."""
    unfit = [f"{m.key} ({m.dtype.name})" for m in matches if not holds(m.dtype)]
    if unfit:
        raise CheckpointError(
            f"{name} cannot hold {printable(listing(unfit, 20))}. Use --exclude or --cast.",
            Fault.DTYPE,
        )


def copy_out(reader: BundleReader, match: Match, file: IO[bytes], meter: Meter) -> None:
    """Writes a tensor's elements in row-major order."""
    limit = min(reader.settings.budget.batch, 16 << 20)
    for _, (values,) in bands.side_by_side([(reader, match)], limit // match.dtype.itemsize, meter):
        file.write(values.reshape(-1).view(np.uint8).data)


@contextlib.contextmanager
def drafting(paths: Sequence[str]) -> Iterator[list[str]]:
    """Yields a temporary path for each path in one folder, and moves them into place at the end."""
    folder = os.path.dirname(paths[-1])
    with explained("write", paths[-1]):
        os.makedirs(folder, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".convert-", dir=folder) as scratch:
            drafts = [os.path.join(scratch, str(number)) for number in range(len(paths))]
            yield drafts
            for draft in drafts:
                with open(draft, "rb+") as file:
                    os.fsync(file.fileno())
            for draft, path in zip(drafts, paths, strict=True):
                os.replace(draft, path)
