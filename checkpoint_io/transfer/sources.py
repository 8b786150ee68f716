"""Where a save gets its values."""

from __future__ import annotations

import abc
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from checkpoint_io.bundle import variants
from checkpoint_io.runtime.tasks import shielded
from checkpoint_io.transfer.links import Buffer, Link, Tile, tiles
from sharding_policies import dtypes, geometry
from sharding_policies.geometry import Box
from sharding_policies.tensors import TensorInfo, string_info

# Each size costs a compile for each shape of buffer, so there are few sizes.
TILE_BYTES = (16 << 20, 2 << 20, 256 << 10)


class Source(abc.ABC):
    """The values of one `TensorInfo`, which threads fetch box by box."""

    info: TensorInfo
    # The byte length of each element of a string tensor, in the shape of the held box.
    lengths: NDArray[Any]
    # See `StoredPiece.dashed`.
    dashed: frozenset[int] = frozenset()
    # Whether `read` only makes a view, so that a large box costs nothing.
    is_view = False

    @abc.abstractmethod
    def read(self, box: Box) -> NDArray[Any]:
        """The elements of a box inside `info.box`. Strings and variants are `bytes` objects."""

    def read_joined(self, box: Box) -> bytes:
        """The strings of a box, end to end."""
        return b"".join(self.read(box).ravel().tolist())

    def on_devices(self) -> Sequence[DeviceSource]:
        """The buffers on accelerators that the values come from."""
        return ()

    @abc.abstractmethod
    def release(self) -> None:
        """Drops the values, once they have all been read."""


class DeviceSource(Source):
    """A device's buffer, which is copied to the host in tiles unless a snapshot has moved it."""

    # Whether the framework leaves this buffer alone when the values are next updated.
    is_immutable = False

    def __init__(self, info: TensorInfo, link: Link, buffer: Buffer) -> None:
        self.info = info
        self.link = link
        self.buffer = buffer

    def on_devices(self) -> Sequence[DeviceSource]:
        return () if self.is_view else (self,)

    def move_to_host(self, values: NDArray[Any]) -> None:
        """Replaces the device's buffer with its values on the host."""
        self.buffer, self.is_view = values, True

    def tiles(self, box: Box, most_bytes: int) -> Iterator[Tile]:
        """A box's tiles, of at most `most_bytes`. A whole buffer up to twice that is one tile."""
        held, width = self.info.box, dtypes.BY_NAME[self.info.dtype].itemsize
        is_small = held.size * width <= (2 * most_bytes if box == held else TILE_BYTES[-1])
        if is_small or not self.link.can_cut(self.info.dtype, len(held.shape)):
            return iter([Tile(held, box)])
        fitting = min(most_bytes, box.size * width)
        size = next((size for size in TILE_BYTES if size <= fitting), TILE_BYTES[-1])
        return tiles(box, held, size // width)

    def read(self, box: Box) -> NDArray[Any]:
        if self.is_view:
            view: NDArray[Any] = self.buffer[geometry.index_in(box, self.info.box)]
            return view
        return self._read_tiles(box)

    @shielded
    def _read_tiles(self, box: Box) -> NDArray[Any]:
        values = np.empty(box.shape, dtypes.BY_NAME[self.info.dtype].numpy)
        for tile in self.tiles(box, TILE_BYTES[0]):
            values[geometry.index_in(tile.used, box)] = fetch([(self, tile)])[0]
        return values

    def release(self) -> None:
        del self.buffer


def fetch(wanted: Sequence[tuple[DeviceSource, Tile]]) -> list[NDArray[Any]]:
    """The used parts of tiles that lie on one device, fetched as one batch."""
    link = wanted[0][0].link
    buffers = [
        source.buffer
        if box == source.info.box
        else link.cut(source.buffer, geometry.offset_in(box, source.info.box), box.shape)
        for source, (box, _) in wanted
    ]
    found = []
    for values, (source, (box, used)) in zip(link.fetch(buffers), wanted, strict=True):
        typed = values.view(dtypes.BY_NAME[source.info.dtype].numpy)
        found.append(typed if used == box else typed[geometry.index_in(used, box)])
    return found


class ArraySource(Source):
    """An array in host memory."""

    is_view = True

    def __init__(self, info: TensorInfo, array: NDArray[Any]) -> None:
        self.info = info
        self._array = array

    def read(self, box: Box) -> NDArray[Any]:
        if box is self.info.box:
            return self._array
        return self._array[geometry.index_in(box, self.info.box)]

    def release(self) -> None:
        del self._array


class _TextSource(ArraySource):
    """A NumPy array of any kind of text, encoded as it is read."""

    def read(self, box: Box) -> NDArray[Any]:
        values = super().read(box)
        return objects([_encoded(value) for value in values.flat], values.shape)


def objects(elements: list[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    """An object array. `np.array` would turn bytes into fixed-width text and trim their zeros."""
    array = np.empty(len(elements), object)
    array[:] = elements
    return array.reshape(shape)


def array_source(key: str, value: Any, snapshot: bool) -> Source:
    """A source for anything that NumPy can view. With `snapshot`, it outlasts later changes."""
    try:
        array = _as_array(value)
        dtype = dtypes.lookup(array.dtype)
        if snapshot:
            array = array.copy()
        if dtype.itemsize:
            return ArraySource(TensorInfo(key, dtype.name, array.shape), array)
        if array.size and all(isinstance(element, variants.Variant) for element in array.flat):
            nbytes = variants.encoded_size(array.flat)
            return ArraySource(TensorInfo(key, "variant", array.shape, nbytes=nbytes), array)
        sizes = (len(_encoded(element)) for element in array.flat)
        lengths = np.fromiter(sizes, np.int64, array.size).reshape(array.shape)
    except (TypeError, ValueError) as error:
        raise TypeError(f"Cannot save {key!r}: {error}.") from None
    source = _TextSource(string_info(key, array.shape, None, lengths), array)
    source.lengths = lengths
    return source


def _as_array(value: Any) -> NDArray[Any]:
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError("a checkpoint cannot hold a mask; save the data and the mask apart")
    if isinstance(value, bytes | str):
        return objects([value], ())
    array = np.asarray(value)
    if array.dtype.kind in "SU" and not isinstance(value, np.ndarray):
        return np.array(value, object)
    return array


def _encoded(element: Any) -> bytes:
    if isinstance(element, bytes):
        return element
    if isinstance(element, str):
        return element.encode()
    raise TypeError(f"it holds a {type(element).__name__}, and nothing is ever pickled")
