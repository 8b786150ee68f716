"""Which checkpoints to keep. The rules add up: one that any rule keeps stays."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Container, Mapping, Sequence

from checkpoint_io.manager.records import Entry, Record


@dataclasses.dataclass(frozen=True)
class Retention:
    """A manager's retention rules. `latest=None` keeps everything."""

    latest: int | None = None
    best: int = 0
    metric: str = ""
    maximize: bool = False
    every: int | None = None
    hours: float | None = None

    @classmethod
    def ranking_of(cls, records: Sequence[Record]) -> Retention:
        """Rules with the metric and the direction of the newest record that has a score."""
        last = next((r for r in reversed(records) if r.metric in r.metrics), Record("", 0))
        return cls(metric=last.metric, maximize=bool(last.maximize))

    def ranked(self, records: Sequence[Record]) -> list[Record]:
        """The records that have a score, best first. The older wins a tie; NaN never wins.

        What a fresh start has discarded does not count, even if a stale disk brings it back.
        """
        starts = dict(sorted((r.run, r.since) for r in records))
        live = (r for r in records if r.finite and r.since == starts[r.run])
        scores = ((r, r.metrics.get(self.metric, math.nan)) for r in live)
        scored = [record for record, score in scores if not math.isnan(score)]
        return sorted(scored, key=lambda r: r.metrics[self.metric], reverse=self.maximize)

    def reasons(self, intact: Sequence[Record]) -> dict[str, list[str]]:
        """The rules that keep each checkpoint, by its name. The list runs from oldest to newest."""
        latest = intact[-self.latest :] if self.latest else intact
        has_diverged = not any(record.finite for record in latest)
        kept = {
            "recent": latest,
            "best": self.ranked(intact)[: self.best],
            "keep_every": [
                r for r in intact if self.every and r.step is not None and r.step % self.every == 0
            ],
            "last finite": [r for r in intact if r.finite and has_diverged][-1:],
        }
        found: dict[str, list[str]] = {}
        for rule, records in kept.items():
            for record in records:
                found.setdefault(record.name, []).append(rule)
        return found

    def abandons(self, earlier: Retention, records: Sequence[Record]) -> list[str]:
        """The names that `earlier` kept by `best` or `every`, where that rule has changed."""
        changed = set()
        if not self.best or (self.metric, self.maximize) != (earlier.metric, earlier.maximize):
            changed.add("best")
        if self.every != earlier.every:
            changed.add("keep_every")
        return [name for name, rules in earlier.reasons(records).items() if changed & set(rules)]

    def apply(
        self, listed: Sequence[Entry], last_preserved: float, damaged: Container[str] = ()
    ) -> tuple[list[Entry], float]:
        """Unlists the entries that no rule keeps. `listed` runs from oldest to newest.

        As a checkpoint leaves the latest, it is preserved if stock TensorFlow would preserve it.
        Returns the entries, and the time of the last preserved checkpoint.
        """
        if self.latest is None:
            return list(listed), last_preserved
        recent = [entry.record.name for entry in listed if not entry.held][-self.latest :]
        # A damaged checkpoint must not displace an intact one.
        intact = [entry.record for entry in listed if entry.record.name not in damaged]
        names, after = {*recent, *self.reasons(intact)}, []
        for entry in listed:
            stamp, preserved = entry.stamp or 0, entry.preserved
            leaves = not entry.held and entry.record.name not in recent
            if leaves and self.hours and stamp - self.hours * 3600 >= last_preserved:
                last_preserved, preserved = stamp, True
            stays = entry.record.name in names
            after.append(
                Entry(entry.record, stamp if stays else None, entry.held or leaves, preserved)
            )
        return after, last_preserved


def retention_of(
    max_to_keep: object,
    keep_best: object,
    metric: str,
    mode: str,
    keep_every: object,
    hours: float | None,
) -> Retention:
    """The rules that a user's arguments ask for."""
    if mode not in ("min", "max"):
        raise ValueError(f'mode must be "min" or "max", but is {mode!r}.')
    return Retention(
        _count("max_to_keep", max_to_keep),
        _count("keep_best", keep_best) or 0,
        metric,
        mode == "max",
        _count("keep_every", keep_every),
        hours,
    )


def require_ranked(metrics: Mapping[str, float], retention: Retention) -> None:
    """Refuses metrics that lack the metric by which the best checkpoints are kept."""
    if metrics and retention.best and retention.metric not in metrics:
        raise ValueError(
            f"The best checkpoints are kept by {retention.metric!r}, but the metrics "
            f"are {sorted(metrics)}."
        )


def _count(name: str, count: object) -> int | None:
    if count is None or count == math.inf:
        return None
    if not isinstance(count, numbers.Real) or not float(count) >= 1:
        raise ValueError(f"Expected a positive integer or None for {name}, not {count!r}.")
    return int(float(count))
