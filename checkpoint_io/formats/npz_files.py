"""NumPy's .npz archives, streamed, and never through pickle."""

from __future__ import annotations

import contextlib
import io
import math
import os
import shutil
import tempfile
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from checkpoint_io.bundle.entries import StoredTensor
from checkpoint_io.errors import (
    CheckpointError,
    CorruptCheckpointError,
    Fault,
    FormatError,
    explained,
)
from checkpoint_io.formats import foreign
from checkpoint_io.manager.finding import refuse_pointer
from checkpoint_io.restore.reader import Reader
from checkpoint_io.runtime.settings import Meter, Settings
from checkpoint_io.storage import Location
from checkpoint_io.tools import resharding
from checkpoint_io.transfer.targets import Match
from sharding_policies import dtypes, geometry

ENDING = ".npz"
_STEP_BYTES = 8 << 20
_MAX_HEADER_BYTES = 10_000  # NumPy's limit, which it checks only after reading the header.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, OverflowError, FormatError)
# NumPy evaluates a header as a Python literal, and lets the parser's errors through.
_BAD_HEADER = (
    *(ValueError, TypeError, LookupError, SyntaxError, tokenize.TokenError),
    *(OverflowError, RecursionError, MemoryError),
)


@contextlib.contextmanager
def open_archive(place: Location, settings: Settings, near: str | None) -> Iterator[Reader]:
    """Unpacks the arrays into a temporary folder in `near`, since a zip reads only in order."""
    with contextlib.ExitStack() as stack:
        try:
            with explained("unpack", place.path):
                refuse_pointer(place)
                folder = tempfile.TemporaryDirectory(prefix=".convert-", dir=near)
                scratch = stack.enter_context(folder)
                with zipfile.ZipFile(place.path) as archive:
                    members = _members(archive, scratch)
                    files = [os.path.join(scratch, str(n)) for n in range(len(members))]
                    tensors = [_unpack(archive, m, n, files[n]) for n, m in enumerate(members)]
        except NotImplementedError as error:
            raise CheckpointError(
                f"{place.path} uses a zip feature that NumPy does not write: {error}."
            ) from None
        except _DAMAGE as error:
            problem = str(error) or "it is cut short"
            raise CorruptCheckpointError(f"{place.path} is damaged: {problem}.") from None
        yield foreign.RawReader(place, settings, files, tensors)


def _members(archive: zipfile.ZipFile, scratch: str) -> list[zipfile.ZipInfo]:
    """The archive's files, if they can be unpacked in bounded memory and there is room."""
    members: dict[str, zipfile.ZipInfo] = {}
    for member in archive.infolist():
        name = member.filename
        foreign.require_unpackable(member)
        if members.setdefault(name.removesuffix(".npy"), member) is not member:
            raise FormatError(f"it holds {name} twice")
    if sum(member.file_size for member in members.values()) > shutil.disk_usage(scratch).free:
        raise CheckpointError(f"There is no room to unpack it in {scratch}.", Fault.FULL)
    return [member for member in members.values() if not member.filename.endswith("/")]


def _header(packed: IO[bytes], name: str) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    version = npy.read_magic(packed)
    if version not in ((1, 0), (2, 0), (3, 0)):
        raise FormatError(f"{name} has the unknown .npy version {version}")
    first = version == (1, 0)
    length = packed.read(2 if first else 4)
    if (size := int.from_bytes(length, "little")) > _MAX_HEADER_BYTES:
        raise FormatError(f"the header of {name} is over the limit of {_MAX_HEADER_BYTES:,} bytes")
    header = io.BytesIO(length + packed.read(size))
    try:
        return (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(header)
    except _BAD_HEADER as error:
        raise FormatError(f"the header of {name} does not parse ({error!s:.200})") from None


def _unpack(
    archive: zipfile.ZipFile, member: zipfile.ZipInfo, number: int, path: str
) -> StoredTensor:
    with archive.open(member) as packed, open(path, "wb") as raw:
        shape, by_columns, stored = _header(packed, member.filename)
        if stored.kind not in "biufc" or stored.name not in dtypes.BY_NAME:
            why = ", which would need pickle" if stored.hasobject else ""
            message = f"{member.filename} has the dtype {stored}{why}. Only numbers are converted."
            raise CheckpointError(message, Fault.DTYPE)
        key = member.filename.removesuffix(".npy")
        tensor = foreign.raw_tensor(key, dtypes.BY_NAME[stored.name], shape, number, 0)
        if tensor.nbytes == member.file_size - packed.tell():
            while data := packed.read(_STEP_BYTES):
                raw.write(np.frombuffer(data, stored).astype(stored.name, copy=False).data)
        if raw.tell() != tensor.nbytes or packed.tell() != member.file_size:
            raise FormatError(f"{member.filename} is not as long as its shape says")
    if by_columns and len(shape) > 1 and 0 not in shape:
        os.rename(path, f"{path}-columns")
        with open(path, "wb") as raw:
            _transpose(f"{path}-columns", raw, np.dtype(stored.name), shape)
        os.remove(f"{path}-columns")
    return tensor


def _transpose(path: str, out: IO[bytes], dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
    """Rewrites a column-major file in row-major order, a near-square tile at a time."""
    tile = list(shape)
    while math.prod(tile) * dtype.itemsize > _STEP_BYTES:
        tile[tile.index(max(tile))] = -(-max(tile) // 2)
    whole = geometry.whole(shape)
    out.truncate(whole.size * dtype.itemsize)
    out.flush()
    for corner in np.ndindex(*(-(-n // step) for n, step in zip(shape, tile, strict=True))):
        index = tuple(
            slice(at * step, (at + 1) * step) for at, step in zip(corner, tile, strict=True)
        )
        # New maps for each tile, so that the pages it touched do not stay resident.
        np.memmap(out.name, dtype, "r+", shape=shape)[index] = np.memmap(
            path, dtype, "r", shape=shape, order="F"
        )[index]


def write_archive(
    reader: Reader, matches: Sequence[Match], target: Location, overwrite: bool
) -> list[str]:
    """Writes an uncompressed archive."""
    foreign.refuse_unfit(
        matches,
        lambda m: (
            m.dtype.numpy.kind in "biufc" and hasattr(np, m.dtype.name.replace("bool", "bool_"))
        ),
        ".npz",
    )
    if odd := [match.key for match in matches if not match.key.isprintable()]:
        raise CheckpointError(f".npz cannot hold the key {odd[0]}.")
    resharding.refuse_existing(target, overwrite)
    meter = Meter(reader.settings.progress, sum(match.stored.nbytes for match in matches))
    with foreign.drafting([target.path]) as (draft,), zipfile.ZipFile(draft, "w") as archive:
        for match in matches:
            with archive.open(f"{match.key}.npy", "w", force_zip64=True) as file:
                header = {
                    "descr": match.dtype.numpy.str,
                    "fortran_order": False,
                    "shape": match.shape,
                }
                npy.write_array_header_1_0(file, header)
                foreign.copy_out(reader, match, file.write, meter)
    return [target.path]
