"""At every instant a prefix holds the whole old or the whole new checkpoint."""

import errno
import fcntl
import os
import pathlib
import shutil
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

import checkpoint_io as cio
import sharding_policies as sp
from tests.support.commits import Tripwire, save, usual_names, version_at
from tests.support.processes import child_env, run_python


@pytest.fixture
def instant_syncs(monkeypatch):
    """Each sync is still a step that can fail, but it does not wait for the disk."""
    monkeypatch.setattr(os, "fsync", os.fstat)


@pytest.mark.usefixtures("instant_syncs")
@pytest.mark.parametrize("old_shards", [0, 2, 3])
def test_dying_before_any_operation_loses_nothing(old_shards, tmp_path):
    """A copy of the folder at each step is what a kill at that step would leave."""
    live, copies = tmp_path / "live", []
    live.mkdir()
    if old_shards:
        save(str(live / "ckpt"), 1, old_shards, size=99)
    with Tripwire(lambda *_: copies.append(shutil.copytree(live, tmp_path / str(len(copies))))):
        save(str(live / "ckpt"), 2, size=99)
    assert sorted(os.listdir(live)) == usual_names(2)
    versions = []
    for folder in copies:
        versions.append(version_at(str(folder / "ckpt")))
        save(str(folder / "next"), 3, 1, size=9)
        assert version_at(str(folder / "ckpt")) == versions[-1]
        left = [name for name in os.listdir(folder) if not name.startswith("next")]
        assert len(left) == {None: 0, 1: old_shards + 1, 2: 3}[versions[-1]], left
    switch = versions.index(2)
    assert set(versions[:switch]) == {1 if old_shards else None}
    assert set(versions[switch:]) == {2}


@pytest.mark.usefixtures("instant_syncs")
@pytest.mark.parametrize("error", [OSError(errno.EIO, "injected"), KeyboardInterrupt()], ids=repr)
@pytest.mark.parametrize("old_shards", [0, 2, 3])
def test_a_fault_at_any_operation_leaves_the_old_or_the_new_checkpoint(old_shards, error, tmp_path):
    calls, failed = [], 0
    for turn in range(1000):
        prefix = str(tmp_path / str(turn) / "ckpt")
        old = 1 if old_shards else None
        if old:
            save(prefix, old, old_shards, size=9)
        calls.clear()

        def trip(name, _, turn=turn):
            calls.append(name)
            if len(calls) == turn + 1:
                raise error

        fds, raised = len(os.listdir("/dev/fd")), None
        try:
            with Tripwire(trip):
                save(prefix, 2, size=300_000)
        except (cio.CheckpointError, KeyboardInterrupt) as caught:
            raised = caught
        if len(calls) <= turn:
            break
        version, folder = version_at(prefix), os.path.dirname(prefix)
        assert len(os.listdir("/dev/fd")) <= fds
        if raised is None:
            assert version == 2
        elif version != 2:
            failed += 1
            assert version == old
            left = sorted(os.listdir(folder)) if os.path.isdir(folder) else []
            left = [name for name in left if name != ".shardwright-lock"]
            assert left == (usual_names(old_shards) if old_shards else [])
        elif isinstance(error, OSError):
            assert "is in place" in str(raised)
        save(prefix, 3, size=9)
        assert sorted(os.listdir(folder)) == usual_names(2)
        shutil.rmtree(folder)
    assert failed > 15


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_large_files_are_all_synced_first_and_few_stay_open(prefix):
    events, most_open = [], 0

    def record(name, args):
        nonlocal most_open
        most_open = max(most_open, len(os.listdir("/proc/self/fd")))
        if name == "fsync":
            events.append(os.path.basename(os.readlink(f"/proc/self/fd/{args[0]}")))

    before = len(os.listdir("/proc/self/fd"))
    with Tripwire(record):
        cio.save(prefix, {"w": np.ones(80 << 20, "u1")}, policy=sp.MaxShardSizePolicy("1MiB"))
    assert sorted(map(int, events[: events.index("index-80")])) == list(range(80))
    assert most_open - before < 50


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_data_is_synced_before_the_index_and_the_folder_after(prefix, tmp_path):
    events = []

    def record(name, args):
        if name == "fsync":
            path = os.readlink(f"/proc/self/fd/{args[0]}")
            events.append("folder" if path == str(tmp_path) else os.path.basename(path))
        elif name == "replace" and args[1].endswith(".index"):
            events.append("switch")

    with Tripwire(record):
        save(prefix, 1)
    assert events[:6] == ["0", "1", "index-2", "folder", "switch", "folder"]
    events.clear()
    with Tripwire(record):
        save(prefix, 2, durable=False)
    assert (events, version_at(prefix)) == (["switch", "switch"], 2)


