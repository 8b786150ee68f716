"""A workspace's name identifies its writer, so that others can find out whether it is dead.

A free lock alone does not show that. On gcsfuse, and on NFS or Lustre with some options, a lock
reaches only the processes that use the same mount on the same machine.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import secrets
import socket

from checkpoint_io.storage import leases
from checkpoint_io.storage.local.mounts import mount_of

# Earlier releases left out all but the random part.
NAME = re.compile(
    r"\.shardwright-((?P<host>[0-9a-f]{8})-(?P<space>[0-9a-f]{8})-(?P<pid>\d+)-)?[0-9a-f]{16}"
)


def new_name(folder: str) -> str:
    """A name for a workspace of this process."""
    return f".shardwright-{_host()}-{_space(folder)}-{os.getpid()}-{secrets.token_hex(8)}"


def is_known_dead(workspace: str, has_locks: bool) -> bool:
    """Whether a workspace with a free lock was made on this machine by a writer that has ended."""
    folder, name = os.path.split(workspace)
    made = NAME.fullmatch(name)
    if made is None or made["host"] != _host():
        return False
    if made["space"] == _space(folder) and leases.process_space():
        return int(made["pid"]) == os.getpid() or not leases.is_running(made["pid"])
    # The writer is from before a restart, another container, or a machine of the same name.
    return has_locks and not mount_of(folder).may_be_shared


def has_expired(workspace: str, now: float) -> bool:
    """Whether nothing in a workspace has changed for a lease's term, by the storage's clock."""
    times = []
    for name in os.listdir(workspace):
        with contextlib.suppress(FileNotFoundError):
            times.append(os.lstat(os.path.join(workspace, name)).st_mtime)
    # The folder's own time is the last resort, since mounts of buckets invent it.
    return now - max(times, default=os.stat(workspace).st_mtime) > leases.LEASE_SECONDS


def _host() -> str:
    return _short(socket.gethostname())


def _space(folder: str) -> str:
    return _short(f"{leases.process_space()} {os.stat(folder).st_dev}")


def _short(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:8]
