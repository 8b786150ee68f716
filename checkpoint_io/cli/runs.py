"""The commands `list` and `average`."""

from __future__ import annotations

import argparse
import datetime
from collections.abc import Sequence
from typing import Any

from checkpoint_io import formats
from checkpoint_io.cli import choices, output, plotting
from checkpoint_io.errors import CheckpointError
from checkpoint_io.manager.listing import Listed, runs_in
from checkpoint_io.runtime.settings import Settings
from checkpoint_io.tools.averaging import average
from sharding_policies import log
from sharding_policies.sizes import format_size

_HEADINGS = ("Checkpoint", "Step", "Time", "Size", "Metrics", "Is", "Kept as")
_MARKS = {"latest": "latest", "best": "best", "blown_up": "diverged"}  # By their JSON fields.
_LAST_SECOND = 253_370_000_000  # Of the dates that Python can print.


def run_list(args: argparse.Namespace) -> bool:
    """Shows a run's checkpoints, oldest first. It reads indexes and no data."""
    runs, settings = runs_in(args.folder, args.storage_options), choices.settings_from(args)
    rows = [_row(listed, settings) for run in runs for listed in run.checkpoints]
    ranking = runs[-1].ranking
    for run in runs:
        if in_mirror := {r.name: r for r in [*run.best_in_mirror(1), *run.mirror_only.ahead[-1:]]}:
            log.warning("%s", run.mirror_only.error_for(list(in_mirror.values())))
    if args.plot:
        plotting.draw_metric(runs[-1], args.plot)
    if args.json:
        mode = ("max" if ranking.maximize else "min") if ranking.metric else None
        report = {"metric": ranking.metric or None, "mode": mode, "checkpoints": rows}
        mirrored = [record.name for run in runs for record in run.mirror_only.records]
        output.print_json({**report, "only_in_mirror": mirrored})
    else:
        output.print_table([_HEADINGS, *map(_cells, rows)])
        for problem in filter(None, (row["problem"] for row in rows)):
            output.show(*problem.split("\n"))
    return not any(row["problem"] for row in rows)


def _row(listed: Listed, settings: Settings) -> dict[str, Any]:
    record, size, problem = listed.record, None, None
    try:
        tensors = formats.open_bundle(listed.place, settings).tensors
        size = sum(tensor.nbytes for tensor in tensors.values())
    except CheckpointError as error:
        problem = str(error)
    return {
        "name": record.name,
        "prefix": listed.place.path,
        "step": record.step,
        "time": record.time or listed.stamp,
        "bytes": size,
        "metrics": dict(record.metrics),
        "latest": listed.is_latest,
        "best": listed.rank == 0,
        "blown_up": not record.finite,
        "kept": list(listed.reasons),
        "problem": problem,
    }


def _cells(row: dict[str, Any]) -> Sequence[str]:
    time = "-"
    if 0 < (row["time"] or 0) < _LAST_SECOND:
        time = f"{datetime.datetime.fromtimestamp(row['time']):%Y-%m-%d %H:%M:%S}"
    return (
        row["name"],
        "-" if row["step"] is None else f"{row['step']:,}",
        time,
        "unreadable" if row["bytes"] is None else format_size(row["bytes"]),
        " ".join(f"{name}={value:.5g}" for name, value in row["metrics"].items()),
        ", ".join(text for field, text in _MARKS.items() if row[field]),
        ", ".join(row["kept"]),
    )


def run_average(args: argparse.Namespace) -> bool:
    """Writes the mean of checkpoints."""
    policy = choices.policy_of(args)
    with output.progress_bar("Averaging") as progress, choices.as_usage_errors():
        used = average(
            args.src,
            args.dst,
            policy,
            last=args.last,
            best=args.best,
            drop_optimizer=args.drop_optimizer,
            overwrite=args.overwrite,
            memory_budget=args.memory_budget,
            progress=progress,
            storage_options=args.storage_options,
        )
    if args.json:
        output.print_json({"written": args.dst, "averaged": used})
    else:
        output.show(f"Wrote the mean of {output.count(len(used), 'checkpoint')} to {args.dst}:")
        output.show(*(f"  {prefix}" for prefix in used))
    return True
