"""What JAX knows of an array beyond its elements: that it is a random key, or weakly typed."""

from __future__ import annotations

from typing import Any

import jax
from jax.extend.core import primitives

from checkpoint_io.jax.shardings import sharding_of


def is_key(value: Any) -> bool:
    """Whether an array, or what stands for one, holds typed random keys."""
    return isinstance(value, jax.Array | jax.ShapeDtypeStruct) and jax.dtypes.issubdtype(
        value.dtype, jax.dtypes.prng_key
    )


def stored_array(key: str, array: Any) -> Any:
    """The array that a checkpoint holds for this one: itself, or the bits of its random keys."""
    if isinstance(array, jax.core.Tracer):
        raise TypeError(f"Cannot save {key!r} from inside a traced function.")
    if array.is_deleted():
        raise ValueError(
            f"Cannot save {key!r}: it was deleted, or donated to a function. "
            "Save what that function returned."
        )
    return jax.random.key_data(array) if is_key(array) else array


def stored_like(like: Any) -> Any:
    """What to restore into for `like`: itself, or what stands for the bits of its random keys."""
    if not is_key(like):
        return like
    if isinstance(like, jax.Array) and not like.is_deleted():
        return jax.random.key_data(like)
    bits = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(like.shape, like.dtype))
    sharding = sharding_of(like) if getattr(like, "committed", True) else None
    return jax.ShapeDtypeStruct(bits.shape, bits.dtype, sharding=sharding)


def typed_like(array: Any, like: Any) -> Any:
    """A restored array as random keys, or weakly typed, if `like` is."""
    if is_key(like):
        # Tracing is the public way to the implementation of keys that have no values.
        found: list[Any] = []
        abstract = jax.ShapeDtypeStruct(like.shape, like.dtype)
        jax.eval_shape(lambda keys: found.append(jax.random.key_impl(keys)), abstract)
        return jax.random.wrap_key_data(array, impl=found[0])
    if isinstance(array, jax.Array) and getattr(like, "weak_type", False):
        convert = primitives.convert_element_type_p
        return convert.bind(array, new_dtype=array.dtype, weak_type=True, sharding=None)
    return array


def placed_like(values: Any, like: Any) -> Any:
    """Values that every process has on the host, on the devices of `like` if it names any."""
    sharding = sharding_of(like)
    if sharding is None:
        return values
    if not getattr(like, "committed", True):
        return jax.device_put(values)
    return jax.make_array_from_callback(values.shape, sharding, lambda index: values[index])
