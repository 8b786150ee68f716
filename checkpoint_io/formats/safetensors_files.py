"""Safetensors files, single or sharded. The library holds whole tensors in memory; this streams."""

from __future__ import annotations

import contextlib
import json
import os
import pathlib
from collections.abc import Iterator, Sequence
from typing import Any

from checkpoint_io.bundle.entries import StoredTensor
from checkpoint_io.errors import (
    CheckpointError,
    CorruptCheckpointError,
    Fault,
    FormatError,
    explained,
)
from checkpoint_io.formats import foreign, nibbles
from checkpoint_io.manager.finding import refuse_pointer
from checkpoint_io.restore.reader import Reader
from checkpoint_io.runtime.settings import Meter, Settings
from checkpoint_io.storage import Location
from checkpoint_io.tools import resharding
from checkpoint_io.transfer.targets import Match
from sharding_policies import MaxShardSizePolicy, dtypes
from sharding_policies.dtypes import DType
from sharding_policies.tensors import pinned

ENDING, INDEX_ENDING = ".safetensors", ".safetensors.index.json"
_METADATA = "__metadata__"
_NAMES = {
    **{
        f"{kind}{bits}": f"{kind[0].upper()}{bits}"
        for kind in ("int", "uint")
        for bits in (8, 16, 32, 64)
    },
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    nibbles.DTYPE: "F4",
}
_DTYPES = {theirs: dtypes.BY_NAME[ours] for ours, theirs in _NAMES.items()}


@contextlib.contextmanager
def open_files(place: Location, settings: Settings, near: str | None) -> Iterator[Reader]:
    """Opens a file, or the files that a JSON index lists. 4-bit values are unpacked in `near`."""
    path, tensors = place.path, []
    metadata: dict[str, str] = {}
    with foreign.Files(place, near) as files:
        try:
            with explained("read", path):
                refuse_pointer(place)
                where = foreign.weight_map(place) if path.endswith(INDEX_ENDING) else None
                folder, own = os.path.split(path)
                names = {own} if where is None else set(map(foreign.file_name, where.values()))
                for name in sorted(names):
                    path = os.path.join(folder, name)
                    found, noted = _contents(Location(place.storage, path), files)
                    tensors += [t for t in found if where is None or where.get(t.key) == name]
                    metadata = noted | metadata
            path = place.path
            if absent := (where or {}).keys() - {tensor.key for tensor in tensors}:
                raise FormatError(f"{min(absent)} is not in the file that it names")
        except (FormatError, EOFError) as error:
            problem = "it is cut short" if isinstance(error, EOFError) else error
            raise CorruptCheckpointError(f"{path} is damaged: {problem}.") from None
        yield foreign.RawReader(place, settings, files.paths, tensors, json.dumps(metadata))


def _texts(metadata: Any) -> dict[str, str]:
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise FormatError("its metadata does not map text to text")
    return metadata


def _metadata_of(reader: Reader) -> dict[str, str]:
    """What the source said of itself, if it ever was a safetensors file."""
    try:
        return _texts(json.loads(reader.metadata or '{"format": "tf"}'))
    except (FormatError, ValueError, RecursionError):
        message = f"{reader.prefix} is damaged: its metadata does not parse."
        raise CorruptCheckpointError(message) from None


def _stored_bytes(dtype: DType, elements: int) -> int:
    return elements // 2 if dtype.name == nibbles.DTYPE else elements * dtype.itemsize


def _holds(match: Match) -> bool:
    """Two 4-bit elements share a byte, and the format has no room for half of one."""
    name = match.dtype.name
    return name in _NAMES and not (name == nibbles.DTYPE and match.box.size % 2)


