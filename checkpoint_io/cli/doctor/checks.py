"""What all of the doctor's checks share."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from checkpoint_io.runtime.settings import Progress
from checkpoint_io.transfer.links import random_bits

# So small that tensors of a few MiB cross in tiles, and that a save cannot fetch all at its start.
TIGHT_BUDGET = "16MiB"
SPEED_SHAPES = [(4096, 4096)] * 4 + [(1024,)] * 100
_DTYPES = ("float32", "bfloat16", "float16", "int16", "uint8", "uint32", "int32", "complex64")


class Folders(NamedTuple):
    """The folders that the checks write in, and the options for reaching them."""

    scratch: str  # A local folder.
    folder: str  # An unused path inside the user's folder.
    storage_options: Mapping[str, Any] | None


# A check has a name, raises if it fails, and may return figures or a remark for the report.
Check = tuple[str, Callable[[], Mapping[str, Any] | None]]


class CheckFailedError(Exception):
    """A check ran to its end, and the result is wrong."""


def unusual_arrays(devices: int) -> dict[str, NDArray[Any]]:
    """Random bits in unusual dtypes and shapes. The devices divide any first axis."""
    shapes = {
        dtype: (3 * devices, 1201, 1499 // random_bits(dtype, ()).itemsize) for dtype in _DTYPES
    }
    arrays = {dtype: random_bits(dtype, shape) for dtype, shape in shapes.items()}
    arrays |= {f"small{n}": random_bits("float32", (devices * (n + 1),), n) for n in range(21)}
    arrays["flags"] = random_bits("bool", (devices, 1, 7, 1, 3))
    arrays["scalar"] = random_bits("float32", ())
    arrays["empty"] = random_bits("float32", (devices, 0))
    return arrays


def counting_array(devices: int) -> NDArray[np.float32]:
    """An array of about 32 MiB, with values small enough that adding 1 changes each."""
    rows = 8192 // devices * devices
    return np.arange(rows * 1024, dtype=np.float32).reshape(rows, 1024)


def require_same(found: Any, expected: NDArray[Any], what: str) -> None:
    """Compares every bit."""
    found = np.asarray(found)
    if found.shape != expected.shape or found.tobytes() != expected.tobytes():
        raise CheckFailedError(f"{what} has other values than were saved.")


@contextlib.contextmanager
def paused_save() -> Iterator[Progress]:
    """A progress function that stops a save after its first window, until the block ends."""
    gate = threading.Event()
    try:
        yield lambda done, total: gate.wait()
    finally:
        gate.set()


def seconds(action: Callable[[], object]) -> float:
    """The time of a second call, since only the first call compiles."""
    action()
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def speeds(nbytes: int, times: Mapping[str, float]) -> dict[str, float]:
    """Rates for the report."""
    return {f"{name}_mb_per_s": round(nbytes / taken / 1e6) for name, taken in times.items()}


def pause_ms(start: Callable[[], object], wait: Callable[[], object]) -> float:
    """How long a second background save holds up its caller."""
    for _ in range(2):
        began = time.perf_counter()
        start()
        pause = time.perf_counter() - began
        wait()
    return round(pause * 1e3, 1)
