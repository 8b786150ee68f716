"""Opens Keras's own files: `.weights.h5`, single or sharded, `.keras`, and Keras 2's `.h5`.

A model's config is only parsed, so nothing that a file names is imported or run.
"""

from __future__ import annotations

import contextlib
import functools
import os
import struct
import threading
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from checkpoint_io.bundle import entries
from checkpoint_io.bundle.entries import Label, StoredTensor
from checkpoint_io.errors import (
    CheckpointError,
    CorruptCheckpointError,
    Fault,
    FormatError,
    explained,
)
from checkpoint_io.formats import foreign, keras_configs, keras_names
from checkpoint_io.formats.spans import Span
from checkpoint_io.manager.finding import expand, refuse_pointer
from checkpoint_io.runtime.settings import Settings
from checkpoint_io.storage import Location, locate, scheme_of

_ARCHIVE, _INDEX = ".keras", ".weights.json"
_ENDINGS = (_ARCHIVE, _INDEX, ".h5", ".hdf5")
_WEIGHTS, _CONFIG, _ASSETS = "model.weights.h5", "config.json", "assets/"
_STEP_BYTES = 4 << 20
_LOCAL_HEADER = struct.Struct("<26xHH")  # It ends with the lengths of the two fields after it.


def is_keras_file(path: str) -> bool:
    """Whether a path stands for one of Keras's files, or for a `.keras` that is not zipped."""
    path = expand(path)
    if not scheme_of(path):
        if os.path.isdir(path):
            with explained("list", path):
                names = os.listdir(path)
            return {_WEIGHTS, _CONFIG} <= set(names) and not any(
                name.endswith(".index") for name in names
            )
        if os.path.exists(entries.index_path(path)):
            return False
    return path.endswith(_ENDINGS)


class KerasReader(foreign.RawReader):
    """Each dataset is a tensor, with its path in the file for a key.

    Attributes:
        layers: The name of the object at each path, or "" where the file does not say.
        keras2_layers: For Keras 2's own format, each layer's name and the keys of its weights.
        optimizer_keys: The optimizers' state.
    """

    optimizer_keys: set[str]

    def __init__(self, place: Location, settings: Settings, opened: _Opened) -> None:
        super().__init__(place, settings, opened.files.paths, list(opened.tensors.values()))
        self.assets, self._config = opened.assets, opened.config
        self._verify, self._verifying = opened.verify, threading.Lock()
        self.layers = keras_names.layers_of(opened.groups)
        if not any(self.layers.values()):  # tf_keras and early Keras 3 leave names to the config.
            self.layers |= self.notes.names
        self.keras2_layers = keras_names.keras2_layers(opened.groups, self.tensors)
        self.optimizer_keys = keras_names.optimizer_keys(self.layers, self.tensors)
        names = keras_names.names_of(
            self.layers, self.keras2_layers, self.tensors.keys() - self.optimizer_keys
        )
        for key in self.optimizer_keys:
            names[key] = key if key.startswith("optimizer/") else f"optimizer/{key}"
        for key, name in names.items():
            self.tensors[key].label = Label(name)

    @functools.cached_property
    def notes(self) -> keras_configs.Notes:
        """What the config says, if there is one."""
        if self._config is None:
            return keras_configs.Notes()
        return keras_configs.notes_in(self._config(), self.layers, self.prefix)

    def read(self, *args: Any, **kwargs: Any) -> None:
        """The first read checks an archive's one checksum."""
        with self._verifying:
            if self._verify is not None:
                self._verify()
                self._verify = None
        super().read(*args, **kwargs)


@contextlib.contextmanager
def open_file(path: str, settings: Settings, near: str | None = None) -> Iterator[KerasReader]:
    """What is compressed is unpacked into a temporary folder in `near`."""
    place = locate(expand(path), settings.storage_options)
    with foreign.Files(place, near) as files:
        opened = _Opened(files, settings.budget.total)
        with _blaming(place):
            if os.path.isdir(place.path):
                opened.add_folder(place)
            elif place.path.endswith(_INDEX):
                opened.add_shards(place)
            elif place.path.endswith(_ARCHIVE):
                opened.add_archive(place)
            else:
                opened.add_file(place)
            reader = KerasReader(place, settings, opened)
        yield reader


