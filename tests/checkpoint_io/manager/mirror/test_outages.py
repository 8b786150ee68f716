"""Mirrors that are slow, out of reach or misplaced, and what goes on around a copy."""

import contextlib
import gc
import os
import signal
import threading
import time
from unittest import mock

import pytest
import tensorflow as tf

import checkpoint_io as cio
from checkpoint_io.manager.mirror import copying, mounts, replicator, throttle
from harness import loopback
from tests.support.files import data_files, flip, on_disk
from tests.support.mirror import save, stalled, stock_value, value


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("enable_async", [False, True])
def test_a_slow_mirror_skips_all_but_what_is_kept_for_good(places, enable_async, warnings_logged):
    options = cio.CheckpointOptions(enable_async=enable_async)
    manager = places.manager(1, keep_best=1, keep_every=4, options=options)
    losses = {step: 0.1 if step == 3 else 1 / step + 1 for step in range(1, 11)}
    with stalled() as reached, mock.patch.object(copying, "send", wraps=copying.send) as send:
        save(manager, 1, losses=losses, sync=False)
        assert reached()
        save(manager, *range(2, 11), losses=losses, sync=False)
        manager.checkpoint.sync()  # It waits for the save alone.
        assert cio.verify(manager.latest_checkpoint).ok
        assert manager.checkpoints == [f"{places.local}/ckpt-{n}" for n in (3, 4, 8, 10)]
        assert on_disk(places.local) == [1, 3, 4, 8, 10]  # The first is being copied.
        assert send.call_count == 1
    manager.sync()
    assert places.in_mirror() == {3: 3, 4: 4, 8: 8, 10: 10}
    assert on_disk(places.local) == [3, 4, 8, 10]
    assert stock_value(places.mirror) == stock_value(places.local) == 10
    assert ["not keeping up" in warning for warning in warnings_logged()] == [True]


def test_with_no_limit_nothing_is_skipped(places):
    manager = places.manager(None)
    with stalled():
        save(manager, 1, 2, 3, 4, sync=False)
    manager.sync()
    assert tf.train.get_checkpoint_state(places.mirror).all_model_checkpoint_paths == [
        f"{places.mirror}/ckpt-{n}" for n in (1, 2, 3, 4)
    ]


def test_a_restart_retires_what_was_spared_for_a_copy(places):
    manager = places.manager(1)
    with stalled() as reached:
        save(manager, 1, sync=False)
        assert reached()
        save(manager, 2, sync=False)
        with mock.patch("checkpoint_io.manager.folder.being_copied", []):
            save(places.manager(1, mirror=None), 3)
            assert on_disk(places.local) == [3]


@pytest.mark.parametrize("between", [(), (2,)])
def test_a_number_that_is_saved_again_during_its_copy(places, between, warnings_logged):
    manager = places.manager(1)
    with stalled() as reached:
        save(manager, 1, sync=False)
        assert reached()
        save(manager, *between, 1, add=100, sync=False)
    manager.sync()
    assert places.in_mirror() == {1: 101} and stock_value(places.local) == 101
    assert all("not keeping up" in warning for warning in warnings_logged())


def test_saves_continue_during_an_outage_and_are_copied_after_it(
    places, moto_store, warnings_logged
):
    is_down = threading.Event()
    with (
        loopback.Proxy(
            moto_store.options["endpoint_url"], lambda *_: 403 if is_down.is_set() else None
        ) as proxy,
        mock.patch.multiple(replicator, FIRST_PAUSE=0.05, LONGEST_PAUSE=0.05),
    ):
        options = cio.CheckpointOptions(storage_options=moto_store.through(proxy.url).options)
        settings = {"mirror": moto_store.folder, "options": options, "keep_every": 2}
        manager = places.resumed(1, **settings)
        save(manager, 1)
        is_down.set()
        save(manager, 2, 3, sync=False)
        with pytest.raises(tf.errors.PermissionDeniedError, match="is not up to date"):
            manager.sync()
        assert sum("is not up to date" in warning for warning in warnings_logged()) == 1
        # Its own save is the newest, but a new manager cannot know that.
        assert manager.restore_or_initialize() == f"{places.local}/ckpt-3"
        for directory in (places.local, places.local.with_name("empty")):
            other = places.manager(directory=directory, init_fn=pytest.fail, **settings)
            for ask in (other.restore_or_initialize, lambda other=other: other.latest_checkpoint):
                with pytest.raises(cio.CheckpointError, match="without the mirror"):
                    ask()
        is_down.clear()
        eventually(lambda: any("has caught up" in warning for warning in warnings_logged()))
        places.wipe()
        assert places.manager(1, **settings).checkpoints == [
            f"{moto_store.folder}/ckpt-{n}" for n in (2, 3)
        ]


