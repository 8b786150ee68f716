"""Checks a whole checkpoint and reports all that is wrong with it."""

from __future__ import annotations

import dataclasses

from checkpoint_io.bundle import entries
from checkpoint_io.errors import CheckpointError, CorruptCheckpointError
from checkpoint_io.restore.reader import FILE_PROBLEMS, BundleReader, Damage
from checkpoint_io.runtime.settings import Meter, Settings
from checkpoint_io.storage import Location, damage_notes
from checkpoint_io.transfer.targets import Request
from sharding_policies import geometry
from sharding_policies.errors import listing
from sharding_policies.sizes import format_size
from sharding_policies.tensors import Piece


@dataclasses.dataclass(frozen=True)
class VerifyReport:
    """The state of a checkpoint. It is true if nothing is damaged.

    Attributes:
        damage: Each part that cannot be read.
        readable: The keys of the tensors that are whole.
        nbytes: The bytes of tensor data that the index lists.
    """

    damage: tuple[Damage, ...]
    readable: tuple[str, ...]
    nbytes: int

    @property
    def ok(self) -> bool:
        """Whether every tensor is whole."""
        return not self.damage

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        if self.ok:
            return f"All {len(self.readable):,} tensors ({format_size(self.nbytes)}) are whole."
        groups: dict[object, list[Damage]] = {}
        for damage in dict.fromkeys(self.damage):
            of_file = damage.problem.startswith(FILE_PROBLEMS)
            groups.setdefault(damage.file if of_file else damage, []).append(damage)
        lines = []
        for first, *others in groups.values():
            pieces = [str(Piece(damage.key, damage.box)) for damage in others]
            lines.append(f"{listing([str(first), *pieces])}.")
        return "\n".join([*lines, f"{len(self.readable):,} tensors are still readable."])


def verify_checkpoint(location: Location, settings: Settings) -> VerifyReport:
    """Reads every byte. Raises only if there is no checkpoint, or it cannot be reached."""
    try:
        reader = BundleReader(location, settings)
    except CorruptCheckpointError as error:
        index = entries.index_path(location.path)
        return VerifyReport((Damage(index, "", geometry.whole(()), str(error.__cause__)),), (), 0)
    found: list[Damage] = []
    nbytes = sum(tensor.nbytes for tensor in reader.tensors.values())
    meter = Meter(settings.progress, nbytes)
    requests = [Request(key, geometry.whole(t.shape)) for key, t in reader.tensors.items()]
    reader.read(requests, meter, on_damage=lambda damage, _: found.append(damage))
    meter.finish()
    if found and not reader.is_current():
        raise CheckpointError(f"{location.path} was replaced while it was checked.")
    if found:
        damage_notes.record(location.storage, location.path)
    found.sort(key=lambda damage: (damage.file, damage.key, damage.box.start))
    damaged = {damage.key for damage in found}
    return VerifyReport(tuple(found), tuple(k for k in reader.tensors if k not in damaged), nbytes)
