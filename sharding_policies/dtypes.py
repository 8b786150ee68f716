"""The element types that a TensorFlow checkpoint can hold."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import numpy as np

_QUANTIZED = {"qint8": "i1", "quint8": "u1", "qint16": "i2", "quint16": "u2", "qint32": "i4"}


@dataclasses.dataclass(frozen=True)
class DType:
    """An element type under its TensorFlow name."""

    name: str
    code: int  # Its number in TensorFlow's DataType enum.
    itemsize: int  # Bytes on disk; 0 where elements differ in size.
    stock_reassembles: bool  # Whether stock RestoreV2 can reassemble the type from slices.

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        """The NumPy dtype that TensorFlow uses for this type."""
        if not self.itemsize:
            return np.dtype(object)
        if self.name in _QUANTIZED:
            return np.dtype([(self.name, _QUANTIZED[self.name])])
        if self.name == "bool" or hasattr(np, self.name):
            return np.dtype(self.name)
        import ml_dtypes  # Importing it can take longer than the rest of a command's start.

        return np.dtype(getattr(ml_dtypes, self.name, self.name))


_ALL = (
    DType("float32", 1, 4, True),
    DType("float64", 2, 8, True),
    DType("int32", 3, 4, True),
    DType("uint8", 4, 1, True),
    DType("int16", 5, 2, True),
    DType("int8", 6, 1, True),
    DType("string", 7, 0, False),
    DType("complex64", 8, 8, True),
    DType("int64", 9, 8, True),
    DType("bool", 10, 1, True),
    DType("qint8", 11, 1, True),
    DType("quint8", 12, 1, True),
    DType("qint32", 13, 4, True),
    DType("bfloat16", 14, 2, True),
    DType("qint16", 15, 2, False),
    DType("quint16", 16, 2, False),
    DType("uint16", 17, 2, False),
    DType("complex128", 18, 16, True),
    DType("float16", 19, 2, False),
    DType("variant", 21, 0, False),
    DType("uint32", 22, 4, False),
    DType("uint64", 23, 8, False),
    DType("float8_e5m2", 24, 1, False),
    DType("float8_e4m3fn", 25, 1, False),
    DType("float8_e4m3fnuz", 26, 1, False),
    DType("float8_e4m3b11fnuz", 27, 1, False),
    DType("float8_e5m2fnuz", 28, 1, False),
    DType("int4", 29, 1, True),
    DType("uint4", 30, 1, True),
    DType("int2", 31, 1, False),
    DType("uint2", 32, 1, False),
    DType("float4_e2m1fn", 33, 1, False),
)
BY_NAME = {dtype.name: dtype for dtype in _ALL}
BY_CODE = {dtype.code: dtype for dtype in _ALL}


def lookup(dtype: Any) -> DType:
    """Finds a type from its name, or from its NumPy, TensorFlow or JAX counterpart."""
    name = dtype if isinstance(dtype, str) else getattr(dtype, "name", None)
    if name not in BY_NAME:
        try:
            as_numpy = np.dtype(dtype)
        except TypeError:
            raise TypeError(f"a checkpoint cannot hold the dtype {dtype!r}") from None
        if as_numpy.kind in "OSUT":
            name = "string"
        else:
            name = next((q for q in _QUANTIZED if BY_NAME[q].numpy == as_numpy), as_numpy.name)
    if name not in BY_NAME:
        raise TypeError(f"a checkpoint cannot hold the dtype {dtype!r}")
    return BY_NAME[name]
