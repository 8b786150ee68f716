"""Byte counts, to and from text."""

from __future__ import annotations

import numbers
import re
from decimal import Decimal

_UNITS = {"": 1, "b": 1, "byte": 1, "bytes": 1}
for _power, _letter in enumerate("kmgtp", start=1):
    _UNITS[f"{_letter}b"] = 1000**_power
    _UNITS[f"{_letter}ib"] = 1024**_power

_SIZE = re.compile(r"([+-]?(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?)\s*([a-z]*)")
_HINT = 'Give a whole number of bytes, or text such as "500MB" or "1.5 GiB".'


def parse_size(size: int | float | str, name: str) -> int:
    """Returns a size as a positive number of bytes. `name` is the argument's name, for errors.

    KB, MB, GB, TB and PB count in powers of 1000; KiB to PiB in powers of 1024.
    """
    if isinstance(size, str):
        match = _SIZE.fullmatch(size.strip().lower())
        if not match or match[2] not in _UNITS:
            raise ValueError(f"{name}={size!r} is not a size. {_HINT}")
        unit = _UNITS[match[2]]
        value = Decimal(match[1]) * unit
    elif isinstance(size, numbers.Real) and not isinstance(size, bool):
        unit = 1
        value = Decimal(int(size) if isinstance(size, numbers.Integral) else float(size))
    else:
        raise TypeError(f"{name}={size!r} is not a size. {_HINT}")
    if not value.is_finite() or (unit == 1 and value != int(value)):
        raise ValueError(f"{name}={size!r} is not a whole number of bytes. {_HINT}")
    if value < 1:
        raise ValueError(f"{name} must be at least one byte, but is {size!r}.")
    return int(value)


def format_size(nbytes: int) -> str:
    """Rounds a byte count for display, in binary units."""
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 5)
    return f"{nbytes / 1024**power:.1f} {'KMGTP'[power - 1]}iB" if power else f"{nbytes} B"
