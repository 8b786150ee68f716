"""A variable on accelerators as a target."""

from __future__ import annotations

from typing import Any

import tensorflow as tf
from numpy.typing import NDArray

from checkpoint_io.tf.private import internals
from checkpoint_io.tf.private.holdings import Holding
from checkpoint_io.tf.variables import tensors
from checkpoint_io.tf.variables.links import is_accelerator, link_to
from checkpoint_io.transfer.targets import Match, OnDevice
from sharding_policies import geometry
from sharding_policies.geometry import Box


def is_on_accelerators(holding: Holding, match: Match) -> bool:
    """Whether a variable holds numbers, and only on accelerators of this process."""
    if "/device:CPU:" in holding.device:  # Asking for the task costs more than all the rest.
        return False
    task = internals.local_task()
    return (
        is_accelerator(holding.device, task)
        and bool(match.dtype.itemsize)
        and all(is_accelerator(handle.device, task) for handle in holding.handles[1:])
    )


class DeviceVariable(OnDevice):
    """A variable on accelerators. Values go to the first replica, and from there to the others."""

    def __init__(self, holding: Holding, match: Match, box: Box) -> None:
        self.parts = [(match, box)]
        self.links = [link_to(holding.device)]
        self._holding = holding
        self._is_allocated = False

    def present(self, part: int) -> NDArray[Any] | None:
        value = self._holding.read()
        return None if value is None else tensors.to_array(value)

    def take(self, part: int, box: Box, buffer: tf.Tensor) -> None:
        ((match, held),) = self.parts
        if box == held:
            for handle in self._holding.handles:
                internals.assign_variable_op(handle, buffer)
            self._is_allocated = True
            return
        self._allocate()
        for handle in self._holding.handles:
            link_to(handle.device).cutter(match.dtype.name).paste(
                handle, geometry.offset_in(box, held), buffer
            )
            internals.disable_copy_on_read(handle)  # Or every later read would make a copy.

    def finish(self) -> None:
        self._allocate()

    def _allocate(self) -> None:
        """Makes sure that each replica has a buffer of the right shape."""
        ((match, held),) = self.parts
        for handle in () if self._is_allocated else self._holding.handles:
            if not has_buffer(handle, self._holding, held):
                zeros = link_to(handle.device).cutter(match.dtype.name).zeros(held.shape)
                internals.assign_variable_op(handle, zeros)
            internals.disable_copy_on_read(handle)
        self._is_allocated = True


def has_buffer(handle: internals.Handle, holding: Holding, box: Box) -> bool:
    """Whether a replica has a buffer, and of the box's shape."""
    return bool(internals.var_is_initialized_op(handle)) and (
        holding.shape.is_fully_defined()
        or tuple(tf.raw_ops.VariableShape(input=handle, out_type=tf.int64)) == box.shape
    )
