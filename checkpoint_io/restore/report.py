"""What a restore did, or would do."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from sharding_policies.errors import printable

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class RestoreReport:
    """How a checkpoint and its targets match. Keys are the targets', except where noted.

    Attributes:
        loaded: Every target that gets its values.
        renamed: The new key for each checkpoint key that was renamed.
        cast: The stored and the new dtype.
        resized: The stored and the new shape.
        missing: Targets that get nothing.
        unused: Checkpoint keys that go nowhere.
        mismatched: Why a target cannot take its values. Only a dry run returns any.
    """

    loaded: tuple[str, ...]
    renamed: Mapping[str, str]
    cast: Mapping[str, tuple[str, str]]
    resized: Mapping[str, tuple[Shape, Shape]]
    missing: tuple[str, ...]
    unused: tuple[str, ...]
    mismatched: Mapping[str, str]

    def __str__(self) -> str:
        sections = {
            "renamed": [f"{old} -> {new}" for old, new in self.renamed.items()],
            "cast": [f"{key}: {old} -> {new}" for key, (old, new) in self.cast.items()],
            "resized": [f"{key}: {old} -> {new}" for key, (old, new) in self.resized.items()],
            "missing": list(self.missing),
            "unused": list(self.unused),
            "mismatched": [f"{key}: {why}" for key, why in self.mismatched.items()],
        }
        lines = [f"loaded: {len(self.loaded)}"]
        for title, items in sections.items():
            if items:
                lines += [f"{title}: {len(items)}", *(f"  {printable(item)}" for item in items)]
        return "\n".join(lines)
