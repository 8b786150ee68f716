"""What this process remembers of a model's earlier `fit` calls on a folder."""

from __future__ import annotations

import dataclasses
import os
import weakref
from collections.abc import Callable
from typing import Any

from checkpoint_io.fit.blow_ups import Watch
from checkpoint_io.fit.progress import Fit, Input, Progress
from checkpoint_io.manager.records import Record
from checkpoint_io.storage import scheme_of


@dataclasses.dataclass(frozen=True)
class Ending:
    """How a `fit` left the model and the folder."""

    progress: Progress
    input: Input
    latest: Record | None  # The folder's.
    epochs: int
    trained: frozenset[int]  # The ids of the trainable weights.
    optimizer: Callable[[], Any]


@dataclasses.dataclass
class Run:
    """It holds no reference to the model, which it must not keep alive."""

    fits: list[Fit] = dataclasses.field(default_factory=list)
    ending: Ending | None = None  # None if the folder is ahead of the model.
    is_unfinished: bool = False  # Whether a `fit` has begun since then.
    watch: Watch = dataclasses.field(default_factory=Watch)


_runs: weakref.WeakKeyDictionary[Any, dict[str, Run]] = weakref.WeakKeyDictionary()


def run_of(model: Any, directory: str, afresh: bool) -> Run:
    """The run of this model in this folder, however the folder is spelled."""
    folder = directory.rstrip("/") if scheme_of(directory) else os.path.realpath(directory)
    runs = _runs.setdefault(model, {})
    if afresh or folder not in runs:
        runs[folder] = Run()
    return runs[folder]
