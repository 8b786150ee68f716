"""The few requests that an object store must answer. Failures are `OSError`s."""

from __future__ import annotations

import abc
import contextlib
import errno
import importlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from checkpoint_io.errors import CheckpointError, Fault
from checkpoint_io.storage.base import ShardFile

MAX_OBJECT_BYTES = 5 << 40  # On both services.
MAX_PARTS = 10_000
UNSUPPORTED = (400, 405, 501)  # The statuses of a request that the service does not take.
_SECRET_WORDS = ("key", "secret", "token", "password", "credential")


class Listed(NamedTuple):
    """An object, as a listing or a stat gives it."""

    key: str
    size: int
    version: str
    modified: float  # By the service's clock.


class NoSuchBucketError(OSError):
    """Not a `FileNotFoundError`, which would be taken for a folder with no checkpoint yet."""

    def __init__(self, bucket: str) -> None:
        super().__init__(errno.ENXIO, f"the bucket {bucket} does not exist")


class Bucket(abc.ABC):
    """One bucket. No request is answered from a cache, and the client retries passing faults."""

    def __init__(self, name: str, options: Mapping[str, Any]) -> None:
        self.name = name
        self._secrets = list(_secrets(options))

    @abc.abstractmethod
    def stat(self, key: str) -> Listed:
        """Describes an object."""

    @abc.abstractmethod
    def get(self, key: str, start: int, stop: int) -> bytes:
        """A range of an object, which is shorter if the object ends first."""

    @abc.abstractmethod
    def put(self, key: str, data: bytes, exclusive: bool = False) -> None:
        """Writes an object in one step. If `exclusive` and it exists, raises `FileExistsError`."""

    @abc.abstractmethod
    def copy(self, source: str, key: str, size: int) -> None:
        """Has the service copy an object."""

    @abc.abstractmethod
    def listing(self, prefix: str) -> list[Listed]:
        """All objects whose key is `prefix` and then anything but a slash."""

    @abc.abstractmethod
    def remove(self, keys: Sequence[str]) -> None:
        """Deletes objects, in batches. Those that are gone already are fine."""

    @abc.abstractmethod
    def upload(self, key: str, size: int, part_bytes: int) -> ShardFile:
        """Starts an upload in several parts."""

    @abc.abstractmethod
    def abort_uploads(self, keys: Sequence[str]) -> None:
        """Discards the unfinished uploads of some keys."""

    @contextlib.contextmanager
    def _requesting(self) -> Iterator[None]:
        """Turns whatever the client raises into an `OSError` that holds no credential."""
        try:
            yield
        except NoSuchBucketError:
            raise
        except Exception as error:
            text = str(getattr(error, "strerror", None) or error) or type(error).__name__
            for secret in self._secrets:
                text = text.replace(secret, "***")
            code = self._errno(error)
            if code == errno.ENXIO:
                raise NoSuchBucketError(self.name) from None
            raise OSError(code, text.rstrip(".")) from None

    @abc.abstractmethod
    def _errno(self, error: Exception) -> int:
        """ENOENT, ENXIO (no bucket), EEXIST, EACCES, ERANGE (past the end), ENOTSUP or EIO."""


def _secrets(options: Mapping[str, Any], secret: bool = False) -> Iterator[str]:
    for name, value in options.items():
        hidden = secret or any(word in str(name).lower() for word in _SECRET_WORDS)
        if isinstance(value, Mapping):
            yield from _secrets(value, hidden)
        elif hidden and isinstance(value, str) and len(value) > 5:
            yield value


def import_client(module: str, extra: str) -> Any:
    """Imports a client library, or says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise CheckpointError(
            f"This URL needs {module.partition('.')[0]} ({error}). In Shardwright's source folder, "
            f'run: pip install ".[{extra}]"',
            Fault.BAD_PATH,
        ) from None
