"""The folder's lock while its file comes and goes, on a disk and through rclone."""

import concurrent.futures
import errno
import fcntl
import os
import threading
import time

import pytest

import checkpoint_io as cio
from checkpoint_io.storage.local import locks
from tests.support.commits import save, version_at
from tests.support.servers import MOUNTS, open_store


@pytest.fixture(params=["disk", *MOUNTS])
def path(request, tmp_path):
    folder = tmp_path if request.param == "disk" else open_store(request, request.param).folder
    os.makedirs(folder, exist_ok=True)
    return os.path.join(folder, "lock")


def test_a_lock_on_a_file_that_was_replaced_does_not_count(path, monkeypatch):
    late, successor, flock = locks.FileLock(path), locks.FileLock(path), fcntl.flock

    def overtaken(fd, operation):
        monkeypatch.setattr(fcntl, "flock", flock)
        os.unlink(path)
        assert successor.try_acquire()
        flock(fd, operation)

    monkeypatch.setattr(fcntl, "flock", overtaken)
    try:
        assert not late.try_acquire()
    finally:
        late.release()
        successor.release()


def test_writers_take_turns(path):
    inside = threading.Lock()

    def is_alone(turn):
        with locks.holding(path):
            alone = inside.acquire(blocking=False)
            time.sleep(0.001)
            if alone:
                inside.release()
        time.sleep(turn % 4 / 1000)
        return alone

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(list(pool.map(is_alone, range(200))))
    assert not os.path.exists(path)


def test_a_lock_file_that_stays_unreadable_fails_the_save(monkeypatch, prefix):
    def unreadable(*_):
        raise OSError(errno.EIO, "injected")

    save(prefix, 1, size=9)
    monkeypatch.setattr(locks.FileLock, "_open", unreadable)
    monkeypatch.setattr(locks, "_MAX_ERRORS", 5)
    with pytest.raises(cio.CheckpointError, match="injected"):
        save(prefix, 2, size=9)
    assert version_at(prefix) == 1
