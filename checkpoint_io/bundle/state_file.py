"""The `checkpoint` file that `tf.train.latest_checkpoint` reads."""

from __future__ import annotations

import codecs
import dataclasses
import math
from collections.abc import Mapping, Sequence

from google.protobuf import text_format

from checkpoint_io.bundle import protos
from checkpoint_io.errors import FormatError

NAME = "checkpoint"
MAX_BYTES = 64 << 20
_MAX_PATH = 4096


@dataclasses.dataclass(frozen=True)
class State:
    """A state file's contents: the latest checkpoint, and each checkpoint's time, oldest first."""

    latest: str
    stamps: Mapping[str, float]
    last_preserved: float = 0
    comments: Sequence[str] = ()


def check_size(size: int) -> None:
    """Refuses a file that is too large, before it is read."""
    if size > MAX_BYTES:
        raise FormatError(f"it is larger than the limit of {MAX_BYTES:,} bytes")


def encode(state: State) -> bytes:
    """The bytes of a state file."""
    message = protos.State(
        model_checkpoint_path=state.latest, all_model_checkpoint_paths=state.stamps
    )
    if any(state.stamps.values()):
        message.all_model_checkpoint_timestamps.extend(state.stamps.values())
        message.last_preserved_timestamp = state.last_preserved
    comments = "".join(f"# {comment}\n" for comment in state.comments)
    return (text_format.MessageToString(message) + comments).encode()


def decode(data: bytes) -> State:
    """Parses a state file, also after an editor has changed its encoding or line ends."""
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig").replace("\r\n", "\n")
        text = text.replace("\r", "\n").removesuffix("\x1a")
        message = text_format.Merge(text, protos.State())
    except (UnicodeDecodeError, text_format.ParseError) as error:
        raise FormatError(f"it does not parse ({str(error)[:200]})") from None
    latest = message.model_checkpoint_path
    if not latest:
        raise FormatError("it names no checkpoint")
    paths, times = message.all_model_checkpoint_paths, message.all_model_checkpoint_timestamps
    if any("\0" in path for path in (latest, *paths)):
        raise FormatError("it lists a path with a zero byte")
    if any(len(path) > _MAX_PATH for path in (latest, *paths)):
        raise FormatError(f"it lists a path of more than {_MAX_PATH:,} characters")
    floor = message.last_preserved_timestamp
    if not all(map(math.isfinite, (floor, *times))):
        raise FormatError("it lists a time that is not finite")
    stamps = dict(zip(paths, times if len(times) == len(paths) else [0] * len(paths), strict=True))
    lines = (line.strip() for line in text.split("\n"))
    return State(latest, stamps, floor, [line[1:].strip() for line in lines if line[:1] == "#"])
