"""Plans an incremental save: match, compare and audit, then choose."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Sequence

from checkpoint_io.bundle import digests
from checkpoint_io.bundle.entries import Header, StoredPiece
from checkpoint_io.cluster.team import Team
from checkpoint_io.runtime.parallel import run_jobs
from checkpoint_io.runtime.settings import Settings
from checkpoint_io.runtime.tasks import shielded
from checkpoint_io.save.reuse import choosing, comparing, matching
from checkpoint_io.save.reuse.auditing import Audit
from checkpoint_io.save.reuse.bases import Base, open_base
from checkpoint_io.save.reuse.matching import RowRange
from checkpoint_io.storage import Location, damage_notes
from checkpoint_io.transfer.sources import Source
from sharding_policies import limits, log
from sharding_policies.plan import Plan
from sharding_policies.validation import Cut, Layout

_HALF_FINGERPRINT = 8  # Bytes. The first half covers the policy's input, the second its plan.


@dataclasses.dataclass(frozen=True)
class ReusedFile:
    """A data file of the base, and its unchanged pieces, each with its source's position."""

    shard: int
    size: int
    phase: int
    pieces: Sequence[tuple[int, StoredPiece]]

    @property
    def cuts(self) -> list[Cut]:
        """The cuts to write if the file cannot be linked or copied."""
        return [Cut(tensor, piece.box) for tensor, piece in self.pieces]


@dataclasses.dataclass(frozen=True)
class Increment:
    """One worker's files: first the reused files, then the new ones."""

    written: Sequence[Sequence[Cut]]
    fingerprint: bytes = b""  # Empty in a save that is not incremental.
    reused: Sequence[ReusedFile] = ()
    base: Base | None = None

    @property
    def file_count(self) -> int:
        """The number of reused and new files."""
        return len(self.reused) + len(self.written)


def plan_increment(
    layout: Layout,
    sources: Sequence[Source],
    base: Base | None,
    team: Team,
    remote: Collection[int],
) -> Increment:
    """Works out what to reuse and what to write.

    The sources at the positions `remote` are not fetched to be compared, and so not reused.
    """
    full = Increment(layout.shards, _fingerprint(layout))
    if base is None or choosing.most_files(len(layout.shards)) * team.size > limits.MAX_SHARDS:
        return full
    if not _has_same_policy(base.reader.header, layout, full.fingerprint, team):
        path = base.reader.prefix
        log.info("Writing in full: another policy or cluster planned %s.", path)
        return full
    planned = matching.match(layout, base.reader.tensors, base.stamps, remote)
    audit = Audit(base, team.heartbeat)
    audit.add_digests({piece: None for own in planned for piece in own.stored})
    for own in planned:
        own.stored = [piece for piece in own.stored if piece.shard not in audit.damaged]
    compared = {piece: sources[own.cut.tensor] for own in planned for piece in own.stored}
    if comparing.seems_all_new(compared):
        return full
    budget, changed = base.reader.settings.budget, dict[StoredPiece, set[int]]()
    # One step waits for the storage while the other keeps the processors busy.
    steps: list[Callable[[], None]] = [
        lambda: audit.check_due_blocks(compared),
        lambda: changed.update(comparing.changed_blocks(compared, budget, team.heartbeat)),
    ]
    run_jobs(steps, lambda step, _: step(), len(steps))
    ranges = [part for own in planned for part in matching.row_ranges(own, changed)]
    kept, written = choosing.arrange(ranges, choosing.worth_keeping(ranges, base))
    audit.sum_ends(_stored_range(part) for own in kept.values() for part in own)
    if audit.damaged & kept.keys():
        intact = {shard: own for shard, own in kept.items() if shard not in audit.damaged}
        kept, written = choosing.arrange(ranges, intact)
    if 2 * len(ranges) > limits.MAX_ENTRIES // team.size:
        return full
    reused = []
    for shard, own_ranges in kept.items():
        pieces = [_entry(part, sources, audit) for part in own_ranges]
        reused.append(ReusedFile(shard, base.stamps[shard].size, audit.phases[shard], pieces))
    return Increment(written, full.fingerprint, reused, base)


@shielded
def preview(
    layout: Layout,
    sources: Sequence[Source],
    base: Location,
    settings: Settings,
    remote: Collection[int] = (),
) -> Plan:
    """The plan of an incremental save beside `base`, if links or copies can be made there."""
    opened = open_base(base, base, False, damage_notes.read(base.storage, base.path), settings)
    work = plan_increment(layout, sources, opened, Team.alone(), remote)
    cuts = [*(file.cuts for file in work.reused), *work.written]
    shards = list(dataclasses.replace(layout, shards=cuts).to_plan().shards)
    for number, file in enumerate(work.reused):
        shards[number] = dataclasses.replace(shards[number], nbytes=file.size, reused=True)
    return Plan(layout.policy, tuple(shards))


def _fingerprint(layout: Layout) -> bytes:
    infos = layout.tensors
    given = [(t.key, t.dtype, t.shape, t.box.start, t.box.shape, t.nbytes) for t in infos]
    files = [[(n, box.start, box.shape) for n, box in cuts] for cuts in layout.shards]
    return b"".join(
        digests.digest(ascii(facts).encode())[:_HALF_FINGERPRINT] for facts in (given, files)
    )


def _has_same_policy(header: Header, layout: Layout, fingerprint: bytes, team: Team) -> bool:
    """Two policies may have one description, but then they plan the same tensors differently."""
    if header.policy != layout.policy.encode(errors="backslashreplace").decode():
        return False
    if header.lineage is None:
        return True
    if len(header.lineage.plans) != team.size:
        return False
    earlier = header.lineage.plans[team.rank]
    return earlier == fingerprint or earlier[:_HALF_FINGERPRINT] != fingerprint[:_HALF_FINGERPRINT]


def _stored_range(part: RowRange) -> tuple[StoredPiece, digests.ByteRange]:
    assert part.piece is not None
    return part.piece, part.planned.span(part.piece, part.rows)


def _entry(part: RowRange, sources: Sequence[Source], audit: Audit) -> tuple[int, StoredPiece]:
    (stored, span), tensor = _stored_range(part), part.planned.cut.tensor
    piece = digests.excerpt(stored, part.planned.box(part.rows), span, audit.ends[stored])
    if sources[tensor].dashed and piece.box == sources[tensor].info.box:
        piece.dashed = sources[tensor].dashed
    return tensor, piece
