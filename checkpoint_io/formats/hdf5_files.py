"""Lists the datasets of an HDF5 file as raw tensors. It follows no link and loads no plugin."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import IO, Any

import h5py
import numpy as np

from checkpoint_io.bundle.entries import StoredTensor, to_text
from checkpoint_io.errors import CheckpointError, Fault, FormatError
from checkpoint_io.formats import raw
from sharding_policies import dtypes, geometry
from sharding_policies.dtypes import DType

_STEP_BYTES = 4 << 20
_MAX_DEPTH = 200
# Deflate shrinks nothing by much more. A dataset that claims more was never written.
_MAX_EXPANSION = 1100
_BUILT_IN_FILTERS = (
    h5py.h5z.FILTER_DEFLATE,
    h5py.h5z.FILTER_SHUFFLE,
    h5py.h5z.FILTER_FLETCHER32,
    h5py.h5z.FILTER_LZF,
)
_TEXT_ATTRIBUTES = ("name", "layer_names", "weight_names")
# h5py maps the library's complaints about a file to all of these.
_DAMAGE = (OSError, LookupError, RuntimeError, ValueError, TypeError, OverflowError, MemoryError)


@dataclasses.dataclass
class Contents:
    """A file's tensors, and the text attributes that Keras gave each group, by its path."""

    tensors: list[StoredTensor] = dataclasses.field(default_factory=list)
    groups: dict[str, dict[str, list[str]]] = dataclasses.field(default_factory=dict)


def read_contents(source: raw.FileRange, files: raw.Files, budget: int) -> Contents:
    """Lists a file. Datasets that are plain runs of bytes stay in place; others are unpacked."""
    contents = Contents()
    try:
        with source.open() as stream, h5py.File(stream, "r") as file:
            for path, member in _members(file, "", {file.id}):
                if isinstance(member, h5py.Group):
                    contents.groups[path] = _texts(member)
                else:
                    contents.tensors.append(_tensor(path, member, source, files, budget))
    except NotImplementedError:  # It is a `RuntimeError`, but not damage.
        raise
    except _DAMAGE as error:
        if isinstance(error, OSError) and error.errno:
            raise  # The storage failed, not the file.
        raise FormatError(f"it does not parse as HDF5 ({error!s:.200})") from None
    return contents


def _members(group: Any, path: str, seen: set[Any]) -> Iterator[tuple[str, Any]]:
    yield path, group
    if path.count("/") > _MAX_DEPTH:
        raise FormatError(f"its groups are nested more than {_MAX_DEPTH} deep")
    for name in group.id:
        inner = f"{path}/{to_text(name)}" if path else to_text(name)
        if group.id.links.get_info(name).type != h5py.h5l.TYPE_HARD:
            raise NotImplementedError(f"{inner} is an external or soft link, which is not followed")
        member = group[name]
        if member.id in seen:
            raise NotImplementedError(f"{inner} is a second link to one group")
        if isinstance(member, h5py.Group):
            seen.add(member.id)
            yield from _members(member, inner, seen)
        elif isinstance(member, h5py.Dataset):
            yield inner, member


def _texts(group: Any) -> dict[str, list[str]]:
    found = {}
    for name in _TEXT_ATTRIBUTES:
        parts = [name] if name in group.attrs else []
        while name not in group.attrs and f"{name}{len(parts)}" in group.attrs:
            parts.append(f"{name}{len(parts)}")  # Keras 2 splits a long list.
        if parts:
            found[name] = [text for part in parts for text in _attribute(group, part)]
    return found


def _attribute(member: Any, name: str) -> list[str]:
    stored = member.attrs.get_id(name)
    if stored.shape is None or 0 in stored.shape:
        return []
    # The type is checked first, since h5py can crash as it converts a damaged one.
    if stored.get_type().get_class() != h5py.h5t.STRING:
        raise FormatError(f"the attribute {name} of {member.name} is not text")
    values = np.ravel(member.attrs[name]).tolist()
    return [to_text(value) if isinstance(value, bytes) else value for value in values]


def _dtype(key: str, dataset: Any) -> DType:
    stored = dataset.dtype
    if stored.kind in "biufc" and stored.name in dtypes.BY_NAME:
        return dtypes.BY_NAME[stored.name]
    declared = _attribute(dataset, "dtype") if "dtype" in dataset.attrs else []
    if declared == ["bfloat16"] and stored == np.dtype("V2"):
        return dtypes.BY_NAME["bfloat16"]
    raise NotImplementedError(f"{key} has the dtype {stored}, and only numbers are read")


def _tensor(
    key: str, dataset: Any, source: raw.FileRange, files: raw.Files, budget: int
) -> StoredTensor:
    settings = dataset.id.get_create_plist()
    # These come first, since even the shape of a virtual dataset may open other files.
    if settings.get_layout() == h5py.h5d.VIRTUAL or settings.get_external_count():
        raise NotImplementedError(f"{key} is a virtual or external dataset, kept in other files")
    for code, *_ in map(settings.get_filter, range(settings.get_nfilters())):
        if code not in _BUILT_IN_FILTERS:
            raise NotImplementedError(f"{key} needs the HDF5 filter {code}, which is not loaded")
    dtype, stored_bytes = _dtype(key, dataset), dataset.id.get_storage_size()
    nbytes = raw.raw_tensor(key, dtype, dataset.shape, 0, 0).nbytes
    offset = dataset.id.get_offset() if stored_bytes else None
    if not nbytes or (offset is not None and stored_bytes == nbytes and _is_plain(dataset)):
        if (offset or 0) + nbytes > source.size:
            raise FormatError(f"it ends before {key} does")
        place = files.add(source.place), source.start + (offset or 0)
        return raw.raw_tensor(key, dtype, dataset.shape, *place)
    if not stored_bytes or nbytes > min(stored_bytes, source.size) * _MAX_EXPANSION + _STEP_BYTES:
        raise FormatError(f"it stores {stored_bytes:,} bytes for the {nbytes:,} of {key}")
    if math.prod(dataset.chunks or ()) * dtype.itemsize > max(budget // 2, 4 * _STEP_BYTES):
        message = f"The chunks of {key} in {source.place.path} need a larger memory budget."
        raise CheckpointError(message, Fault.OTHER)
    with files.unpacking(nbytes) as (number, out):
        _unpack(dataset, dtype, out)
    return raw.raw_tensor(key, dtype, dataset.shape, number, 0)


def _is_plain(dataset: Any) -> bool:
    """Whether the stored elements have exactly the bits that NumPy uses on this machine."""
    stored = dataset.dtype
    return stored.kind == "V" or bool(
        stored.isnative and dataset.id.get_type() == h5py.h5t.py_create(stored, logical=True)
    )


def _unpack(dataset: Any, dtype: DType, out: IO[bytes]) -> None:
    whole = geometry.whole(dataset.shape)
    for box in geometry.runs(whole, 0, whole.size, _STEP_BYTES // dtype.itemsize):
        values = np.asarray(dataset[tuple(map(slice, box.start, box.stop))])
        out.write((values if values.dtype.kind == "V" else values.astype(dtype.numpy)).tobytes())
