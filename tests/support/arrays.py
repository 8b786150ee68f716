"""Random arrays, and comparing arrays bit for bit."""

import numpy as np

from sharding_policies import dtypes


def random_array(dtype, shape, rng=None):
    """Random bit patterns, NaNs among them."""
    rng = rng or np.random.default_rng(0)
    count = int(np.prod(shape))
    if dtype == "string":
        lengths = rng.choice([0, 1, 2, 5, 127, 128, 300], count)
        array = np.empty(count, object)
        array[:] = [rng.bytes(n) for n in lengths]
        return array.reshape(shape)
    kind = dtypes.BY_NAME[dtype]
    top = {"bool": 2, "int4": 16, "uint4": 16, "int2": 4, "uint2": 4, "float4_e2m1fn": 16}
    raw = rng.integers(0, top.get(dtype, 256), count * kind.itemsize, dtype=np.uint8)
    return raw.view(kind.numpy).reshape(shape)


def bits(value):
    """A value that compares equal just when shape and bits are."""
    array = value.numpy() if hasattr(value, "numpy") else value
    array = np.array(array, object) if isinstance(array, bytes) else np.asarray(array)
    return array.shape, array.ravel().tolist() if array.dtype == object else array.tobytes()


MIB = 1 << 20


def noise(shape, dtype="f4", seed=0):
    nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer(bytearray(np.random.default_rng(seed).bytes(nbytes)), dtype).reshape(shape)