def _contents(place: Location, files: foreign.Files) -> tuple[list[StoredTensor], dict[str, str]]:
    refuse_pointer(place)
    size = int.from_bytes(place.storage.read(place.path, 0, 8), "little")
    header, number = foreign.json_object(place, 8, size), files.number_of(place)
    noted = header.pop(_METADATA, None)
    try:
        listed = sorted(
            (*entry["data_offsets"], key, entry["dtype"], entry["shape"])
            for key, entry in header.items()
        )
        tensors, end = [], 0
        for start, stop, key, dtype, shape in listed:
            if dtype not in _DTYPES:
                raise CheckpointError(f"A checkpoint cannot hold {key} ({dtype}).", Fault.DTYPE)
            tensor = foreign.raw_tensor(key, _DTYPES[dtype], shape, number, 8 + size + end)
            match = Match.as_stored(tensor)
            length = _stored_bytes(tensor.dtype, match.box.size)
            if (start, stop) != (end, end + length) or not _holds(match):
                raise FormatError(f"the offsets of {key} do not fit its shape or its neighbour")
            tensors.append(nibbles.unpacked(tensor, place, files) if dtype == "F4" else tensor)
            end += length
    except (KeyError, TypeError, ValueError, RecursionError):
        raise FormatError("its header has a malformed entry") from None
    return tensors, _texts({} if noted is None else noted)


def write_files(
    reader: Reader,
    matches: Sequence[Match],
    target: Location,
    cap: int | None,
    overwrite: bool,
) -> list[str]:
    """Writes one file, or with a cap on their tensor bytes, several and an index."""
    foreign.refuse_unfit(matches, _holds, "safetensors")
    if any(match.key == _METADATA or not match.key.isprintable() for match in matches):
        raise CheckpointError(f"safetensors cannot hold the key {_METADATA} or unprintable keys.")
    groups, files = [matches], [target.path]
    if cap is not None or target.path.endswith(INDEX_ENDING):
        by_key = {match.key: match for match in matches}
        infos = [pinned(match.info(), "safetensors has no slices") for match in matches]
        groups = [
            [by_key[p.key] for p in pieces]
            for pieces in MaxShardSizePolicy(cap or 1 << 62).plan(infos)
        ]
        stem = target.path.removesuffix(INDEX_ENDING).removesuffix(ENDING)
        files = [f"{stem}-{n:05d}-of-{len(groups):05d}{ENDING}" for n in range(1, len(groups) + 1)]
        files.append(stem + INDEX_ENDING)
    for path in files:
        resharding.refuse_existing(Location(target.storage, path), overwrite)
    meter = Meter(reader.settings.progress, sum(match.stored.nbytes for match in matches))
    with foreign.drafting(files) as drafts:
        for group, draft in zip(groups, drafts, strict=False):
            _write(reader, group, draft, meter)
        if len(files) > len(groups):
            pairs = zip(groups, files, strict=False)
            where = {match.key: os.path.basename(path) for group, path in pairs for match in group}
            index = {
                "metadata": {
                    "total_size": sum(_stored_bytes(m.dtype, m.box.size) for m in matches)
                },
                "weight_map": where,
            }
            pathlib.Path(drafts[-1]).write_text(json.dumps(index, indent=2, sort_keys=True))
    return files


def _write(reader: Reader, matches: Sequence[Match], path: str, meter: Meter) -> None:
    ordered = sorted(matches, key=lambda match: -match.dtype.itemsize)  # This aligns them.
    metadata = _metadata_of(reader)
    header: dict[str, Any] = {_METADATA: metadata} if metadata else {}
    end = 0
    for match in ordered:
        start, end = end, end + _stored_bytes(match.dtype, match.box.size)
        header[match.key] = {
            "dtype": _NAMES[match.dtype.name],
            "shape": match.shape,
            "data_offsets": [start, end],
        }
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    if len(encoded) > foreign.MAX_JSON_BYTES:
        raise CheckpointError(
            "safetensors cannot list so many tensors in one file. Use --max-shard-size."
        )
    with open(path, "wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for match in ordered:
            write = nibbles.Packer(file).write if match.dtype.name == nibbles.DTYPE else file.write
            foreign.copy_out(reader, match, write, meter)
