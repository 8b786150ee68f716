"""The errors of saving and restoring."""

from __future__ import annotations

import contextlib
import enum
import errno
import sys
from collections.abc import Iterator, Sequence

from sharding_policies.errors import PrintableError


class Fault(enum.Enum):
    """The kind of a failure, which selects the TensorFlow error class to raise with it."""

    OTHER = enum.auto()
    MISSING = enum.auto()
    DENIED = enum.auto()
    FULL = enum.auto()
    BAD_PATH = enum.auto()
    DAMAGED = enum.auto()
    SHORT = enum.auto()
    SHAPE = enum.auto()
    DTYPE = enum.auto()
    TIMEOUT = enum.auto()


class CheckpointError(PrintableError):
    """A checkpoint could not be saved or read."""

    _fault = Fault.OTHER

    def __init__(self, message: str | Sequence[str], fault: Fault | None = None) -> None:
        PrintableError.__init__(self, message)
        if fault is not None:
            self._fault = fault


class CorruptCheckpointError(CheckpointError):
    """A checkpoint's files are damaged or incomplete."""

    _fault = Fault.DAMAGED


class MismatchError(CheckpointError):
    """A checkpoint is intact, but its keys, shapes or dtypes differ from those requested."""

    _fault = Fault.SHAPE


class FormatError(PrintableError):
    """Bytes that do not follow the format. Callers add the name of the file."""


_BY_ERRNO = {
    errno.ENOENT: (Fault.MISSING, ""),
    errno.ENXIO: (Fault.BAD_PATH, ""),
    errno.ENOSPC: (Fault.FULL, " Free some space and try again."),
    errno.EDQUOT: (Fault.FULL, " Free some space and try again."),
    errno.EFBIG: (Fault.FULL, " Use a policy that makes smaller files."),
    errno.EACCES: (Fault.DENIED, " Check the permissions or credentials."),
    errno.EPERM: (Fault.DENIED, " Check the permissions."),
    errno.EROFS: (Fault.DENIED, " Choose a folder that can be written."),
    errno.ENOTDIR: (Fault.BAD_PATH, ""),
    errno.EISDIR: (Fault.BAD_PATH, ""),
    errno.EEXIST: (Fault.BAD_PATH, ""),
}


@contextlib.contextmanager
def explained(action: str, path: str) -> Iterator[None]:
    """Turns an `OSError` into a `CheckpointError` that says what was being done, and where."""
    try:
        yield
    except OSError as error:
        fault, advice = _BY_ERRNO.get(error.errno or 0, (Fault.OTHER, ""))
        cause = error.strerror or str(error)
        if error.filename and error.filename != path:
            cause += f" ({error.filename})"
        message = f"Could not {action} {path}: {cause}.{advice}"
        raise CheckpointError(message, fault) from error
    except UnicodeEncodeError as error:
        if sys.getfilesystemencoding() == "utf-8":
            raise
        problem = f"this locale cannot encode {error.object}. Set PYTHONUTF8=1."
        message = f"Could not {action} {path}: {problem}"
        raise CheckpointError(message, Fault.BAD_PATH) from error


def is_read_failure(error: CheckpointError) -> bool:
    """Whether the storage failed or refused to give a file, which is there and may be whole."""
    cause = error.__cause__
    codes = (errno.EIO, errno.EACCES, errno.EPERM, errno.ESTALE, errno.EBADMSG, errno.ELOOP)
    return isinstance(cause, OSError) and cause.errno in codes
