"""Fills targets from a reader: it checks everything, and then streams the values in."""

from __future__ import annotations

import abc
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from checkpoint_io.bundle.strings import MAX_COPIED
from checkpoint_io.errors import CheckpointError
from checkpoint_io.restore.reader import Reader
from checkpoint_io.runtime.parallel import run_jobs
from checkpoint_io.runtime.settings import Meter
from checkpoint_io.transfer.targets import (
    Composite,
    InPlace,
    Match,
    OnDevice,
    Piecewise,
    Request,
    Target,
    Whole,
    blank_array,
)
from checkpoint_io.transfer.uploads import upload
from sharding_policies import geometry
from sharding_policies.geometry import Box

# What Python and TensorFlow spend on each string besides its bytes, and on each staged array.
_STRING_OVERHEAD = 128
_ARRAY_OVERHEAD = 512
_MOST_HOSTS_AT_ONCE = 64
# Two restores that filled one buffer would leave a mixture, and each fail its checksums.
_filling = threading.RLock()


class Delegated(Target):
    """A target whose own host reads the files, so that no value passes through this process."""

    host: str

    @abc.abstractmethod
    def verify(self, reader: Reader) -> None:
        """Has the host check the checksums of what it will read."""

    @abc.abstractmethod
    def fill(self, reader: Reader) -> None:
        """Has the host read its values."""


def _on_their_hosts(targets: Sequence[Target], action: Callable[[Delegated], None]) -> None:
    by_host: dict[str, list[Delegated]] = {}
    for target in targets:
        if isinstance(target, Delegated):
            by_host.setdefault(target.host, []).append(target)

    def work(own: list[Delegated], _: object) -> None:
        for target in own:
            action(target)

    run_jobs(by_host.values(), work, _MOST_HOSTS_AT_ONCE)


def fill_new(reader: Reader, targets: Sequence[Target]) -> None:
    """Fills targets that nobody sees unless all goes well, so that no pass need come first."""
    fill(reader, targets, bool(reader.settings.verify_first), [])


def verifies_first(reader: Reader) -> bool:
    """Whether checksums are checked before live variables change."""
    choice = reader.settings.verify_first
    return reader.location.storage.verify_first if choice is None else choice


def fill_live(reader: Reader, targets: Sequence[Target]) -> None:
    """Fills targets that are in use. An error says which of them have changed."""
    changed: list[Target] = []
    try:
        with _filling:
            fill(reader, targets, verifies_first(reader), changed)
    except BaseException as error:
        changed += [target for target in targets if target.abort()]
        if not isinstance(error, CheckpointError):
            raise
        keys = dict.fromkeys(match.key for target in changed for match, _ in target.parts)
        outcome = f"These were changed, and may hold wrong values: {', '.join(keys)}."
        last = f"{error.lines[-1]} {outcome if keys else 'No variable was changed.'}"
        raise type(error)([*error.lines[:-1], last], error._fault) from error.__cause__


def fill(reader: Reader, targets: Sequence[Target], verify: bool, changed: list[Target]) -> None:
    """Checks the files, and with `verify` all checksums, and only then fills the targets.

    Each target is noted in `changed` as it is touched.
    """

    def fill_there(target: Delegated) -> None:
        changed.append(target)
        target.fill(reader)

    batches = _batches(reader, targets)
    meter = _check(reader, targets, batches[0], verify)
    _fill(reader, targets, batches, meter, changed)
    _on_their_hosts(targets, fill_there)
    meter.finish()


def _batches(reader: Reader, targets: Sequence[Target]) -> list[list[Whole]]:
    """The whole targets, in groups that are staged together. The first is within the limit."""
    batches: list[list[Whole]] = [[]]
    staged, limit = 0, reader.settings.budget.batch
    for target in targets:
        if isinstance(target, Whole):
            cost = sum(_cost(reader, match, box) + _ARRAY_OVERHEAD for match, box in target.parts)
            if staged + cost > limit:
                batches.append([])
                staged = 0
            batches[-1].append(target)
            staged += cost
    return batches


def _requests(targets: Iterable[Target]) -> list[Request]:
    return [r for target in targets for match, box in target.parts for r in match.requests(box)]


