"""Printing: JSON, the table of shards, and progress. Keys are never markup."""

from __future__ import annotations

import contextlib
import json
import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from checkpoint_io.runtime.settings import Progress
from sharding_policies import Plan
from sharding_policies.errors import printable
from sharding_policies.geometry import Box
from sharding_policies.sizes import format_size

_BAR_WIDTH = 30
_MOST_ROWS = 200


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
    is_odd = isinstance(value, complex) or (isinstance(value, float) and not math.isfinite(value))
    return str(value) if is_odd else value


def short(key: str) -> str:
    """A key for people: printable, and without the ending that every variable has."""
    return printable(key.removesuffix("/.ATTRIBUTES/VARIABLE_VALUE"))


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
    for number, shard in enumerate(plan.shards[:_MOST_ROWS]):
        bar = block * math.ceil(_BAR_WIDTH * shard.nbytes / largest) + " reused" * shard.reused
        table.add_row(str(number), format_size(shard.nbytes), bar, f"{len(shard.pieces):,}")
    console = Console(markup=False, highlight=False, emoji=False)
    with console.capture() as captured:  # Rich would exit by itself on a closed pipe.
        console.print(table)
    print(captured.get(), end="")
    if len(plan.shards) > _MOST_ROWS:
        print(f"and {len(plan.shards) - _MOST_ROWS:,} more; --json lists all")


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
