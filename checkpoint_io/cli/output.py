"""All that the commands print. Text is escaped here, so that no key can steer a terminal."""

from __future__ import annotations

import contextlib
import json
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TextIO

from checkpoint_io.restore.object_graph import VALUE_SUFFIX
from checkpoint_io.runtime.settings import Progress
from sharding_policies import Plan
from sharding_policies.errors import printable
from sharding_policies.geometry import Box
from sharding_policies.sizes import format_size

_BAR_WIDTH = 30
_MAX_ROWS = 200


def show(*lines: object, file: TextIO | None = None, flush: bool = False) -> None:
    """Prints each argument as one line, with its control codes and line breaks escaped."""
    print("\n".join(map(printable, lines)), file=file, flush=flush)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Prints one line for each row however narrow the terminal is, so that it can be searched."""
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    show(*("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))


def print_json(report: Any) -> None:
    """Prints strict JSON, in which NaN and infinity become text."""
    print(json.dumps(_strict(report), indent=2))


def _strict(value: Any) -> Any:
    if isinstance(value, Box):
        return {"start": value.start, "shape": value.shape}
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    has_no_json_form = isinstance(value, complex) or (
        isinstance(value, float) and not math.isfinite(value)
    )
    return str(value) if has_no_json_form else value


def short(key: str) -> str:
    """A key for people: printable, and without the ending that every variable has."""
    return printable(key.removesuffix(VALUE_SUFFIX))


def count(number: int, noun: str) -> str:
    """Such as "1 shard" or "1,200 shards"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def extent(plan: Plan) -> str:
    """Such as "1.5 GiB in 4 shards"."""
    return f"{format_size(sum(plan.file_sizes))} in {count(len(plan.shards), 'shard')}"


def shards_json(plan: Plan, names: Mapping[str, str] | None = None) -> list[dict[str, Any]]:
    """Each shard's size and pieces, with the name of each piece's key if `names` has them."""
    return [
        {
            "shard": number,
            "bytes": shard.nbytes,
            "reused": shard.reused,
            "pieces": [
                {"key": p.key, **({"name": names[p.key]} if names else {}), "box": p.box}
                for p in shard.pieces
            ],
        }
        for number, shard in enumerate(plan.shards)
    ]


def print_shards(plan: Plan) -> None:
    """A table with a size bar for each shard."""
    from rich.console import Console
    from rich.table import Table

    table = Table("Shard", "Size", "", "Pieces", box=None, pad_edge=False)
    for column in (0, 1, 3):
        table.columns[column].justify = "right"
    largest = max(plan.file_sizes, default=0) or 1
    block = "\N{FULL BLOCK}" if "utf" in (sys.stdout.encoding or "").lower() else "#"
    for number, shard in enumerate(plan.shards[:_MAX_ROWS]):
        bar = block * math.ceil(_BAR_WIDTH * shard.nbytes / largest)
        if shard.reused:
            bar += " reused"
        table.add_row(str(number), format_size(shard.nbytes), bar, f"{len(shard.pieces):,}")
    console = Console(markup=False, highlight=False, emoji=False)
    with console.capture() as captured:  # Rich would exit by itself on a closed pipe.
        console.print(table)
    print(captured.get(), end="")
    if len(plan.shards) > _MAX_ROWS:
        print(f"and {len(plan.shards) - _MAX_ROWS:,} more; --json lists all")


@contextlib.contextmanager
def progress_bar(action: str) -> Iterator[Progress | None]:
    """Shows bytes, rate and time left on standard error, if that is a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn(action),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    console = Console(stderr=True, markup=False, emoji=False)
    with progress.Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(action, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