def _check(
    reader: Reader, targets: Sequence[Target], first: Sequence[Whole], verify: bool
) -> Meter:
    """Checks all but the first batch, which is read before anything changes in any case."""
    skipped = set(map(id, first))
    rest = [target for target in targets if id(target) not in skipped]
    wanted = _requests(target for target in rest if not isinstance(target, Delegated))
    reader.check(_requests(target for target in rest if isinstance(target, Delegated)))
    total = 0
    if reader.settings.progress is not None:
        reads = [*_requests(first), *wanted * (1 + verify)]
        total = sum(reader.stored_bytes(key, box) for key, box, _ in reads)
    meter = Meter(reader.settings.progress, total)
    if verify:
        reader.read(wanted, meter, repeats=1)
        _on_their_hosts(rest, lambda target: target.verify(reader))
    else:
        reader.check(wanted)
    return meter


def _fill(
    reader: Reader,
    targets: Sequence[Target],
    batches: Sequence[Sequence[Whole]],
    meter: Meter,
    changed: list[Target],
) -> None:
    budget = reader.settings.budget
    for batch in batches:
        with budget.holding(2 * budget.batch):  # With the framework's copy.
            _fill_batch(reader, batch, meter, changed)

    in_place = [target for target in targets if isinstance(target, InPlace)]
    changed += in_place
    requests = [
        r for t in in_place for match, box in t.parts for r in match.requests(box, t.memory())
    ]
    reader.read(requests, meter, repeats=0)
    del requests
    for lender in in_place:
        lender.finish()

    upload(
        [target for target in targets if isinstance(target, OnDevice)],
        lambda wanted, threads: reader.read(wanted, meter, threads=threads, repeats=0),
        reader.location.storage.read_threads,
        budget,
        changed.append,
    )

    for target in targets:
        if isinstance(target, Piecewise):
            changed.append(target)
            with budget.holding(2 * budget.batch):
                _fill_piecewise(reader, target, meter, budget.batch)

    composites = [target for target in targets if isinstance(target, Composite)]
    together = [composite for composite in composites if not composite.opens_alone]
    for group in filter(None, [*([each] for each in composites if each.opens_alone), together]):
        inner = [target for composite in group for target in composite.open()]
        _fill(reader, inner, _batches(reader, inner), meter, [])
        del inner  # They hold buffers, which `close` hands over.
        for composite in group:
            changed.append(composite)
            composite.close()


def _cost(reader: Reader, match: Match, box: Box) -> int:
    """The host memory that staging a box takes."""
    if match.dtype.itemsize:
        return box.size * match.dtype.itemsize
    part = match.stored_part(box)
    return box.size * _STRING_OVERHEAD + (
        reader.stored_bytes(match.stored.key, part) if part else 0
    )


def _fill_batch(
    reader: Reader, batch: Sequence[Whole], meter: Meter, changed: list[Target]
) -> None:
    requests: list[Request] = []
    values: list[list[NDArray[Any]]] = []
    for target in batch:
        values.append([])
        for number, (match, box) in enumerate(target.parts):
            resized = match.keeps and match.shape != match.stored.shape
            values[-1].append(blank_array(match, box, target.present(number) if resized else None))
            requests += match.requests(box, values[-1][-1])
    reader.read(requests, meter)
    for target, arrays in zip(batch, values, strict=True):
        changed.append(target)
        target.take(arrays)


def _fill_piecewise(reader: Reader, target: Piecewise, meter: Meter, limit: int) -> None:
    ((match, held),) = target.parts
    region = match.stored_part(held) if match.keeps else held
    if region and match.dtype.name == "string" and match.stored_part(region) == region:
        reader.read_strings(match.stored.key, region, target.take_strings, meter)
    elif region:
        most = None if match.dtype.itemsize else MAX_COPIED
        for box, values in stream(reader, match, region, limit, meter):
            for run in geometry.runs(box, 0, box.size, most):
                target.take(run, values[geometry.index_in(run, box)])
            del values  # Before the next is allocated.
    target.finish()


def stream(
    reader: Reader, match: Match, region: Box, limit: int, meter: Meter | None
) -> Iterator[tuple[Box, NDArray[Any]]]:
    """The values of a region in row-major order, in pieces of about `limit` bytes or less."""
    reader.check(match.requests(region))
    position = 0
    while position < region.size:
        most = max(limit // (match.dtype.itemsize or _STRING_OVERHEAD), 1)
        box, _ = geometry.run_at(region, position, most)
        while box.size > 1 and _cost(reader, match, box) > limit:
            box, _ = geometry.run_at(region, position, box.size // 2)
        if match.dtype.name == "variant":
            box = region  # Its entry is read whole in any case.
        values = np.empty(box.shape, match.dtype.numpy)
        reader.read(match.requests(box, values), meter)
        yield box, values
        del values
        position += box.size
