"""Sends each array to the code for its framework, which is imported only if it is in use."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from checkpoint_io.bundle.variants import Variant
from checkpoint_io.keras.private.layers import is_keras_variable
from checkpoint_io.keras.private.variables import backend_name, value_of
from checkpoint_io.transfer.sources import Source, array_source
from checkpoint_io.transfer.targets import Match, NewArray, Target
from checkpoint_io.trees import plain
from sharding_policies import dtypes, geometry, log
from sharding_policies.tensors import with_details

_ELEMENTS_AT_ONCE = 1 << 20


def is_tensorflow(value: Any) -> bool:
    """Whether a value is a TensorFlow tensor or variable."""
    tf = sys.modules.get("tensorflow")
    if tf is None or isinstance(value, np.ndarray):
        return False
    return bool(tf.is_tensor(value)) or any(
        kind.__name__ == "Trackable" for kind in type(value).__mro__
    )


def is_jax(value: Any) -> bool:
    """Whether a value is a `jax.Array`."""
    return isinstance(value, getattr(sys.modules.get("jax"), "Array", ()))


def unwrapped(value: Any) -> Any:
    """The array of a Keras variable on the JAX backend, and any other value itself."""
    return value_of(value) if is_keras_variable(value) and backend_name() == "jax" else value


def is_partial(value: Any) -> bool:
    """Whether a value is a `jax.Array` that other processes hold parts or replicas of."""
    return is_jax(value) and not getattr(value, "is_fully_addressable", True)


def _jax_leaves(value: Any) -> Any:
    """The module for JAX's arrays, if a value is one or stands for one."""
    jax = sys.modules.get("jax")
    if jax is None or not isinstance(value, jax.Array | jax.ShapeDtypeStruct):
        return None
    from checkpoint_io.jax import leaves

    return leaves


def is_key(value: Any) -> bool:
    """Whether a value holds JAX's typed random keys, or stands for them."""
    return bool((leaves := _jax_leaves(value)) and leaves.is_key(value))


def stored_like(like: Any) -> Any:
    """What has the shape and the dtype that a checkpoint holds for `like`."""
    return leaves.stored_like(like) if (leaves := _jax_leaves(like)) else like


def typed_like(array: Any, like: Any) -> Any:
    """The inverse of `stored_like`, for a restored array."""
    return leaves.typed_like(array, like) if (leaves := _jax_leaves(like)) else array


def placed_like(array: NDArray[Any], like: Any) -> Any:
    """A small array on the devices of `like`, if it names any."""
    return leaves.placed_like(array, like) if (leaves := _jax_leaves(like)) else array


def is_description(value: Any) -> bool:
    """Whether a value has a shape and a dtype, and is not one of JAX's containers of arrays."""
    if isinstance(value, Mapping) or not (hasattr(value, "shape") and hasattr(value, "dtype")):
        return False
    jax = sys.modules.get("jax")
    return jax is None or isinstance(value, tuple) or jax.tree_util.all_leaves([value])


def sources(arrays: Mapping[str, Any], stock_compatible: bool, snapshot: bool) -> list[Source]:
    """The sources for named arrays. With `snapshot`, later changes do not reach them."""
    found: list[Source] = []
    for key, value in arrays.items():
        if is_jax(value):
            from checkpoint_io.jax.sources import jax_sources

            found += jax_sources(key, value, stock_compatible, snapshot)
        elif is_tensorflow(value):
            found += _tensorflow_sources(key, value, stock_compatible, snapshot)
        else:
            found.append(array_source(key, plain.storable(value), snapshot))
    for source in found:
        if source.info.task:  # This process writes them all.
            source.info = with_details(source.info, task="")
    return found


def _tensorflow_sources(
    key: str, value: Any, stock_compatible: bool, snapshot: bool
) -> list[Source]:
    try:
        from checkpoint_io.tf.graph.by_name import value_sources
    except ImportError as error:
        log.warning("Copying each tensor whole to save it: %s", error, once=True)
        return [array_source(key, value.numpy(), snapshot=False)]
    return value_sources(key, value, stock_compatible, snapshot)


def holds_variants(value: Any) -> bool:
    """Variants load as object arrays, as strings do, so only the elements tell them apart."""
    return (
        isinstance(value, np.ndarray)
        and value.dtype == object
        and all(isinstance(element, Variant) for element in value.flat)
    )


def target(match: Match, like: Any) -> Target:
    """A target whose `array` attribute ends up as the kind of array that `like` asks for."""
    jax_sharding = getattr(sys.modules.get("jax.sharding"), "Sharding", ())
    if isinstance(getattr(like, "sharding", None), jax_sharding):
        from checkpoint_io.jax.shardings import sharding_of
        from checkpoint_io.jax.targets import JaxTarget

        if sharding_of(like) is not None:
            return JaxTarget(match, like)
    if match.keeps and match.stored_part(match.box) != match.box and is_tensorflow(like):
        return _OverVariable(match, match.box, like)
    return NewArray(match, match.box, like)


class _OverVariable(NewArray):
    """Starts from the values of any kind of TensorFlow variable, however it is spread out."""

    def memory(self) -> NDArray[Any]:
        ((match, whole),) = self.parts
        self.array = np.empty(whole.shape, match.dtype.numpy)
        for source in _tensorflow_sources(
            match.key, self._present, stock_compatible=False, snapshot=False
        ):
            held = source.info.box
            for box in geometry.runs(held, 0, held.size, _ELEMENTS_AT_ONCE):
                self.array[geometry.index_in(box, whole)] = source.read(box)
        return self.array


def describe(key: str, value: Any) -> tuple[dtypes.DType, Sequence[int | None]]:
    """The dtype and shape of anything that has them, or of a Python scalar."""
    if isinstance(value, bool | int | float | complex | str | bytes):
        value = np.asarray(value)
    try:
        return dtypes.lookup(value.dtype), tuple(value.shape)
    except (AttributeError, TypeError, ValueError) as error:
        raise TypeError(f"{key!r} needs a shape and a dtype: {error}.") from None
