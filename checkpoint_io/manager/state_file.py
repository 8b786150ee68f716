"""The `checkpoint` file that `tf.train.latest_checkpoint` reads. Our records are comments in it."""

from __future__ import annotations

import codecs
import dataclasses
import math
from collections.abc import Sequence

from google.protobuf import text_format

from checkpoint_io.bundle import protos
from checkpoint_io.errors import FormatError
from checkpoint_io.manager.retention import Record
from sharding_policies.errors import printable

NAME = "checkpoint"
MAX_BYTES = 64 << 20
_MAX_PATH = 4096
_COMMENT = "# shardwright "


@dataclasses.dataclass(frozen=True)
class State:
    """The checkpoints that a folder lists, oldest first, with their paths as they are written."""

    paths: Sequence[str]
    times: Sequence[float]
    last_preserved: float
    records: Sequence[Record] = ()


def encode(state: State) -> bytes:
    """The bytes of the file."""
    message = protos.State(
        model_checkpoint_path=state.paths[-1],
        all_model_checkpoint_paths=state.paths,
        all_model_checkpoint_timestamps=state.times,
        last_preserved_timestamp=state.last_preserved,
    )
    comments = "".join(f"{_COMMENT}{record.to_json()}\n" for record in state.records)
    return (text_format.MessageToString(message) + comments).encode()


def decode(data: bytes) -> State:
    """Parses the file, also after an editor has changed its encoding or line ends."""
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig").replace("\r\n", "\n")
        text = text.replace("\r", "\n").removesuffix("\x1a")
        message = text_format.Merge(text, protos.State())
    except (UnicodeDecodeError, text_format.ParseError) as error:
        raise FormatError(f"it does not parse ({printable(str(error)[:200])})") from None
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
    listed = dict(
        zip(paths, times if len(times) == len(paths) else [floor] * len(paths), strict=True)
    )
    listed[latest] = listed.pop(latest, floor)
    lines = (line.strip() for line in text.split("\n"))
    records = [
        Record.from_json(line[len(_COMMENT) :]) for line in lines if line.startswith(_COMMENT)
    ]
    return State(list(listed), list(listed.values()), floor, list(filter(None, records)))
