"""Variant entries: for each element a varint length, a serialized proto and a running checksum."""

from __future__ import annotations

from collections.abc import Iterable

from checkpoint_io.bundle import checksums, varints
from checkpoint_io.bundle.strings import crc_of_range
from checkpoint_io.bundle.table import ReadAt
from checkpoint_io.errors import FormatError


class Variant(bytes):
    """An element of a variant tensor: a `VariantTensorDataProto`, which is never parsed here."""

    __slots__ = ()


def encoded_size(elements: Iterable[bytes]) -> int:
    """The size of the entry that `encode` returns."""
    return sum(len(varints.encode(len(element))) + len(element) + 4 for element in elements)


def encode(elements: Iterable[bytes]) -> tuple[bytes, int]:
    """The bytes of the entry and its checksum."""
    parts, crc = [], 0
    for element in elements:
        trailer, crc = _trailer(element, crc)
        parts += [varints.encode(len(element)), element, trailer]
    return b"".join(parts), crc


def decode(data: bytes, count: int) -> tuple[list[Variant], int]:
    """The elements of an entry and its checksum."""
    elements, position, crc = [], 0, 0
    for _ in range(count):
        length, position = varints.decode(data, position)
        elements.append(Variant(data[position : position + length]))
        trailer, crc = _trailer(elements[-1], crc)
        position += length + 4
        if data[position - 4 : position] != trailer:
            raise FormatError("checksum mismatch")
    return elements, crc


def checksum(read: ReadAt, size: int, count: int) -> int:
    """The checksum that `decode` gives, without holding an element in memory."""
    position = crc = 0
    for _ in range(count):
        length, used = varints.decode(read(position, min(size - position, 10)), 0)
        start, position = position + used, position + used + length + 4
        if position > size:
            raise FormatError("checksum mismatch")
        crc = checksums.crc(length.to_bytes(8, "little"), crc)
        crc = crc_of_range(read, start, start + length, crc)
        trailer = checksums.mask(crc).to_bytes(4, "little")
        if read(position - 4, 4) != trailer:
            raise FormatError("checksum mismatch")
        crc = checksums.crc(trailer, crc)
    return crc


def _trailer(element: bytes, crc: int) -> tuple[bytes, int]:
    crc = checksums.crc(memoryview(element), checksums.crc(len(element).to_bytes(8, "little"), crc))
    trailer = checksums.mask(crc).to_bytes(4, "little")
    return trailer, checksums.crc(trailer, crc)
