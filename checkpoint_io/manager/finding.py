"""Finds the checkpoint in whatever path a person pastes."""

from __future__ import annotations

import os
import re
import urllib.parse
from collections.abc import Mapping
from typing import Any

from checkpoint_io.bundle import entries, state_file, table
from checkpoint_io.errors import CheckpointError, Fault, explained
from checkpoint_io.formats.bundles import GraphReader
from checkpoint_io.manager.survey import Survey
from checkpoint_io.restore.reader import BundleReader
from checkpoint_io.runtime import background
from checkpoint_io.runtime.settings import Settings
from checkpoint_io.storage import Location, PathLike, local_path, locate, scheme_of
from sharding_policies import log
from sharding_policies.errors import listing

_LFS = b"version https://git-lfs"
_BY_START = {
    _LFS: "a Git LFS pointer, not the file itself. Fetch it with: git lfs pull",
    b"\x89HDF": "an HDF5 (.h5) file. Use load_weights, or: shardwright convert",
    b"\x93NUMPY": "a single NumPy array. Put it in an .npz to convert it",
    b"\x80": "a pickle, which is never loaded",
}
_MOST_POINTER_BYTES = 1024
_BY_ENDING = {
    ".keras": "a Keras archive (.keras). Use load_weights, or: shardwright convert",
    ".weights.json": "an index of Keras weights. Use load_weights, or: shardwright convert",
    ".safetensors": "a safetensors file. Use: shardwright convert",
    ".npz": "a NumPy archive. Use: shardwright convert",
    ".meta": "a TF1 graph, which holds no values",
}


def expand(path: PathLike) -> str:
    """Takes off the quotes that some file managers add, and expands "~"."""
    text = os.fsdecode(path)
    if not os.path.lexists(text):
        text = text.strip()
        if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'":
            text = text[1:-1]
    if scheme_of(text) == "file":
        text = urllib.parse.unquote(local_path(text))
    return os.path.expanduser(text)


def find_checkpoint(path: PathLike, storage_options: Mapping[str, Any] | None = None) -> Location:
    """The prefix, from itself, one of its files, a manager's folder or a SavedModel's folder."""
    background.wait()  # It may be writing the very checkpoint.
    place = locate(path, storage_options)
    if not Location(place.storage, entries.index_path(place.path)).exists():
        place = locate(expand(path), storage_options)
        with explained("read", place.path):
            place = Location(place.storage, _prefix_in(place))
    index = Location(place.storage, entries.index_path(place.path))
    if not scheme_of(index.path) and index.exists():
        with explained("read", index.path):
            refuse_pointer(index)
    return place


def open_bundle(path: PathLike, settings: Settings) -> BundleReader:
    """Opens the checkpoint that a path stands for."""
    return GraphReader(find_checkpoint(path, settings.storage_options), settings)


def _prefix_in(place: Location) -> str:
    path, (folder, name) = place.path, os.path.split(place.path)
    if name and Location(place.storage, entries.index_path(path)).exists():
        return path
    if match := entries.DATA_FILE.fullmatch(path):
        return match["prefix"]
    if name.endswith(".index"):
        return path.removesuffix(".index")
    if name and not os.path.isdir(path) and place.exists():
        if name.endswith(".meta") and Location(place.storage, f"{path[:-5]}.index").exists():
            return path.removesuffix(".meta")
        if name not in (state_file.NAME, "saved_model.pb", "saved_model.pbtxt"):
            raise _not_a_checkpoint(path, _kind_of_file(place))
        place = Location(place.storage, folder)
    return place.saved_model_variables() or _latest_in(place)


def _latest_in(place: Location) -> str:
    folder, names = place.path, set(place.storage.names(place.path))
    found = sorted(
        (n.removesuffix(".index") for n in names if n.endswith(".index")), key=_by_number
    )
    view = Survey(place.storage, folder, None).view
    trouble = f"has a state file that {view.trouble}" if view.trouble else "has no state file"
    for name in view.candidates[:1]:
        latest = Location(place.storage, os.path.join(folder, name))
        if (
            not scheme_of(name)
            and Location(place.storage, entries.index_path(latest.path)).exists()
        ):
            return latest.path
        if not found and latest.exists():
            raise _not_a_checkpoint(latest.path, _kind_of_file(latest))
        trouble = f"lists {name}, which is not there"
    if len({_by_number(name)[0] for name in found}) == 1:
        if len(found) > 1:
            log.warning("%s", f"{folder} {trouble}. Using {found[-1]}.")
        return os.path.join(folder, found[-1])
    if found:
        message = f"{folder} {trouble}, and holds several checkpoints: {listing(found)}. Name one."
        raise CheckpointError(message, Fault.BAD_PATH)
    if names:
        raise CheckpointError(f"There is no checkpoint in {folder}.", Fault.MISSING)
    return folder  # Opening it says what is there instead.


def _by_number(name: str) -> tuple[str, int]:
    match = re.fullmatch(r"(.*?)(\d{0,18})", name, re.DOTALL)
    return (match[1], int(match[2] or 0)) if match else (name, 0)


def _size(place: Location, path: str) -> int:
    size = place.storage.size(path)
    if not scheme_of(path) and not os.path.isfile(path):  # Opening a pipe would wait for ever.
        raise _not_a_checkpoint(path, "not a regular file")
    return size


def _ends(place: Location, path: str) -> tuple[bytes, bytes]:
    size = _size(place, path)
    count = min(size, 32)
    return place.storage.read(path, 0, count), place.storage.read(path, size - count, count)


def _kind_of_file(place: Location) -> str:
    start, end = _ends(place, place.path)
    kinds = [kind for ending, kind in _BY_ENDING.items() if place.path.endswith(ending)]
    if not kinds or start.startswith(_LFS):
        kinds = [kind for magic, kind in _BY_START.items() if start.startswith(magic)]
    if end.endswith(table.MAGIC):
        kinds = [
            "in TensorFlow's single-file V1 format. Restore it with TensorFlow and save it again"
        ]
    return kinds[0] if kinds else "not a TensorFlow checkpoint"


def _not_a_checkpoint(path: str, kind: str) -> CheckpointError:
    return CheckpointError(f"{path} is {kind}.", Fault.BAD_PATH)


def refuse_pointer(place: Location) -> None:
    """Refuses a Git LFS pointer that stands in for a file."""
    # In one read, since a save may replace the file at any moment.
    is_small = _size(place, place.path) <= _MOST_POINTER_BYTES
    if is_small and place.storage.read_whole(place.path).startswith(_LFS):
        raise _not_a_checkpoint(place.path, _BY_START[_LFS])
