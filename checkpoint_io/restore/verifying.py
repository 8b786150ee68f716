"""Checks a whole checkpoint and reports all that is wrong with it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator

from checkpoint_io.errors import CheckpointError, CorruptCheckpointError
from checkpoint_io.restore.reader import FILE_PROBLEMS, Damage, Reader, file_damage_of
from checkpoint_io.runtime.settings import Meter
from checkpoint_io.transfer.targets import Request
from sharding_policies import geometry
from sharding_policies.errors import listing
from sharding_policies.sizes import format_size
from sharding_policies.tensors import Piece


@dataclasses.dataclass(frozen=True)
class VerifyReport:
    """The result of checking a checkpoint. It is true if no damage was found.

    Attributes:
        damage: Each part that cannot be read.
        readable: The keys of the tensors that can be read.
        nbytes: The bytes of tensor data that the checkpoint lists.
        format: "TensorFlow", "safetensors", "NumPy" or "Keras". None if no tensor could be checked.
        checksums_checked: Whether the values were compared with checksums. If not, the report
            shows only that the files parse and hold every tensor.
    """

    damage: tuple[Damage, ...]
    readable: tuple[str, ...]
    nbytes: int
    format: str | None
    checksums_checked: bool

    @property
    def ok(self) -> bool:
        """Whether no damage was found."""
        return not self.damage

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        if self.ok:
            verdict = "are whole" if self.checksums_checked else "can be read"
            lines = [f"All {len(self.readable):,} tensors ({format_size(self.nbytes)}) {verdict}."]
        else:
            lines = [*self._damage_lines(), f"{len(self.readable):,} tensors are still readable."]
        if self.format and not self.checksums_checked:
            lines.append(f"This {self.format} file has no checksums, so values were not checked.")
        return "\n".join(lines)

    def _damage_lines(self) -> Iterator[str]:
        """A line for each damaged piece, but only one for a file that is missing or short."""
        groups: dict[object, list[Damage]] = {}
        for damage in dict.fromkeys(self.damage):
            of_file = damage.problem.startswith(FILE_PROBLEMS)
            groups.setdefault(damage.file if of_file else damage, []).append(damage)
        for first, *others in groups.values():
            pieces = [str(Piece(damage.key, damage.box)) for damage in others]
            yield f"{listing([str(first), *pieces])}."


def verify_checkpoint(open_reader: Callable[[], Reader]) -> VerifyReport:
    """Opens a checkpoint and reads every byte. Damage goes into the report, and is not raised."""
    try:
        with open_reader() as reader:
            return _read_everything(reader)
    except CorruptCheckpointError as error:
        return VerifyReport((file_damage_of(error),), (), 0, None, checksums_checked=False)


def _read_everything(reader: Reader) -> VerifyReport:
    found = reader.damage_outside_tensors()
    nbytes = sum(tensor.nbytes for tensor in reader.tensors.values())
    meter = Meter(reader.settings.progress, nbytes)
    requests = [Request(key, geometry.whole(t.shape)) for key, t in reader.tensors.items()]
    reader.read(requests, meter, on_damage=lambda damage, _: found.append(damage))
    meter.finish()
    if found and not reader.is_current():
        raise CheckpointError(f"{reader.prefix} was replaced while it was checked.")
    if found:
        reader.record_damage()
    found.sort(key=lambda damage: (damage.file, damage.key, damage.box.start))
    damaged = {damage.key for damage in found}
    readable = tuple(key for key in reader.tensors if key not in damaged)
    return VerifyReport(tuple(found), readable, nbytes, reader.format_name, reader.has_checksums)
