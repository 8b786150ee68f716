"""Files that follow a device mesh."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from sharding_policies.base import ShardingPolicy, warn_once, warn_uncut
from sharding_policies.errors import PolicyError
from sharding_policies.geometry import Box, BoxIndex
from sharding_policies.mesh import Mesh, PartitionSpec, to_json
from sharding_policies.selectors import Selector, SelectorLike, name_of
from sharding_policies.tensors import Piece, TensorInfo, with_details, with_splittable

_Holders = tuple[int, ...]  # Positions in the mesh.
_Cut = tuple[_Holders, Box]


class MeshPolicy(ShardingPolicy):
    """Cuts tensors as a mesh would hold them, so that each device reads exactly its own pieces.

    Pieces share a file when the same devices hold them, and a replicated piece is written once.

        MeshPolicy(Mesh({"data": 2, "model": 4}), {"*kernel": PartitionSpec(None, "model")})

    Args:
        mesh: The mesh that will restore the checkpoint.
        rules: A mapping (or pairs) from selector to `PartitionSpec`, where the first match wins,
            or a function from `TensorInfo` to a spec or None. Scalars, and tensors with no spec,
            count as replicated.
        stock_compatible: As for `MaxShardSizePolicy`.

    Raises:
        TypeError: If `mesh`, a selector or a spec has the wrong type.
        ValueError: If a key pattern is malformed, or a spec names an axis that the mesh lacks.
    """

    def __init__(
        self,
        mesh: Mesh,
        rules: Mapping[Any, PartitionSpec]
        | Iterable[tuple[SelectorLike, PartitionSpec]]
        | Callable[[TensorInfo], PartitionSpec | None],
        *,
        stock_compatible: bool = True,
    ) -> None:
        if not isinstance(mesh, Mesh):
            raise TypeError(f"mesh must be a sharding_policies.Mesh, but is {mesh!r}.")
        self.mesh = mesh
        self.stock_compatible = stock_compatible
        self._choose = rules if callable(rules) else None
        pairs = () if callable(rules) else rules.items() if isinstance(rules, Mapping) else rules
        self._rules = {Selector(selector): mesh.shard(spec).spec for selector, spec in pairs}

    def plan(self, tensors: Sequence[TensorInfo]) -> list[list[Piece]]:
        blocks_of = functools.cache(self._blocks)  # Models repeat a few shapes many times.

        @functools.cache
        def cuts_of(spec: PartitionSpec, shape: Sequence[int], held: Box) -> list[_Cut]:
            index, holders = blocks_of(spec, shape)
            return [(holders[i], box) for i, box in index.overlapping(held)]

        all_devices = tuple(range(len(self.mesh.devices)))
        files: dict[_Holders, list[Piece]] = {}
        uncut = []
        for tensor in with_splittable(tensors, self.stock_compatible):
            spec = self._spec(tensor) if tensor.shape and tensor.box.size else None
            pieces = [(all_devices, tensor.box)]
            if spec is not None:
                try:
                    meeting = cuts_of(spec, tensor.shape, tensor.box)
                except ValueError as error:
                    raise PolicyError(f"{self!r} cannot cut {tensor.key}: {error}") from None
                if tensor.splittable or len(meeting) == 1:
                    pieces = meeting
                else:
                    uncut.append(tensor)
            for devices, box in pieces:
                files.setdefault(devices, []).append(Piece(tensor.key, box))
        for selector in self._rules:
            if not any(map(selector, tensors)):
                warn_once(self, repr(selector), f"found no tensor for the rule {selector!r}.")
        warn_uncut(self, uncut, "leaves unsplittable tensors whole", "Leave them out of the rules")
        return [files[devices] for devices in sorted(files, key=lambda d: (len(d), d))]

    def _annotate(self, tensors: list[TensorInfo]) -> list[TensorInfo]:
        encode = functools.cache(lambda spec: to_json(self.mesh.shard(spec)))
        specs = (self._spec(tensor) if tensor.shape else None for tensor in tensors)
        return [
            tensor if spec is None else with_details(tensor, _sharding=encode(spec))
            for tensor, spec in zip(tensors, specs, strict=True)
        ]

    def _spec(self, tensor: TensorInfo) -> PartitionSpec | None:
        if self._choose is not None:
            return self._choose(tensor)
        return next((spec for selector, spec in self._rules.items() if selector(tensor)), None)

    def _blocks(self, spec: PartitionSpec, shape: Sequence[int]) -> tuple[BoxIndex, list[_Holders]]:
        """The distinct boxes of a tensor, and the devices that hold each."""
        holders: dict[Box, list[int]] = {}
        for position, box in enumerate(self.mesh.shard(spec).boxes(shape).values()):
            holders.setdefault(box, []).append(position)
        return BoxIndex(list(holders)), [tuple(devices) for devices in holders.values()]

    @property
    def description(self) -> str:
        return f"Pieces as {self.mesh!r} holds them"

    def __repr__(self) -> str:
        rules = repr(self._rules) if self._choose is None else name_of(self._choose)
        opt_out = "" if self.stock_compatible else ", stock_compatible=False"
        return f"{type(self).__name__}({self.mesh!r}, {rules}{opt_out})"
