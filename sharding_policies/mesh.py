"""Device meshes and partition specs: which device holds which box."""

from __future__ import annotations

import dataclasses
import itertools
import json
import math
import operator
import types
from collections.abc import Hashable, Iterable, Mapping, Sequence

import msgspec

from sharding_policies.geometry import Box

_MAX_DEVICES = 1 << 20


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class PartitionSpec:
    """Names the mesh axes that cut each dimension of a tensor.

    Dimensions left off the end stay whole, and the tensor is replicated along unused mesh axes.

    Args:
        *dims: For each dimension an axis name, a tuple of names (major to minor), or None.

    Raises:
        TypeError, ValueError: If an axis name is not text, or is used twice.
    """

    dims: tuple[tuple[str, ...], ...]

    def __init__(self, *dims: str | Sequence[str] | None) -> None:
        axes = tuple(
            () if dim is None else tuple(dim) if isinstance(dim, tuple | list) else (dim,)
            for dim in dims
        )
        names = list(itertools.chain(*axes))
        if not all(isinstance(name, str) for name in names):
            raise TypeError(f"PartitionSpec takes axis names, tuples of them or None: {dims!r}.")
        if len(set(names)) < len(names):
            raise ValueError(f"PartitionSpec{dims!r} uses a mesh axis more than once.")
        object.__setattr__(self, "dims", axes)

    def __repr__(self) -> str:
        dims = (repr(dim[0] if len(dim) == 1 else dim or None) for dim in self.dims)
        return f"PartitionSpec({', '.join(dims)})"


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Mesh:
    """Devices on a grid with named axes.

    Args:
        axes: The length of each axis, major to minor.
        devices: A device for each grid point, in row-major order. By default, the numbers from 0.

    Raises:
        TypeError, ValueError: If the axes are malformed, or the devices do not fill the grid.
    """

    _axes: tuple[tuple[str, int], ...]
    devices: tuple[Hashable, ...]

    def __init__(self, axes: Mapping[str, int], devices: Iterable[Hashable] | None = None) -> None:
        if not isinstance(axes, Mapping) or not all(isinstance(name, str) for name in axes):
            raise TypeError(f'A mesh takes axes such as {{"x": 2, "y": 4}}, not {axes!r}.')
        pairs = tuple((name, operator.index(length)) for name, length in axes.items())
        size = math.prod(length for _, length in pairs)
        if any(length < 1 for _, length in pairs) or size > _MAX_DEVICES:
            raise ValueError(
                f"Mesh axes must be at least 1 long, with at most {_MAX_DEVICES:,} devices in "
                f"all, but are {dict(pairs)}."
            )
        members = tuple(range(size) if devices is None else getattr(devices, "flat", devices))
        if len(members) != size or len(set(members)) != size:
            raise ValueError(
                f"The mesh {dict(pairs)} needs {size} different devices, but got {len(members)}, "
                f"{len(set(members))} of them different."
            )
        object.__setattr__(self, "_axes", pairs)
        object.__setattr__(self, "devices", members)

    @property
    def axes(self) -> Mapping[str, int]:
        """The length of each axis, major to minor."""
        return types.MappingProxyType(dict(self._axes))

    def shard(self, spec: PartitionSpec) -> Sharding:
        """Pairs this mesh with a partition spec.

        Args:
            spec: The mesh axes that cut each dimension of a tensor.

        Returns:
            A sharding, with `mesh`, `spec` and `boxes(shape)`.

        Raises:
            ValueError: If `spec` names an axis that this mesh lacks.
        """
        return Sharding(self, spec)

    def __repr__(self) -> str:
        return f"Mesh({dict(self._axes)})"


@dataclasses.dataclass(frozen=True)
class Sharding:
    """A partition spec on a mesh, as `Mesh.shard` returns it."""

    mesh: Mesh
    spec: PartitionSpec

    def __post_init__(self) -> None:
        if not isinstance(self.spec, PartitionSpec):
            raise TypeError(f"Expected a sharding_policies.PartitionSpec, not {self.spec!r}.")
        for name in itertools.chain(*self.spec.dims):
            if name not in self.mesh.axes:
                raise ValueError(f"{self.spec!r} names the axis {name!r}, not in {self.mesh!r}.")

    def _padded_dims(self, rank: int) -> tuple[tuple[str, ...], ...]:
        """The mesh axes of each dimension of a tensor of this rank."""
        if any(self.spec.dims[rank:]):
            raise ValueError(f"{self.spec!r} has more dimensions than the rank, {rank}.")
        return (self.spec.dims + ((),) * rank)[:rank]

    def boxes(self, shape: Sequence[int]) -> dict[Hashable, Box]:
        """The box that each device holds of a tensor of this shape.

        An uneven dimension is cut as XLA cuts it: into blocks of ceil(length / count), so that the
        last ones are shorter or empty.
        """
        axes, dims = self.mesh.axes, self._padded_dims(len(shape))
        points = itertools.product(*map(range, axes.values()))
        boxes = {}
        for device, point in zip(self.mesh.devices, points, strict=True):
            at = dict(zip(axes, point, strict=True))
            start, lengths = [], []
            for length, names in zip(shape, dims, strict=True):
                block, count = 0, 1
                for name in names:
                    block, count = block * axes[name] + at[name], count * axes[name]
                width = -(-length // count)
                start.append(min(block * width, length))
                lengths.append(min(width, length - start[-1]))
            boxes[device] = Box(start, lengths)
        return boxes


class _Record(msgspec.Struct):
    """A sharding as a checkpoint stores it."""

    mesh: list[tuple[str, int]]
    spec: list[list[str]]


def to_json(sharding: Sharding) -> str:
    """The form in which a checkpoint records a sharding. Devices are left out."""
    record = {"mesh": sharding.mesh._axes, "spec": sharding.spec.dims}
    return json.dumps(record, separators=(",", ":"))


def from_json(text: str) -> Sharding:
    """The inverse of `to_json`, with numbers for devices. Raises `ValueError` for other text."""
    try:
        record = msgspec.convert(json.loads(text), _Record)
        return Mesh(dict(record.mesh)).shard(PartitionSpec(*record.spec))
    except (msgspec.ValidationError, RecursionError) as error:
        raise ValueError(f"not a sharding record ({error})") from None


def device_number(device: Hashable) -> int:
    """A device's index within its type, from a number, a TensorFlow name or a JAX device."""
    number = getattr(device, "id", None)
    if number is None:
        number = str(getattr(device, "name", device)).rpartition(":")[2]
    try:
        return int(number)
    except ValueError:
        raise ValueError(f"The device {device!r} has no number.") from None
