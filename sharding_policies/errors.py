"""The errors' base class, which escapes what a message quotes, and the error of this package."""

from __future__ import annotations

from collections.abc import Sequence


def printable(text: object) -> str:
    """Escapes control codes and stray bytes, so that a key or path cannot steer a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def listing(items: Sequence[str], most: int = 5) -> str:
    """Joins the first few items and counts the rest."""
    rest = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(items[:most]) + rest


class PrintableError(Exception):
    """An error whose message is safe to print, whatever keys and paths it quotes.

    A message of several lines is given as a list, since a line break inside text is escaped.

    Attributes:
        lines: The escaped lines of the message.
    """

    def __init__(self, message: str | Sequence[str]) -> None:
        self.lines = [printable(x) for x in ([message] if isinstance(message, str) else message)]
        # Not super(): subclasses are mixed with TensorFlow's errors, which take other arguments.
        Exception.__init__(self, "\n".join(self.lines))

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.lines,), vars(self)


class PolicyError(PrintableError, ValueError):
    """A policy cannot be used as asked, or made a plan that would lose or damage data."""
