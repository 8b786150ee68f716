"""Where a mirror is, and whether a folder that looks empty is really within reach."""

from __future__ import annotations

import contextlib
import json
import os
import pathlib
import re
from typing import NamedTuple

import msgspec

from checkpoint_io.bundle import state_file
from checkpoint_io.errors import CheckpointError, Fault, explained
from checkpoint_io.storage import Location, scheme_of
from sharding_policies import log

NOTE = ".shardwright-mirror"  # In the local folder: the last `_Sighting` of the mirror.
FSTAB = "/etc/fstab"
MOUNT_ROOTS = ("/mnt", "/media", "/Volumes")


class _Sighting(NamedTuple):
    """What was found at a mirror's path."""

    folder: str
    point: str  # The mount point that it was on.
    has_held: bool = True  # Whether it has ever had a state file.


class Mount:
    """Watches the file system of a mirror folder. A URL has none."""

    def __init__(self, local: Location, mirror: Location) -> None:
        self._local, self._mirror = local, mirror
        self._note = os.path.join(local.path, NOTE)
        self._seen: _Sighting | None = None
        self._can_note = True

    def require(self) -> None:
        """Refuses the folder if there is a sign that its file system is away."""
        if scheme_of(path := self._mirror.path):
            return
        has_state = self._mirror.exists(state_file.NAME)
        with explained("read", path):
            now = _Sighting(os.path.normpath(path), _point_of(path), has_state)
            before = self._seen or self._noted() or now
            # Also with a state file, which a run may have left on the disk below the mount point.
            if before.point != now.point and not os.path.ismount(before.point):
                advice = f"If it has moved for good, delete {self._note} and start again"
                doubt = f"it was on {before.point}. {advice}"
            else:
                doubt = "" if has_state else _doubt(path, now.point, before.has_held)
        if doubt:
            problem = f"{path} seems not to be mounted: {doubt}."
            raise CheckpointError(problem, Fault.BAD_PATH)
        self._seen = now._replace(has_held=has_state or before.has_held)

    def note(self) -> None:
        """Keeps what was last seen for a restart. A folder that takes no note is still copied."""
        if not (seen := self._seen) or not self._can_note:
            return
        try:
            with explained("write", self._note):
                if seen != self._noted():
                    self._local.storage.update(self._note, lambda: json.dumps(seen).encode(), True)
        except CheckpointError as error:
            self._can_note = False
            log.warning("A restart may not notice if the mirror is unmounted. %s", error)

    def _noted(self) -> _Sighting | None:
        """A note that is missing, garbled or about another mirror says nothing."""
        with contextlib.suppress(FileNotFoundError, ValueError, msgspec.ValidationError):
            stored = json.loads(self._local.storage.read_whole(self._note))
            seen = msgspec.convert(stored, _Sighting)
            if seen.folder == os.path.normpath(self._mirror.path):
                return seen
        return None


def _doubt(folder: str, mount: str, has_held: bool) -> str:
    """Why a folder with no state file, on the mount point `mount`, may not really be empty."""
    advice = "If it is, and the mirror is new, make that folder first"
    real = pathlib.Path(os.path.realpath(folder))
    for point in _mount_points():
        if real.is_relative_to(point) and not os.path.ismount(point) and _is_bare(point):
            return f"{FSTAB} lists {point}, and nothing is mounted there"
    if real.exists():
        return ""
    if has_held:
        return f"it has had checkpoints, and is gone. {advice}"
    given = pathlib.Path(folder)
    if link := next((p for p in (given, *given.parents) if p.is_symlink() and not p.exists()), 0):
        return f"the link {link} leads nowhere. {advice}"
    nearest = next(parent for parent in real.parents if parent.exists())
    for root in filter(real.is_relative_to, MOUNT_ROOTS):
        is_bare = pathlib.Path(root).is_relative_to(nearest) or _is_bare(nearest)
        if is_bare and not pathlib.Path(mount).is_relative_to(root):
            return f"it is missing, and nothing is mounted above it in {root}. {advice}"
    return ""


def _is_bare(folder: str | pathlib.Path) -> bool:
    return not os.path.exists(folder) or not os.listdir(folder)


def _point_of(folder: str) -> str:
    real = pathlib.Path(os.path.realpath(folder))
    return str(next(filter(os.path.ismount, (real, *real.parents)), real.anchor))


def _mount_points() -> list[str]:
    """The folders that this machine is set up to mount something on."""
    try:
        lines = os.fsdecode(pathlib.Path(FSTAB).read_bytes()).splitlines()
    except (FileNotFoundError, PermissionError):
        return []
    rows = (line.split() for line in lines if not line.lstrip().startswith("#"))
    # `ismount` cannot see a bind mount within one file system.
    points = (r[1] for r in rows if len(r) > 3 and r[1].startswith("/") and "bind" not in r[3])
    return [os.path.realpath(re.sub(r"\\(\d{3})", lambda m: chr(int(m[1], 8)), p)) for p in points]
