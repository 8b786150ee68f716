"""Logs through absl, as TensorFlow does. Arguments are escaped, since they quote keys and paths."""

from __future__ import annotations

import numbers

from absl import logging

from sharding_policies.errors import PrintableError, printable

_already_logged: set[str] = set()


def info(template: str, *values: object, once: bool = False) -> None:
    """Logs at INFO. With `once`, a template is logged only the first time in a process."""
    _log(logging.INFO, template, values, once)


def warning(template: str, *values: object, once: bool = False) -> None:
    """Logs at WARNING. With `once`, a template is logged only the first time in a process."""
    _log(logging.WARNING, template, values, once)


def error(template: str, *values: object) -> None:
    """Logs at ERROR."""
    _log(logging.ERROR, template, values, once=False)


def _log(level: int, template: str, values: tuple[object, ...], once: bool) -> None:
    if once:
        if template in _already_logged:
            return
        _already_logged.add(template)
    is_safe = numbers.Number | PrintableError
    logging.log(level, template, *(v if isinstance(v, is_safe) else _Escaped(v) for v in values))


class _Escaped:
    """An argument that is escaped under both `%s` and `%r`."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __str__(self) -> str:
        return printable(self._value)

    def __repr__(self) -> str:
        return printable(repr(self._value))


for _function in (info, warning, error, _log):
    logging.skip_log_prefix(_function)  # A line's prefix names the caller's file.