@contextlib.contextmanager
def _blaming(place: Location) -> Iterator[None]:
    try:
        with explained("read", place.path):
            yield
    except NotImplementedError as error:
        raise CheckpointError(f"Cannot read {place.path}: {error}.") from None
    except (FormatError, zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        problem = "it is cut short" if isinstance(error, EOFError) else error
        raise CorruptCheckpointError(f"{place.path} is damaged: {problem}.") from None


class _Opened:
    """Gathers the contents of one or more HDF5 files."""

    def __init__(self, files: foreign.Files, budget: int) -> None:
        self.files, self._budget = files, budget
        self.tensors: dict[str, StoredTensor] = {}
        self.groups: dict[str, dict[str, list[str]]] = {}
        # A function that reads each file of a layer, by the layer's path and the file's name.
        self.assets: dict[str, Callable[[], bytes]] = {}
        self.config: Callable[[], bytes] | None = None
        self.verify: Callable[[], None] | None = None

    def _add(self, span: Span) -> None:
        from checkpoint_io.formats import hdf5_files

        contents = hdf5_files.read_contents(span, self.files, self._budget)
        for tensor in contents.tensors:
            if self.tensors.setdefault(tensor.key, tensor) is not tensor:
                raise FormatError(f"{tensor.key} is in two shards")
        for path, texts in contents.groups.items():
            self.groups.setdefault(path, {}).update(texts)

    def add_file(self, place: Location) -> None:
        with _blaming(place):
            refuse_pointer(place)
            self._add(Span.whole(place))

    def add_shards(self, index: Location) -> None:
        refuse_pointer(index)
        where = foreign.weight_map(index)
        listed = (names if isinstance(names, list) else [names] for names in where.values())
        for name in sorted({foreign.file_name(name) for names in listed for name in names}):
            self.add_file(Location(index.storage, os.path.join(os.path.dirname(index.path), name)))
        if absent := {path.strip("/") for path in where} - self.groups.keys():
            raise FormatError(f"{min(absent)} is in none of the files that it names")

    def add_folder(self, place: Location) -> None:
        self.add_file(Location(place.storage, os.path.join(place.path, _WEIGHTS)))
        config = Location(place.storage, os.path.join(place.path, _CONFIG))
        self.config = functools.partial(_read_file, config)
        top = os.path.join(place.path, _ASSETS)
        for folder, _, names in os.walk(top):
            for path in (os.path.join(folder, name) for name in names):
                asset = Location(place.storage, path)
                self.assets[os.path.relpath(path, top)] = functools.partial(_read_file, asset)

    def add_archive(self, place: Location) -> None:
        refuse_pointer(place)
        whole = Span.whole(place)
        with whole.open() as stream:
            if stream.read(4) == b"\x89HDF":  # Keras 2 wrote HDF5 under this ending until 2.13.
                self._add(whole)
                return
            with zipfile.ZipFile(stream) as archive:
                members = {m.filename: m for m in archive.infolist() if not m.is_dir()}
        if _WEIGHTS not in members:
            message = f"{place.path} has no {_WEIGHTS}, so Keras did not save it."
            raise CheckpointError(message, Fault.BAD_PATH)
        for name, member in members.items():
            if name.startswith(_ASSETS):
                self.assets[name[len(_ASSETS) :]] = functools.partial(_read_member, place, member)
            elif name == _CONFIG and member.file_size <= foreign.MAX_JSON_BYTES:
                self.config = functools.partial(_read_member, place, member)
        self._add(self._span_of(place, members[_WEIGHTS]))

    def _span_of(self, place: Location, member: zipfile.ZipInfo) -> Span:
        foreign.require_unpackable(member)
        if member.compress_type != zipfile.ZIP_STORED:
            with self.files.unpacking(member.file_size) as (number, out):
                _pass_over(place, member, out.write)
            return Span.whole(Location(place.storage, self.files.paths[number]))
        size, at = place.storage.size(place.path), member.header_offset
        if not 0 <= at < size:
            raise FormatError(f"{member.filename} lies outside it")
        lengths = _LOCAL_HEADER.unpack(place.storage.read(place.path, at, _LOCAL_HEADER.size))
        start = at + _LOCAL_HEADER.size + sum(lengths)
        if start + member.file_size > size:
            raise FormatError(f"it ends before {member.filename} does")
        self.verify = functools.partial(_pass_over, place, member, len)
        return Span(place, start, member.file_size)


def _pass_over(place: Location, member: zipfile.ZipInfo, take: Callable[[bytes], object]) -> None:
    """Hands a member over in parts. `zipfile` compares the checksum at the end."""
    with _blaming(place), Span.whole(place).open() as stream:
        foreign.require_unpackable(member)
        with zipfile.ZipFile(stream) as archive, archive.open(member) as packed:
            while data := packed.read(_STEP_BYTES):
                take(data)


def _read_member(place: Location, member: zipfile.ZipInfo) -> bytes:
    parts: list[bytes] = []
    _pass_over(place, member, parts.append)
    return b"".join(parts)


def _read_file(place: Location) -> bytes:
    with _blaming(place):
        refuse_pointer(place)
        return place.storage.read_whole(place.path)