def test_a_missing_bucket_is_not_an_empty_mirror(places, moto_store):
    options = cio.CheckpointOptions(storage_options=moto_store.options)
    with pytest.raises(cio.CheckpointError, match="does not exist"):
        places.resumed(mirror="s3://no-such-bucket/run", options=options)


def test_the_mirror_catches_up_after_a_restore_without_a_sync(places):
    save(places.manager(1, keep_best=1, mirror=None), 1, 2, 3, losses={1: 0.1, 2: 0.5, 3: 0.5})
    manager = places.resumed(1)  # The folder's rules stand until this one saves.
    eventually(lambda: len(list(places.mirror.glob("*.index"))) == 2)
    manager.sync()
    assert places.in_mirror() == {1: 1, 3: 3} and stock_value(places.mirror) == 3


def test_a_dropped_manager_stops_trying(places):
    places.mirror.write_text("in the way")
    with mock.patch.multiple(replicator, FIRST_PAUSE=0.01, LONGEST_PAUSE=0.01):
        before = set(threading.enumerate())
        manager = places.manager()
        with pytest.raises(cio.CheckpointError, match="Not a directory"):
            save(manager, 1)
        del manager
        gc.collect()
        eventually(lambda: set(threading.enumerate()) <= before)


def test_a_folder_that_vanished_is_not_made_anew(places):
    manager, away = places.manager(), places.mirror.with_name("away")
    save(manager, 1)
    places.mirror.rename(away)
    for action in (lambda: save(manager, 2), places.resumed):
        with pytest.raises(cio.CheckpointError, match="seems not to be mounted"):
            action()
    assert not places.mirror.exists()
    away.rename(places.mirror)
    manager.sync()
    assert places.in_mirror() == {1: 1, 2: 2}


def test_a_vanished_best_is_not_taken_for_damaged(places):
    losses = {1: 0.1, 2: 0.5, 3: 0.5}
    save(places.manager(1, keep_best=1), 1, losses=losses)
    places.wipe()
    manager, away = places.resumed(1, keep_best=1), places.mirror.with_name("away")
    save(manager, 2, losses=losses)
    flip(data_files(f"{places.local}/ckpt-2")[0])
    places.mirror.rename(away)
    with pytest.raises(cio.CheckpointError, match="seems not to be mounted"):
        manager.restore_or_initialize()
    away.rename(places.mirror)
    save(manager, 3, losses=losses)
    assert [*places.in_mirror()] == [1, 3]


@pytest.mark.parametrize("sign", ["fstab", "root", "link", "remembered"])
def test_a_mount_point_with_nothing_mounted_is_refused(places, tmp_path, monkeypatch, sign):
    point = tmp_path / "mnt" / "my disk"
    point.parent.mkdir()
    if sign == "link":
        point.symlink_to(tmp_path / "nowhere")
    else:
        point.mkdir()
    if sign == "fstab":
        escaped = str(point).replace(" ", r"\040")
        (tmp_path / "fstab").write_text(f"# A comment\n\nserver:/x {escaped} nfs defaults 0 0\n")
        monkeypatch.setattr(mounts, "FSTAB", tmp_path / "fstab")
    if sign == "root":
        monkeypatch.setattr(mounts, "MOUNT_ROOTS", [str(point.parent)])
    mirror = point if sign in ("fstab", "remembered") else point / "run"
    if sign == "remembered":
        with mock.patch("os.path.ismount", lambda path: str(path) in ("/", str(point))):
            save(places.manager(mirror=mirror), 1)
        point.rename(tmp_path / "unmounted")
        point.mkdir()
    for action in (lambda m: m.restore_or_initialize(), lambda m: save(m, 2)):
        with pytest.raises(cio.CheckpointError, match="seems not to be mounted"):
            action(places.manager(mirror=mirror))
    assert not list(point.glob("*"))


@contextlib.contextmanager
def mounted(disk, point):
    """Imitates a mount, which hides what is below its point."""
    below = point.with_name("below")
    point.rename(below)
    disk.rename(point)
    try:
        with mock.patch("os.path.ismount", lambda path: str(path) in ("/", str(point))):
            yield
    finally:
        point.rename(disk)
        below.rename(point)


