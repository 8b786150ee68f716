"""What the writers of safetensors and .npz share."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from checkpoint_io.errors import CheckpointError, Fault, explained
from checkpoint_io.formats import bands
from checkpoint_io.restore.reader import Reader
from checkpoint_io.runtime.settings import Meter
from checkpoint_io.storage import Location
from checkpoint_io.transfer.targets import Match
from sharding_policies import ShardingPolicy
from sharding_policies.errors import listing

OVERWRITE_HINT = "To replace it, pass --overwrite (overwrite=True)."
# Writes a reader's tensors to a local path, under a policy, and returns the files' paths.
# The last argument says whether existing files may be replaced.
Exporter = Callable[[Reader, Sequence[Match], Location, ShardingPolicy | None, bool], list[str]]


def refuse_existing(file: Location, overwrite: bool) -> None:
    """Refuses to replace a file, unless `overwrite` allows it."""
    if not overwrite and file.exists():
        raise CheckpointError(f"{file.path} exists. {OVERWRITE_HINT}", Fault.BAD_PATH)


def refuse_unsupported(matches: Sequence[Match], holds: Callable[[Match], bool], name: str) -> None:
    """Raises an error that names the tensors that a format cannot hold, if there are any."""
    unsupported = [f"{m.key} ({m.dtype.name})" for m in matches if not holds(m)]
    if unsupported:
        raise CheckpointError(
            f"{name} cannot hold {listing(unsupported, 20)}. Use --exclude or --cast.",
            Fault.DTYPE,
        )


def copy_out(reader: Reader, match: Match, write: Callable[[Any], object], meter: Meter) -> None:
    """Writes a tensor's elements in row-major order."""
    limit = min(reader.settings.budget.batch, 16 << 20)
    for _, (values,) in bands.side_by_side([(reader, match)], limit // match.dtype.itemsize, meter):
        write(values.reshape(-1).view(np.uint8).data)


@contextlib.contextmanager
def staged(paths: Sequence[str]) -> Iterator[list[str]]:
    """Yields a temporary path for each path in one folder, and moves them into place at the end."""
    folder = os.path.dirname(paths[-1])
    with explained("write", paths[-1]):
        os.makedirs(folder, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".convert-", dir=folder) as scratch:
            staged_paths = [os.path.join(scratch, str(number)) for number in range(len(paths))]
            yield staged_paths
            for staged_path in staged_paths:
                with open(staged_path, "rb+") as file:
                    os.fsync(file.fileno())
            for staged_path, path in zip(staged_paths, paths, strict=True):
                os.replace(staged_path, path)