def test_file_systems_without_links_locks_or_direct_io(prefix, monkeypatch, tmp_path):
    def refuse(name, args):
        if name == "link":
            raise OSError(errno.EOPNOTSUPP, "no")
        if name == "pwrite" and fcntl.fcntl(args[0], fcntl.F_GETFL) & getattr(os, "O_DIRECT", 0):
            raise OSError(errno.EINVAL, "no")

    def no_locks(*_):
        raise OSError(errno.ENOLCK, "no")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    for version in (1, 2, 3):
        with Tripwire(refuse):
            save(prefix, version)
        assert (version_at(prefix), len(os.listdir(tmp_path))) == (version, 3)


def test_files_that_are_not_ours_and_live_writers_are_left_alone(prefix, tmp_path):
    others = [
        "ckpt.data-notes",
        "ckpt-1.data-00000-of-00001",
        "ckpt.index.bak",
        ".shardwright-mine",
    ]
    for name in others:
        (tmp_path / name).write_text("mine")
    writing, go_on = threading.Event(), threading.Event()

    def pause(*_):
        writing.set()
        assert go_on.wait(60)

    slow = threading.Thread(target=save, args=(prefix, 1), kwargs={"progress": pause})
    slow.start()
    assert writing.wait(60)
    save(prefix, 2)
    assert version_at(prefix) == 2
    go_on.set()
    slow.join()
    assert version_at(prefix) == 1
    assert sorted(os.listdir(tmp_path)) == sorted(others + usual_names(2))


WRITER = """
import signal, sys, numpy as np, checkpoint_io as cio, sharding_policies as sp
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
print(flush=True)
for turn in range(int(sys.argv[3])):
    arrays = {key: np.full(50_000, int(sys.argv[2]), "i4") for key in "ab"}
    cio.save(sys.argv[1], arrays, policy=sp.BalancedPolicy(2 + turn % 4 // 3))
    print(flush=True)
"""


def start_writer(prefix, version, turns):
    command = [sys.executable, "-c", WRITER, prefix, str(version), str(turns)]
    return subprocess.Popen(
        command, env=child_env(), stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )


@pytest.mark.slow
def test_two_processes_on_one_prefix_never_give_a_mixture(prefix, tmp_path):
    save(prefix, 1)
    writers, seen = [start_writer(prefix, version, 60) for version in (2, 3)], set()
    while any(writer.poll() is None for writer in writers):
        try:
            (version,) = {int(v) for array in cio.load(prefix).values() for v in np.unique(array)}
            seen.add(version)
        except cio.CheckpointError as error:
            assert "replaced" in str(error)
    assert [(writer.communicate()[1], writer.returncode) for writer in writers] == [(b"", 0)] * 2
    assert seen & {2, 3}
    assert version_at(prefix) in (2, 3)
    assert sorted(os.listdir(tmp_path)) == usual_names(3)


def test_ctrl_c_leaves_a_whole_checkpoint(prefix, tmp_path):
    writer = start_writer(prefix, 2, 10**6)
    for _ in range(5):
        writer.stdout.readline()
    writer.send_signal(signal.SIGINT)
    assert b"KeyboardInterrupt" in writer.communicate(timeout=60)[1]
    assert version_at(prefix) == 2


@pytest.mark.slow
def test_a_short_run_of_the_kill_harness():
    script = """
        from harness import kills
        kills.preload(["shardwright"])
        print(kills.count_losses("shardwright", 12))
    """
    assert run_python(script).stdout == "0\n"


def test_a_full_disk_keeps_the_old_checkpoint(tmp_path):
    mount = ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", str(tmp_path)]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("cannot mount a small file system; injected faults cover the same code")
    try:
        prefix = save(str(tmp_path / "ckpt"), 1)
        with pytest.raises(cio.CheckpointError, match=r"No space left.*Free some space"):
            save(prefix, 2)
        assert (version_at(prefix), sorted(os.listdir(tmp_path))) == (1, usual_names(2))
    finally:
        subprocess.run(["umount", "-l", str(tmp_path)], check=True)


def test_a_read_only_folder_can_be_loaded_but_not_saved_to(prefix, tmp_path):
    save(prefix, 1, size=9)
    tmp_path.chmod(0o555)
    try:
        done = run_python(
            """
            import os, sys, checkpoint_io as cio, sharding_policies as sp
            os.chdir(sys.argv[1])
            cio.load(cio.save(os.path.join(sys.argv[2], "warm-up"), {"a": 1}))
            if os.getuid() == 0:  # Root ignores permissions.
                os.chroot(".")
                os.setuid(65534)
            print(cio.load("ckpt")["a"][0])
            cio.save("ckpt", {"a": 2})
            """,
            tmp_path,
            tmp_path.parent,
            check=False,
        )
    finally:
        tmp_path.chmod(0o755)
    assert done.stdout.strip() == "1"
    assert "CheckpointError: Could not save" in done.stderr
    assert "Check the permissions" in done.stderr
    assert sorted(path.name for path in pathlib.Path(tmp_path).iterdir()) == usual_names(2)
