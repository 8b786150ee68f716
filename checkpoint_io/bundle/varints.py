"""Base-128 integers, one at a time and in bulk."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from checkpoint_io.errors import FormatError

_MAX_BYTES = 9  # Enough for any size or offset, and safe in an int64.


def encode(value: int) -> bytes:
    """Encodes one non-negative integer."""
    out = bytearray()
    while value >= 128:
        out.append(value & 127 | 128)
        value >>= 7
    out.append(value)
    return bytes(out)


def decode(data: bytes, position: int) -> tuple[int, int]:
    """Returns the integer at `position` and the position after it."""
    value = 0
    for count, byte in enumerate(data[position : position + _MAX_BYTES]):
        value |= (byte & 127) << 7 * count
        if byte < 128:
            return value, position + count + 1
    raise FormatError("a number is cut short or too large")


def encode_many(values: NDArray[Any]) -> bytes:
    """Encodes a vector of non-negative integers."""
    width = len(encode(int(values.max(initial=0))))
    if width == 1:
        return values.astype(np.uint8).tobytes()
    rest = values.astype(np.int64)[:, None] >> np.arange(0, 7 * width, 7)
    digits = (rest & 127 | (rest >= 128) << 7).astype(np.uint8)
    used = rest > 0
    used[:, 0] = True
    return bytes(digits[used].tobytes())


def decode_many(data: bytes, most: int) -> tuple[NDArray[np.int64], int]:
    """Decodes up to `most` leading integers, at least one, and counts the bytes they took."""
    digits = np.frombuffer(data, np.uint8)
    if (short := digits[:most]).size and short.max() < 128:
        return short.astype(np.int64), short.size
    lasts = np.flatnonzero(digits < 128)[:most]
    widths = np.diff(lasts, prepend=-1)
    if not lasts.size or widths.max() > _MAX_BYTES:
        raise FormatError("a string length is cut short or too large")
    values = digits[lasts].astype(np.int64)
    for back in range(1, int(widths.max())):
        longer = widths > back
        values[longer] = values[longer] << 7 | digits[lasts[longer] - back] & 127
    return values, int(lasts[-1]) + 1
