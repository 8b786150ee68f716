"""The commands `verify` and `diff`."""

from __future__ import annotations

import argparse
import dataclasses

from checkpoint_io.cli import choices, output
from checkpoint_io.convert import converting, values
from checkpoint_io.manager.finding import find_checkpoint, refuse_pointer
from checkpoint_io.restore.reader import BundleReader
from checkpoint_io.restore.verifying import verify_checkpoint
from checkpoint_io.runtime.settings import Meter
from checkpoint_io.storage import Location
from sharding_policies.errors import printable


def run_verify(args: argparse.Namespace) -> bool:
    """Lists the damaged files and tensors, and with --finite those with NaN or infinity."""
    place = find_checkpoint(args.path, args.storage_options)
    with output.progress_bar("Verifying") as progress:
        settings = choices.settings_from(args, progress)
        report = verify_checkpoint(place, settings)
        for file in {damage.file for damage in report.damage}:
            if (suspect := Location(place.storage, file)).exists():
                refuse_pointer(suspect)
        odd = {}
        if args.finite and report.readable:
            reader = BundleReader(place, settings)
            tensors = (reader.tensors[key] for key in report.readable)
            floats = [t for t in tensors if "float" in t.dtype.name or "complex" in t.dtype.name]
            meter = Meter(progress, sum(tensor.nbytes for tensor in floats))
            found = {tensor.key: values.statistics(reader, tensor, meter) for tensor in floats}
            odd = {
                k: {"nan": s.nan, "infinite": s.infinite}
                for k, s in found.items()
                if s.nan or s.infinite
            }
    sound = report.ok and not odd
    if args.json:
        damage = [vars(item) for item in report.damage]
        output.print_json(
            {
                "prefix": place.path,
                "ok": sound,
                "damage": damage,
                "readable": report.readable,
                "not_finite": odd,
            }
        )
        return sound
    print(f"{printable(place.path)}\n{report}")
    for key, counts in odd.items():
        print(f"{output.short(key)} has {counts['nan']:,} NaN, {counts['infinite']:,} infinite.")
    if args.finite and sound:
        print("All values are finite.")
    return sound


def run_diff(args: argparse.Namespace) -> bool:
    """Lists the differences between two checkpoints, however each is sharded."""
    with (
        output.progress_bar("Comparing") as progress,
        converting.open_any(args.a, choices.settings_from(args, progress)) as a,
        converting.open_any(args.b, choices.settings_from(args)) as b,
    ):
        differences = list(values.compare(a, b, args.atol, args.rtol))
    if args.json:
        output.print_json(
            {"equal": not differences, "differences": list(map(dataclasses.asdict, differences))}
        )
        return not differences
    for difference in differences:
        print(f"{output.short(difference.key)}: {difference.detail}")
    print(output.count(len(differences), "difference") + "." if differences else "No differences.")
    return not differences
