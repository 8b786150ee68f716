"""Sharded JAX arrays as targets for the engine."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from checkpoint_io.errors import Fault, MismatchError
from checkpoint_io.jax.shardings import box_of
from checkpoint_io.transfer.targets import Composite, Match, Piecewise, Target
from sharding_policies import geometry
from sharding_policies.errors import printable
from sharding_policies.geometry import Box

_update = jax.jit(jax.lax.dynamic_update_slice, donate_argnums=0)


class _Block(Piecewise):
    """One box of the array, put together on the first device that holds it."""

    def __init__(self, match: Match, box: Box, device: Any, present: Any) -> None:
        self.parts = [(match, box)]
        self._box, self._dtype = box, match.dtype.numpy
        self._place = jax.sharding.SingleDeviceSharding(device)
        self.value = None if present is None else jnp.copy(jax.device_put(present, self._place))

    def take(self, box: Box, values: NDArray[Any]) -> None:
        piece = jax.device_put(values, self._place)
        if box == self._box:
            self.value = piece
            return
        self.finish()
        # Waiting keeps pieces from queueing up on the host.
        self.value = _update(
            self.value, piece, geometry.offset_in(box, self._box)
        ).block_until_ready()

    def finish(self) -> None:
        if self.value is None:
            self.value = jnp.zeros(self._box.shape, self._dtype, device=self._place)


class JaxTarget(Composite):
    """Makes an array with the sharding, memory kind and device layout of `like`."""

    def __init__(self, match: Match, like: Any) -> None:
        dtype, name = match.dtype.numpy, printable(match.key)
        if dtype == np.dtype(object) or jax.dtypes.canonicalize_dtype(dtype) != dtype:
            raise MismatchError(
                f"JAX cannot hold {name} as {match.dtype.name}. For 64 bits, set jax_enable_x64, "
                "or ask for 32 bits with RestoreRules(cast=True).",
                Fault.DTYPE,
            )
        try:
            indexes = like.sharding.addressable_devices_indices_map(match.shape)
        except (ValueError, AssertionError) as error:
            raise MismatchError(f"{name} cannot take the sharding asked for: {error}") from None
        self._match, self._like = match, like
        self._boxes = {device: box_of(index, match.shape) for device, index in indexes.items()}
        self.parts = [(match, box) for box in dict.fromkeys(self._boxes.values())]

    def open(self) -> Sequence[Target]:
        present = {}
        if self._match.keeps and isinstance(self._like, jax.Array):
            present = {shard.device: shard.data for shard in self._like.addressable_shards}
        self._blocks: dict[Box, _Block] = {}
        for device, box in self._boxes.items():
            if box not in self._blocks:
                self._blocks[box] = _Block(self._match, box, device, present.get(device))
        return list(self._blocks.values())

    def close(self) -> None:
        sharding, shards = self._like.sharding, []
        for device, box in self._boxes.items():
            place = jax.sharding.SingleDeviceSharding(device, memory_kind=sharding.memory_kind)
            shards.append(jax.device_put(self._blocks[box].value, place))
        del self._blocks
        self.array = jax.make_array_from_single_device_arrays(self._match.shape, sharding, shards)
        name = "format" if hasattr(self.array, "format") else "layout"  # JAX 0.6 has other names.
        wanted = getattr(self._like, name, None)
        layout = getattr(wanted, "layout", None) or getattr(wanted, "device_local_layout", None)
        if layout is not None and wanted != getattr(self.array, name):
            self.array = jax.device_put(self.array, wanted)
