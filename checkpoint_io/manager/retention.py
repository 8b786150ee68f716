"""Which checkpoints to keep. The rules add up: one that any rule keeps stays."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence

from absl import logging

_JSON_TYPES: dict[str, tuple[type, ...]] = {
    "name": (str,),
    "step": (int, type(None)),
    "metric": (str,),
    "maximize": (bool, int),
}


@dataclasses.dataclass(frozen=True)
class Record:
    """What a manager remembers about a checkpoint."""

    name: str
    time: float
    step: int | None = None
    metrics: Mapping[str, float] = dataclasses.field(default_factory=dict)
    # The metric that the manager ranked by, and whether more of it was better.
    metric: str = ""
    maximize: bool = False

    def to_json(self) -> str:
        """One line of ASCII."""
        return json.dumps(dataclasses.asdict(self), separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> Record | None:
        """The inverse of `to_json`; None, with a warning, for any other text."""
        try:
            fields = json.loads(text)
            if not all(type(fields[name]) in kinds for name, kinds in _JSON_TYPES.items()):
                raise TypeError("a field has the wrong type")
            if not math.isfinite(fields["time"]):
                raise ValueError("the time is not finite")
            metrics = {name: float(value) for name, value in fields["metrics"].items()}
            ranking = fields["metric"], bool(fields["maximize"])
            return cls(fields["name"], float(fields["time"]), fields["step"], metrics, *ranking)
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
            logging.warning(
                "Ignoring a checkpoint manager's record that does not parse: %.80r", text
            )
            return None


@dataclasses.dataclass(frozen=True)
class Retention:
    """The rules. `latest=None` keeps everything."""

    latest: int | None
    best: int = 0
    metric: str = ""
    maximize: bool = False
    every: int | None = None

    def ranked(self, records: Sequence[Record]) -> list[Record]:
        """Those with a value for the metric, best first. The older wins a tie; NaN never wins."""
        scored = [r for r in records if not math.isnan(r.metrics.get(self.metric, math.nan))]
        return sorted(scored, key=lambda r: r.metrics[self.metric], reverse=self.maximize)

    def expired(self, records: Sequence[Record]) -> list[Record]:
        """Those that no rule keeps, of records that are listed oldest first."""
        if self.latest is None:
            return []
        kept = {r.name for r in [*records[-self.latest :], *self.ranked(records)[: self.best]]}
        if self.every:
            kept |= {r.name for r in records if r.step is not None and r.step % self.every == 0}
        return [record for record in records if record.name not in kept]
