"""The index key of a slice, in the order-preserving encoding that TensorFlow calls OrderedCode."""

from __future__ import annotations

import re
from collections.abc import Sequence

# A start and a length. An axis that is not cut may be written as (0, -1).
Extent = tuple[int, int]

_SPECIAL = re.compile(b"[\x00\xff]")
_ESCAPES = {b"\x00": b"\x00\xff", b"\xff": b"\xff\x00"}


def slice_key(name: bytes, extents: Sequence[Extent]) -> bytes:
    """A slice's key: zero, the tensor's name, the rank, then the start and length on each axis."""
    escaped = _SPECIAL.sub(lambda match: _ESCAPES[match[0]], name)
    rank = bytes([1, len(extents)]) if extents else b"\0"
    numbers = b"".join(_signed(start) + _signed(length) for start, length in extents)
    return b"\0" + escaped + b"\0\x01" + rank + numbers


def _signed(value: int) -> bytes:
    """Two's complement in n bytes, with the top n bits flipped to encode the length."""
    width = (~value if value < 0 else value).bit_length() // 7 + 1
    marker = (1 << width) - 1 << 7 * width
    return (value % (1 << 8 * width) ^ marker).to_bytes(width, "big")
