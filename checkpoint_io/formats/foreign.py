"""Presents raw tensors in other formats' files as a checkpoint, so that one engine reads all."""

from __future__ import annotations

import contextlib
import json
import os
import re
import reprlib
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

import numpy as np

from checkpoint_io.bundle.entries import StoredPiece, StoredTensor
from checkpoint_io.errors import CheckpointError, Fault, FormatError, explained
from checkpoint_io.formats import bands
from checkpoint_io.restore.reader import Reader
from checkpoint_io.runtime.settings import Meter, Settings
from checkpoint_io.storage import Location, scheme_of
from checkpoint_io.storage.base import Stamp
from checkpoint_io.transfer.targets import Match
from sharding_policies import geometry, limits
from sharding_policies.dtypes import DType
from sharding_policies.errors import listing

MAX_JSON_BYTES = 100_000_000  # The safetensors library's limit.
_FILE_NAME = re.compile(r"[^/\\\0\ud800-\udfff]{1,255}")
_ENCRYPTED = 0x41  # Flag bits of a zip's member.


def raw_tensor(key: str, dtype: DType, shape: Any, file: int, offset: int) -> StoredTensor:
    """A tensor that lies in row-major order in a file, with no checksum."""
    if (
        not isinstance(shape, list | tuple)
        or len(shape) > limits.MAX_RANK
        or not all(type(n) is int and n >= 0 for n in shape)
        or geometry.whole([n or 1 for n in shape]).size >= 1 << 58
    ):
        raise FormatError(f"{key} has an impossible shape")
    box = geometry.whole(shape)
    piece = StoredPiece(box, file, offset, box.size * dtype.itemsize, crc=0, has_crc=False)
    return StoredTensor(key, dtype, box.shape, [piece])


class RawReader(Reader):
    """Reads raw tensors from numbered files."""

    format_name = "raw"

    def __init__(
        self,
        location: Location,
        settings: Settings,
        files: Sequence[str],
        tensors: Sequence[StoredTensor],
        metadata: str = "",
    ) -> None:
        super().__init__(location, settings)
        self._files = files or [location.path]
        self.tensors, self.metadata = {tensor.key: tensor for tensor in tensors}, metadata

    def data_path(self, shard: int) -> str:
        return self._files[shard]

    def is_current(self) -> bool:
        return True

    def _stamp_of(self, shard: int) -> Stamp | None:
        stamp = super()._stamp_of(shard)
        if stamp != self._stamps.get(shard, stamp):
            raise CheckpointError(f"{self.data_path(shard)} changed while it was being read.")
        return stamp


class Files(contextlib.ExitStack):
    """Numbers the files of a `RawReader`. Those that it unpacks last until it is closed."""

    def __init__(self, source: Location, near: str | None) -> None:
        super().__init__()
        self.paths: list[str] = []
        self._source, self._near, self._folder = source, near, ""

    def number_of(self, place: Location) -> int:
        """Lists a file, unless it is listed."""
        if place.path not in self.paths:
            self.paths.append(place.path)
        return self.paths.index(place.path)

    @contextlib.contextmanager
    def unpacking(self, nbytes: int) -> Iterator[tuple[int, IO[bytes]]]:
        """A new temporary file and its number, for values that cannot be read where they lie."""
        source = self._source.path
        if scheme_of(source):
            message = f"{source} holds packed values, which need a local path. Download it first."
            raise CheckpointError(message, Fault.BAD_PATH)
        if not self._folder:
            scratch = tempfile.TemporaryDirectory(prefix=".convert-", dir=self._near)
            self._folder = self.enter_context(scratch)
        if nbytes > shutil.disk_usage(self._folder).free:
            message = f"There is no room to unpack {source} in {self._folder}."
            raise CheckpointError(message, Fault.FULL)
        self.paths.append(os.path.join(self._folder, str(len(self.paths))))
        with open(self.paths[-1], "wb") as file:
            yield len(self.paths) - 1, file


def require_unpackable(member: zipfile.ZipInfo) -> None:
    """Raises `NotImplementedError` unless a zip's member can be read in bounded memory."""
    name, method = member.filename, member.compress_type
    if member.flag_bits & _ENCRYPTED:
        raise NotImplementedError(f"{name} is encrypted")
    # zipfile sets no limit on what one read of bzip2 or LZMA expands to.
    if method not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise NotImplementedError(f"{name} has compression method {method}, not deflate")


def json_object(place: Location, offset: int, size: int) -> dict[str, Any]:
    """Parses some bytes of a file."""
    if size > min(MAX_JSON_BYTES, place.storage.size(place.path) - offset):
        raise FormatError("its header is longer than the file, or than the limit of 100 MB")
    try:
        found = json.loads(place.storage.read(place.path, offset, size))
    except (ValueError, RecursionError) as error:
        raise FormatError(f"it is not valid JSON ({error})") from None
    if not isinstance(found, dict):
        raise FormatError("it is not a JSON object")
    return found


def weight_map(index: Location) -> dict[str, Any]:
    """What the JSON index of a sharded model says of where its tensors are."""
    where = json_object(index, 0, index.storage.size(index.path)).get("weight_map")
    if not isinstance(where, dict):
        raise FormatError("it has no weight_map")
    return where


def file_name(name: object) -> str:
    """A name from an index, which must not lead out of the index's folder."""
    if not isinstance(name, str) or not _FILE_NAME.fullmatch(name):
        raise FormatError(f"{reprlib.repr(name)} is not the name of a file beside it")
    return name


def refuse_unfit(matches: Sequence[Match], holds: Callable[[Match], bool], name: str) -> None:
    """Names the tensors that a format cannot hold."""
    unfit = [f"{m.key} ({m.dtype.name})" for m in matches if not holds(m)]
    if unfit:
        raise CheckpointError(
            f"{name} cannot hold {listing(unfit, 20)}. Use --exclude or --cast.",
            Fault.DTYPE,
        )


def copy_out(reader: Reader, match: Match, write: Callable[[Any], object], meter: Meter) -> None:
    """Writes a tensor's elements in row-major order."""
    limit = min(reader.settings.budget.batch, 16 << 20)
    for _, (values,) in bands.side_by_side([(reader, match)], limit // match.dtype.itemsize, meter):
        write(values.reshape(-1).view(np.uint8).data)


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
