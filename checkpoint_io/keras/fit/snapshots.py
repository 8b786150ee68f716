"""Variables' values at one moment. They share the buffers, so only what changes costs memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from checkpoint_io.tf.private import holdings, internals
from checkpoint_io.tf.variables import tensors

Snapshot = dict[str, Any]


def read(variables: Sequence[Any]) -> list[Any]:
    """A tensor for each variable, on its own device."""
    held = [holdings.of_trackable(each) or holdings.of_variable(each) for each in variables]
    shared = iter(holdings.read_together([h for h in held if isinstance(h, holdings.Holding)]))
    return [
        next(shared) if isinstance(holding, holdings.Holding) else tf.convert_to_tensor(variable)
        for variable, holding in zip(variables, held, strict=True)
    ]


def is_on_host(tensor: Any) -> bool:
    """Whether NumPy can view a tensor."""
    return tensors.on_host(tensor.backing_device, internals.local_task())


def take(variables: Mapping[str, Any]) -> Snapshot:
    """The present values."""
    return dict(zip(variables, read(list(variables.values())), strict=True))


def changed(earlier: Snapshot, variables: Mapping[str, Any]) -> Snapshot:
    """The part of a snapshot that the variables no longer hold."""
    now = take(variables)
    return {k: value for k, value in earlier.items() if k in now and not _same(value, now[k])}


def put_back(earlier: Snapshot, variables: Mapping[str, Any]) -> None:
    """Assigns the values of a snapshot."""
    for key, value in earlier.items():
        variables[key].assign(value)


def _same(a: Any, b: Any) -> bool:
    if a.shape != b.shape:
        return False
    if is_on_host(a) and is_on_host(b):
        first, second = (tensors.to_array(each).ctypes.data for each in (a, b))
        if first == second:
            return True
    with tf.device(a.device):
        same = a == b
        if a.dtype.is_floating:
            same |= tf.math.is_nan(a) & tf.math.is_nan(b)
        return bool(tf.reduce_all(same))
