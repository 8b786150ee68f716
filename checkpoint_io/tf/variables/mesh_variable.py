"""A tensor that is held as one variable on each device of a mesh."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from checkpoint_io.restore.object_graph import VALUE
from checkpoint_io.tf.private import internals
from checkpoint_io.tf.private.holdings import Holding
from sharding_policies.geometry import Box
from sharding_policies.mesh import Sharding
from sharding_policies.slice_spec import format_spec


class MeshVariable(internals.Trackable, Sequence[tf.Variable]):  # type: ignore[misc]
    """The `tf.Variable` of each device, in the mesh's order, each with its `SaveSliceInfo`.

    A checkpoint saves and restores it as one tensor, and writes each replica once.

    Attributes:
        sharding: The mesh and the spec.
        shape: The shape of the whole tensor.
        dtype: Its dtype.
    """

    def __init__(
        self, variables: Sequence[tf.Variable], sharding: Sharding, shape: Sequence[int]
    ) -> None:
        self._variables = tuple(variables)
        self.sharding = sharding
        self.shape = tf.TensorShape(shape)
        self.dtype = variables[0].dtype

    def __getitem__(self, position: int | slice) -> Any:
        return self._variables[position]

    def __len__(self) -> int:
        return len(self._variables)

    def __repr__(self) -> str:
        return f"<MeshVariable {self.dtype.name}{self.shape.as_list()} {self.sharding}>"

    def _gather_saveables_for_checkpoint(self) -> dict[str, Any]:
        return {VALUE: self._saveables}

    def _saveables(self, name: str) -> list[_Replicas]:
        replicas: dict[Box, list[tf.Variable]] = {}
        for box, variable in zip(self.sharding.boxes(self.shape).values(), self, strict=True):
            if box.size or not self.shape.num_elements():
                replicas.setdefault(box, []).append(variable)
        return [
            _Replicas(variables, format_spec(self.shape, box), name, self.sharding)
            for box, variables in replicas.items()
        ]


class _Replicas(internals.ResourceVariableSaveable):  # type: ignore[misc]
    """Saves the first of several equal variables, and restores them all."""

    def __init__(
        self, variables: Sequence[tf.Variable], spec: str, name: str, sharding: Sharding
    ) -> None:
        first = variables[0]
        super().__init__(first, spec, name)
        self._variables = variables
        handles = [variable.handle for variable in variables]
        self.holding = Holding(handles, first.device, first.dtype, first.shape, spec, sharding)

    def restore(
        self,
        restored_tensors: Sequence[tf.Tensor],
        restored_shapes: Sequence[tf.TensorShape] | None,
    ) -> tf.Operation | None:
        return tf.group([v.assign(restored_tensors[0], read_value=False) for v in self._variables])
