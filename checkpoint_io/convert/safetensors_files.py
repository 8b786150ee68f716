"""Safetensors files, single or sharded. The library holds whole tensors in memory; this streams."""

from __future__ import annotations

import json
import os
import pathlib
import re
import reprlib
from collections.abc import Sequence
from typing import Any

from checkpoint_io.bundle.entries import StoredTensor
from checkpoint_io.convert import foreign, resharding
from checkpoint_io.errors import (
    CheckpointError,
    CorruptCheckpointError,
    Fault,
    FormatError,
    explained,
)
from checkpoint_io.manager.finding import refuse_pointer
from checkpoint_io.restore.reader import BundleReader
from checkpoint_io.runtime.settings import Meter, Settings
from checkpoint_io.storage import Location
from checkpoint_io.transfer.targets import Match
from sharding_policies import MaxShardSizePolicy, dtypes
from sharding_policies.errors import printable
from sharding_policies.tensors import pinned

ENDING, INDEX_ENDING = ".safetensors", ".safetensors.index.json"
_MAX_HEADER_BYTES = 100_000_000  # The library's limit.
_METADATA = "__metadata__"
_FILE_NAME = re.compile(r"[^/\\\0\ud800-\udfff]{1,255}")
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
}
_DTYPES = {theirs: dtypes.BY_NAME[ours] for ours, theirs in _NAMES.items()}


def open_files(place: Location, settings: Settings) -> BundleReader:
    """Opens a file, or the files that a JSON index lists."""
    path = place.path
    try:
        with explained("read", path):
            refuse_pointer(place)
            where = _weight_map(place) if path.endswith(INDEX_ENDING) else None
            folder = os.path.dirname(path)
            names = sorted(set(where.values())) if where is not None else [os.path.basename(path)]
            files, tensors = [os.path.join(folder, name) for name in names], []
            for number, path in enumerate(files):
                found = _tensors(Location(place.storage, path), number)
                tensors += [t for t in found if where is None or where.get(t.key) == names[number]]
        path = place.path
        if absent := (where or {}).keys() - {tensor.key for tensor in tensors}:
            raise FormatError(f"{printable(min(absent))} is not in the file that it names")
    except (FormatError, EOFError) as error:
        problem = "it is cut short" if isinstance(error, EOFError) else error
        raise CorruptCheckpointError(f"{printable(path)} is damaged: {problem}.") from None
    return foreign.RawReader(place, settings, files, tensors)


def _json_object(place: Location, offset: int, size: int) -> dict[str, Any]:
    if size > min(_MAX_HEADER_BYTES, place.storage.size(place.path) - offset):
        raise FormatError("its header is longer than the file, or than the limit of 100 MB")
    try:
        found = json.loads(place.storage.read(place.path, offset, size))
    except (ValueError, RecursionError) as error:
        raise FormatError(f"it is not valid JSON ({error})") from None
    if not isinstance(found, dict):
        raise FormatError("it is not a JSON object")
    return found


def _weight_map(place: Location) -> dict[str, str]:
    where = _json_object(place, 0, place.storage.size(place.path)).get("weight_map")
    if not isinstance(where, dict):
        raise FormatError("it has no weight_map")
    for name in where.values():
        if not isinstance(name, str) or not _FILE_NAME.fullmatch(name):
            raise FormatError(f"{reprlib.repr(name)} is not the name of a file beside it")
    return where


def _tensors(place: Location, number: int) -> list[StoredTensor]:
    refuse_pointer(place)
    size = int.from_bytes(place.storage.read(place.path, 0, 8), "little")
    header = _json_object(place, 8, size)
    header.pop(_METADATA, None)
    try:
        listed = sorted(
            (*entry["data_offsets"], key, entry["dtype"], entry["shape"])
            for key, entry in header.items()
        )
        tensors, end = [], 0
        for start, stop, key, dtype, shape in listed:
            if dtype not in _DTYPES:
                raise CheckpointError(
                    printable(f"A checkpoint cannot hold {key} ({dtype})."), Fault.DTYPE
                )
            tensors.append(foreign.raw_tensor(key, _DTYPES[dtype], shape, number, 8 + size + end))
            if (start, stop) != (end, end + tensors[-1].nbytes):
                raise FormatError(
                    f"the offsets of {printable(key)} do not fit its shape or its neighbour"
                )
            end += tensors[-1].nbytes
    except (KeyError, TypeError, ValueError, RecursionError):
        raise FormatError("its header has a malformed entry") from None
    return tensors


def write_files(
    reader: BundleReader,
    matches: Sequence[Match],
    target: Location,
    cap: int | None,
    overwrite: bool,
) -> list[str]:
    """Writes one file, or with a cap on their tensor bytes, several and an index."""
    foreign.refuse_unfit(matches, lambda dtype: dtype.name in _NAMES, "safetensors")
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
                "metadata": {"total_size": sum(m.info().nbytes for m in matches)},
                "weight_map": where,
            }
            pathlib.Path(drafts[-1]).write_text(json.dumps(index, indent=2, sort_keys=True))
    return files


def _write(reader: BundleReader, matches: Sequence[Match], path: str, meter: Meter) -> None:
    ordered = sorted(matches, key=lambda match: -match.dtype.itemsize)  # This aligns them.
    header: dict[str, Any] = {_METADATA: {"format": "tf"}}
    end = 0
    for match in ordered:
        start, end = end, end + match.box.size * match.dtype.itemsize
        header[match.key] = {
            "dtype": _NAMES[match.dtype.name],
            "shape": match.shape,
            "data_offsets": [start, end],
        }
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    if len(encoded) > _MAX_HEADER_BYTES:
        raise CheckpointError(
            "safetensors cannot list so many tensors in one file. Use --max-shard-size."
        )
    with open(path, "wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for match in ordered:
            foreign.copy_out(reader, match, file, meter)