@pytest.mark.parametrize("past", ["none", "on the disk", "below the point"])
def test_a_mount_that_goes_away_before_the_first_copy(places, tmp_path, past):
    disk, point = tmp_path / "disk", tmp_path / "point"
    disk.mkdir()
    point.mkdir()
    places.mirror = point / "run"
    if past == "below the point":
        save(places.manager(), 1)
        (disk / "run").mkdir()
    with mounted(disk, point):
        if past != "none":
            save(places.resumed(), 2)
            places.wipe()
        manager = places.resumed()
    below = sorted(point.rglob("*"))
    for action in (lambda: save(manager, 3), places.resumed, lambda: places.manager().sync()):
        with pytest.raises(cio.CheckpointError, match="seems not to be mounted"):
            action()
    assert sorted(point.rglob("*")) == below
    with mounted(disk, point):
        manager.sync()
        assert stock_value(places.mirror) == 3


def test_a_mirror_that_vanishes_after_a_restore_is_not_made_anew(places):
    save(places.manager(), 1)
    places.wipe()
    manager = places.resumed()
    places.mirror.rename(places.mirror.with_name("away"))
    with pytest.raises(cio.CheckpointError, match="has had checkpoints, and is gone"):
        save(manager, 2)
    assert not places.mirror.exists()


def test_copies_continue_if_the_mount_cannot_be_remembered(places, warnings_logged):
    (places.local / mounts.FILE_NAME).mkdir(parents=True)
    with mock.patch.object(mounts.Mount, "_stored", return_value=None):
        save(places.resumed(), 1, 2)
    assert places.in_mirror() == {1: 1, 2: 2}
    assert ["may not notice" in warning for warning in warnings_logged()] == [True]


def test_another_url_of_the_folder_is_no_mirror(remote):
    root, _, name = remote.folder.rpartition("/")
    aliases = [f"{remote.folder}/", f"{root}//{name}"]
    if remote.kind == "azure":
        rest = remote.folder.removeprefix("az://")
        aliases += [f"abfs://{rest}", f"az://{loopback.AZURE_ACCOUNT}/{rest}/inner"]
    for alias in aliases:
        with pytest.raises(ValueError, match="must be outside"):
            cio.TreeManager(remote.folder, 1, mirror=alias, storage_options=remote.options)
    cio.TreeManager(remote.folder, 1, mirror=f"{remote.folder}2", storage_options=remote.options)


def test_a_mirror_must_lie_outside_the_folder(places, tmp_path):
    places.local.mkdir()
    (tmp_path / "link").symlink_to(places.local)
    for mirror in (
        f"{places.local}/",
        places.local / "a",
        tmp_path / "link",
        f"file://{places.local}",
    ):
        with pytest.raises(ValueError, match="must be outside"):
            places.manager(mirror=mirror)
    with pytest.raises(ValueError, match="must be inside"):
        places.manager(checkpoint_name="../ckpt")
    with pytest.raises(ValueError, match="cannot have a mirror"):
        places.manager(directory="ram://run")
    with pytest.raises(ValueError, match="can only be read"):
        places.manager(mirror="memory://run")
    with pytest.raises(cio.CheckpointError, match="not a path"):
        places.manager(mirror="")
    save(places.manager(mirror=f"{places.local}2"), 1)


def test_relative_paths_outlast_a_chdir(places, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(places.manager(), 1)
    places.wipe()
    manager = places.manager(directory="local", mirror="mirror")
    assert manager.restore_or_initialize() == "mirror/ckpt-1"
    monkeypatch.chdir(places.mirror)
    assert manager.latest_checkpoint == f"{places.mirror}/ckpt-1"
    save(manager, 2)
    assert places.in_mirror() == {1: 1, 2: 2} and not os.path.exists("mirror")


def test_ctrl_c_ends_the_wait_and_a_handler_may_save(places):
    manager, before = places.manager(), signal.getsignal(signal.SIGALRM)

    def handle(*_):
        save(manager, 2, sync=False)
        raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, handle)
    try:
        with stalled() as reached:
            save(manager, 1, sync=False)
            assert reached()
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.05)
                manager.sync()
    finally:
        signal.signal(signal.SIGALRM, before)
    manager.sync()
    places.wipe()
    assert value(places.resumed()) == 2


def test_a_copy_pauses_for_a_save_for_a_limited_time(places):
    manager = places.manager()
    with throttle.saving():
        with mock.patch.object(throttle, "_FIRST_ALLOWANCE", 0.02):
            save(manager, 1)
        with mock.patch.object(throttle, "_FIRST_ALLOWANCE", 60):
            save(manager, 2, sync=False)
            time.sleep(0.2)
        assert places.in_mirror() == {1: 1}
    manager.sync()
    assert places.in_mirror() == {1: 1, 2: 2}
