"""4-bit floats: a checkpoint gives each a byte, and safetensors packs two, the first one low."""

from __future__ import annotations

from typing import IO, Any

import numpy as np

from checkpoint_io.bundle.entries import StoredTensor
from checkpoint_io.formats import foreign
from checkpoint_io.storage import Location

DTYPE = "float4_e2m1fn"
_STEP_BYTES = 2 << 20


def unpacked(tensor: StoredTensor, place: Location, files: foreign.Files) -> StoredTensor:
    """A copy, in a temporary file, of a tensor whose elements are packed at its offset."""
    start, length = tensor.pieces[0].offset, tensor.nbytes // 2
    if start + length > place.storage.size(place.path):
        raise EOFError(place.path)
    with files.unpacking(tensor.nbytes) as (number, out):
        for at in range(0, length, _STEP_BYTES):
            data = place.storage.read(place.path, start + at, min(_STEP_BYTES, length - at))
            pairs = np.frombuffer(data, np.uint8)
            out.write(np.stack([pairs & 15, pairs >> 4], axis=1).tobytes())
    return foreign.raw_tensor(tensor.key, tensor.dtype, tensor.shape, number, 0)


class Packer:
    """Packs elements into a file as they come, in runs of any length."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._odd = file, b""

    def write(self, elements: Any) -> None:
        """Takes a byte for each element."""
        codes = np.frombuffer(self._odd + bytes(elements), np.uint8) & 15
        even = codes.size - codes.size % 2
        self._file.write((codes[:even:2] | codes[1:even:2] << 4).tobytes())
        self._odd = codes[even:].tobytes()
