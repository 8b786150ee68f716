"""Leases on the file names of one prefix and shard count, for stores that have no locks."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import re
import secrets
import socket
import threading

from absl import logging

from checkpoint_io.storage.objects.buckets import Bucket, Listed

LEASE_SECONDS = 1800
_RENEW_SECONDS = 120
_NAME = re.compile(r"(?P<base>.*)\.(?P<count>\d+)\.claim", re.DOTALL)


def claims_folder(folder: str) -> str:
    """The start of the keys of a folder's claims. `folder` is empty or ends in a slash."""
    return f"{folder}.shardwright/"


def parse_claim(key: str) -> tuple[str, int] | None:
    """The prefix's last part and the count that a claim's key names."""
    match = _NAME.fullmatch(key.rpartition("/")[2])
    return (match["base"], int(match["count"])) if match else None


def _process_space() -> str:
    """Equal for two processes only if they can see each other's process ids."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as boot:
            return (
                f"{socket.gethostname()} {boot.read().strip()} {os.readlink('/proc/self/ns/pid')}"
            )
    except OSError:
        return ""  # Then only the lease tells a dead writer.


class Claim:
    """The sole right to write and delete the data files `base.data-*-of-count`."""

    def __init__(self, bucket: Bucket, folder: str, base: str, count: int) -> None:
        self._bucket = bucket
        self.key = f"{claims_folder(folder)}{base}.{count}.claim"
        self.count = count
        self.token = secrets.token_hex(8)
        self._body = json.dumps(
            {"token": self.token, "space": _process_space(), "pid": os.getpid()}
        )
        self._ended = threading.Event()
        self._renewal: threading.Thread | None = None

    def acquire(self) -> bool:
        """Takes the claim, unless someone has it."""
        try:
            self._bucket.put(self.key, self._body.encode(), exclusive=True)
        except FileExistsError:
            return self.is_held()  # A retried request finds its own first try.
        return True

    def is_held(self) -> bool:
        """Whether the stored claim is this one."""
        return holder(self._bucket, self.key).get("token") == self.token

    def require_held(self) -> None:
        """Refuses to go on after others have taken this writer for dead."""
        if not self.is_held():
            raise OSError(
                errno.EBUSY, "this save stalled for so long that another cleared its files"
            )

    def keep_alive(self) -> None:
        """Renews the lease until the claim ends."""

        def renew() -> None:
            while not self._ended.wait(_RENEW_SECONDS):
                try:
                    if self.is_held():
                        self._bucket.put(self.key, self._body.encode())
                except OSError as error:
                    logging.warning("Could not renew the claim %r: %r", self.key, error)

        self._renewal = threading.Thread(target=renew, name="shardwright-lease", daemon=True)
        with contextlib.suppress(RuntimeError):  # At exit; the lease then has its full term.
            self._renewal.start()

    def stop_renewing(self) -> None:
        """Lets the lease run out, unless the claim is removed first."""
        self._ended.set()
        if self._renewal is not None and self._renewal.is_alive():
            self._renewal.join()


def holder(bucket: Bucket, key: str) -> dict[str, object]:
    """What a claim says of its writer; nothing if it is gone or unreadable."""
    try:
        found = json.loads(bucket.get(key, 0, 4096))
    except (FileNotFoundError, ValueError):
        return {}
    return found if isinstance(found, dict) else {}


def is_dead(bucket: Bucket, claim: Listed, now: float) -> bool:
    """Whether a claim's lease has run out, or its process was on this machine and is gone."""
    if now - claim.modified > LEASE_SECONDS:
        return True
    writer, space = holder(bucket, claim.key), _process_space()
    return (
        bool(space)
        and writer.get("space") == space
        and not os.path.exists(f"/proc/{writer.get('pid')}")
    )
