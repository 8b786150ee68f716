"""Where a restore puts its values."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from checkpoint_io.bundle.entries import StoredTensor
from checkpoint_io.bundle.strings import Packed
from checkpoint_io.transfer.links import Link
from checkpoint_io.transfer.sources import objects
from sharding_policies import geometry
from sharding_policies.dtypes import DType
from sharding_policies.geometry import Box
from sharding_policies.tensors import TensorInfo


class Request(NamedTuple):
    """A box of a tensor, and an array of that shape to fill. With no array it is only checked.

    For strings, an array of integers takes their lengths.
    """

    key: str
    box: Box
    out: NDArray[Any] | None = None


@dataclasses.dataclass(frozen=True, slots=True)
class Match:
    """A stored tensor, and the key, dtype and full shape that it arrives in."""

    key: str
    stored: StoredTensor
    dtype: DType
    shape: tuple[int, ...]
    keeps: bool = False  # Whether elements that the checkpoint lacks keep their present values.

    @classmethod
    def as_stored(cls, stored: StoredTensor) -> Match:
        """A tensor with nothing changed."""
        return cls(stored.key, stored, stored.dtype, stored.shape)

    @property
    def box(self) -> Box:
        """All of the target."""
        return geometry.whole(self.shape)

    def stored_part(self, box: Box) -> Box | None:
        """The part of a target box that the checkpoint has."""
        if self.shape == self.stored.shape:
            return box
        return geometry.intersect(box, geometry.whole(self.stored.shape))

    def requests(self, box: Box, out: NDArray[Any] | None = None) -> list[Request]:
        """The reads that fill `out` with a target box. Zeroes what a resize adds, if asked to."""
        part = self.stored_part(box)
        if out is not None and part is not box and part != box:
            if not self.keeps:
                _zero_outside(out, part.shape if part else (0,) * out.ndim)
            out = out[geometry.index_in(part, box)] if part else None
        return [Request(self.stored.key, part, out)] if part else []

    def info(self) -> TensorInfo:
        """The metadata of the whole target."""
        nbytes = None if self.dtype.itemsize else self.stored.nbytes
        return self.stored.label.on(
            TensorInfo(self.key, self.dtype.name, self.shape, nbytes=nbytes)
        )


def _zero_outside(out: NDArray[Any], kept: Sequence[int]) -> None:
    zero = b"" if out.dtype == object else np.zeros((), out.dtype)
    for axis, length in enumerate(kept):
        out[(*map(slice, kept[:axis]), slice(length, None))] = zero


class Target(abc.ABC):
    """Something that takes a box of one or more matched tensors."""

    parts: Sequence[tuple[Match, Box]]

    def abort(self) -> bool:
        """Leaves the target usable after a failed restore. Returns whether that has changed it."""
        return False


class ArrayTarget(Target):
    """A target that makes a new array."""

    array: Any


class InPlace(Target):
    """A target that lends its own host memory, for one part."""

    @abc.abstractmethod
    def memory(self) -> NDArray[Any]:
        """The array to fill. It is asked for only once everything has been checked."""

    def finish(self) -> None:
        """Follows the filling."""


class Whole(Target):
    """A target that takes all its parts at once."""

    def present(self, part: int) -> NDArray[Any] | None:
        """The present values of a part, for a resize that keeps them."""
        return None

    @abc.abstractmethod
    def take(self, values: Sequence[NDArray[Any]]) -> None:
        """Accepts an array for each part."""


class Piecewise(Target):
    """A target that takes one part a piece at a time, such as a mirrored variable."""

    @abc.abstractmethod
    def take(self, box: Box, values: NDArray[Any]) -> None:
        """Accepts the values of one box."""

    def take_strings(self, box: Box, strings: Packed) -> None:
        """Accepts one box of strings. A target may have a faster way than through objects."""
        self.take(box, objects(strings.elements(), box.shape))

    def finish(self) -> None:
        """Follows the last piece."""


class OnDevice(Target):
    """A target that takes its parts as buffers on devices, from several threads at once."""

    links: Sequence[Link]  # One for each part.

    def present(self, part: int) -> NDArray[Any] | None:
        """The present values of a part that comes whole, for a resize that keeps them."""
        return None

    @abc.abstractmethod
    def take(self, part: int, box: Box, buffer: Any) -> None:
        """Accepts a whole part or a tile of one. Calls for one part come one at a time."""

    @abc.abstractmethod
    def finish(self) -> None:
        """Follows the last tile of the last part."""


class Composite(Target):
    """A target that is built from others."""

    # Whether it must be closed before the next is opened, since it holds spare memory meanwhile.
    opens_alone = True

    @abc.abstractmethod
    def open(self) -> Sequence[Target]:
        """Makes the targets that take its parts."""

    @abc.abstractmethod
    def close(self) -> None:
        """Follows their filling."""


class NewArray(InPlace, ArrayTarget):
    """A NumPy array that is allocated once its size is known to be backed by the files."""

    array: NDArray[Any]

    def __init__(self, match: Match, box: Box, present: Any = None) -> None:
        self.parts = [(match, box)]
        self._present = present

    def memory(self) -> NDArray[Any]:
        ((match, box),) = self.parts
        self.array = blank_array(match, box, self._present)
        return self.array


def blank_array(match: Match, box: Box, present: Any) -> NDArray[Any]:
    if not match.keeps or match.stored_part(box) == box:
        return np.empty(box.shape, match.dtype.numpy)
    if present is None:  # It is being created, so there is nothing to keep.
        return (
            np.full(box.shape, b"", object)
            if not match.dtype.itemsize
            else np.zeros(box.shape, match.dtype.numpy)
        )
    return np.array(present, match.dtype.numpy)
