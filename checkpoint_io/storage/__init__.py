"""Storage backends, and `locate`, which finds the backend for a path or URL."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Mapping
from typing import Any, TypeAlias

from checkpoint_io.errors import CheckpointError, Fault, explained
from checkpoint_io.storage.base import Storage
from checkpoint_io.storage.local.store import LocalStorage

PathLike: TypeAlias = "str | bytes | os.PathLike[str]"

_STORES = ("s3", "gs", "az", "abfs", "abfss")
_SCHEME = re.compile(r"((?:[a-z]+::)*[A-Za-z][A-Za-z0-9+.-]+)://")  # With fsspec's wrappers.
_PASSWORD = re.compile(r"://[^/]*:[^/]*@")


@dataclasses.dataclass(frozen=True)
class Location:
    """A path, and the storage that it is in."""

    storage: Storage
    path: str

    def exists(self, *names: str) -> bool:
        """Whether there is a file at this path, or at these names below it."""
        path = os.path.join(self.path, *names)
        with explained("read", path):
            try:
                self.storage.size(path)
            except (FileNotFoundError, NotADirectoryError):
                return False
        return True

    def saved_model_variables(self) -> str | None:
        """The checkpoint prefix inside, if this is a SavedModel's folder."""
        if self.exists("saved_model.pb") or self.exists("saved_model.pbtxt"):
            return os.path.join(self.path, "variables", "variables")
        return None


def scheme_of(path: str) -> str:
    """The "s3" of "s3://bucket/name"; empty for a plain path."""
    match = _SCHEME.match(path)
    return match[1] if match else ""


def as_given(given: str, located: str) -> str:
    """The path as the user gave it, or the located path if a `chdir` has changed its meaning."""
    if scheme_of(given) or os.path.isabs(given):
        return given
    try:
        return given if os.path.join(os.getcwd(), given or ".") == located else located
    except FileNotFoundError:  # The working directory is gone.
        return located


def local_path(url: str) -> str:
    """The path in a file:// URL. As in TensorFlow, the host is ignored."""
    return "/" + url.removeprefix("file://").partition("/")[2]


def expand_home(path: str) -> str:
    """Expands a leading "~", unless the path lies in an existing folder that really has that name.

    Stock TensorFlow and earlier releases save there, and such a run must not seem to be empty.
    """
    if not path.startswith("~"):
        return path
    folder = os.path.dirname(path.rstrip(os.sep))
    is_literal = os.path.lexists(path) or os.path.lexists(f"{path}.index")
    if is_literal or (os.path.dirname(folder) and os.path.isdir(folder)):
        return path
    return os.path.expanduser(path)


def can_save(path: str) -> bool:
    """Whether the engine can write to a path's kind of storage."""
    return scheme_of(path) in ("", "file", *_STORES)


def can_locate(path: str) -> bool:
    """Whether `locate` knows the path's scheme, at least for reading."""
    if can_save(path):
        return True
    from checkpoint_io.storage.read_only import is_known

    return all(map(is_known, scheme_of(path).split("::")))


def locate(path: PathLike, storage_options: Mapping[str, Any] | None = None) -> Location:
    """Finds the storage for a path. A local path is made absolute, to survive a `chdir`."""
    text = os.fsdecode(path)
    if scheme_of(text) not in ("", "file"):
        return _locate_url(text, storage_options or {})
    if not text or "\0" in text:
        raise CheckpointError(f"{text!r} is not a path.", Fault.BAD_PATH)
    text = local_path(text) if scheme_of(text) else expand_home(text)
    # Not abspath, which would drop a trailing slash and resolve ".." across links.
    return Location(
        LocalStorage(), text if os.path.isabs(text) else os.path.join(os.getcwd(), text)
    )


def _locate_url(url: str, options: Mapping[str, Any]) -> Location:
    scheme = scheme_of(url)
    if _PASSWORD.search(url):  # Messages and state files would repeat it.
        raise CheckpointError(
            f"Give credentials in storage_options, not in a {scheme}:// URL.", Fault.BAD_PATH
        )
    if not can_locate(url):
        raise CheckpointError(
            f"{url}: fsspec does not know {scheme}://, so it works only through "
            "checkpoint_io.Checkpoint, and only if tf.io.gfile knows it.",
            Fault.BAD_PATH,
        )
    with explained("connect to", f"{scheme}://"):
        if scheme in _STORES:
            from checkpoint_io.storage.objects.store import open_store

            return Location(open_store(url, options), url)
        from checkpoint_io.storage.read_only import open_read_only

        return Location(*open_read_only(url, options))
