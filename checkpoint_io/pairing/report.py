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
        mismatched: Why a target cannot take its values. Only in a dry run or `skip_mismatch`.
        names: The name of each of those keys that has one of its own.
    """

    loaded: tuple[str, ...]
    renamed: Mapping[str, str]
    cast: Mapping[str, tuple[str, str]]
    resized: Mapping[str, tuple[Shape, Shape]]
    missing: tuple[str, ...]
    unused: tuple[str, ...]
    mismatched: Mapping[str, str]
    names: Mapping[str, str] = dataclasses.field(default_factory=dict, compare=False, repr=False)

    def __str__(self) -> str:
        def title(key: str) -> str:
            return f"{self.names[key]} ({key})" if key in self.names else key

        sections = {
            "renamed": [f"{old} -> {new}" for old, new in self.renamed.items()],
            "cast": [f"{title(key)}: {old} -> {new}" for key, (old, new) in self.cast.items()],
            "resized": [f"{title(k)}: {old} -> {new}" for k, (old, new) in self.resized.items()],
            "missing": list(map(title, self.missing)),
            "unused": list(map(title, self.unused)),
            "mismatched": [f"{title(key)}: {why}" for key, why in self.mismatched.items()],
        }
        lines = [f"loaded: {len(self.loaded)}"]
        for heading, items in sections.items():
            if items:
                lines += [f"{heading}: {len(items)}", *(f"  {printable(item)}" for item in items)]
        return "\n".join(lines)
