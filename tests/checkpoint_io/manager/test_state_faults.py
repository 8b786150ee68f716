"""Retention stays exact when a write of the state file fails, or meets another."""

import contextlib
import errno
import os
import shutil
import time
from unittest import mock

import pytest

import checkpoint_io as cio
from checkpoint_io.bundle import state_file
from checkpoint_io.storage.local.commit import LocalTransaction
from checkpoint_io.storage.local.store import LocalStorage
from tests.support.files import on_disk
from tests.support.servers import STORES, open_store

MOMENTS = ["before the read", "before the write", "after the write"]


def save(manager, *steps):
    for step in steps:
        manager.save(step, {"step": step}, {"loss": abs(step - 3)})
        manager.sync()


@contextlib.contextmanager
def outage(folder, moment):
    update = LocalStorage.update

    def failing(storage, path, new_data, durable):
        if path != str(folder / state_file.NAME):
            return update(storage, path, new_data, durable)
        if moment == "before the write":
            new_data()
        elif moment == "after the write":
            update(storage, path, new_data, durable)
        raise OSError(errno.EIO, "injected")

    with mock.patch.object(LocalStorage, "update", failing):
        yield


@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize("keep_best", [None, 1])
def test_the_next_save_lists_what_an_outage_left_out(tmp_path, moment, keep_best):
    manager = cio.TreeManager(tmp_path, 2, keep_best=keep_best)
    save(manager, 1, 2)
    for step in (3, 4):
        with outage(tmp_path, moment), pytest.raises(cio.CheckpointError, match="saved checkpoint"):
            save(manager, step)
    save(manager, 5)
    assert on_disk(tmp_path) == manager.steps == ([3, 4, 5] if keep_best else [4, 5])


@pytest.mark.parametrize("moment", MOMENTS)
def test_a_mirror_lists_what_an_outage_left_out(tmp_path, moment):
    mirror = tmp_path / "mirror"
    manager = cio.TreeManager(tmp_path / "local", 2, mirror=mirror)
    save(manager, 1, 2)
    with outage(mirror, moment):
        for step in (3, 4):
            # Another try may find that a write which seemed to fail has arrived.
            with contextlib.suppress(cio.CheckpointError):
                save(manager, step)
        assert on_disk(mirror) == [1, 2, 3, 4]
    save(manager, 5)
    assert on_disk(mirror) == [4, 5]


@pytest.mark.parametrize("moment", MOMENTS)
def test_an_outage_costs_no_hourly_checkpoint(tmp_path, moment):
    manager = cio.TreeManager(tmp_path, 1, keep_checkpoint_every_n_hours=1)
    with mock.patch("time.time", lambda now=time.time: now() + 4000):
        save(manager, 1)
        with outage(tmp_path, moment), pytest.raises(cio.CheckpointError):
            save(manager, 2)
        save(manager, 3)
    assert on_disk(tmp_path) == [1, 3]


@pytest.mark.parametrize("kind", STORES)
def test_two_managers_in_a_store_keep_each_others_lists(request, kind):
    store = open_store(request, kind)
    first, second = (
        cio.TreeManager(store.folder, 1, checkpoint_name=name, storage_options=store.options)
        for name in "ab"
    )
    save(first, 1)
    save(second, 1)
    encode = state_file.encode

    def overtaken(state):
        with mock.patch.object(state_file, "encode", encode):
            if second.steps == [1]:
                save(second, 2)
        return encode(state)

    with mock.patch.object(state_file, "encode", overtaken):
        save(first, 2)
    save(second, 3)
    assert (first.steps, second.steps) == ([2], [3])


def test_an_index_that_comes_back_without_its_data_is_passed_over(tmp_path):
    manager = cio.TreeManager(tmp_path, 2)
    save(manager, 1, 2, 3)
    os.symlink("ckpt-1.index", tmp_path / "ckpt-1.index")  # It is listed, and cannot be read.
    save(manager, 4)
    restarted = cio.TreeManager(tmp_path, 2)
    assert (restarted.restore()["step"], restarted.steps) == (4, [3, 4])


@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_an_outage_as_the_rules_change_costs_no_best(tmp_path, moment, is_mirrored):
    kept = tmp_path / "kept"
    folder, mirror = (tmp_path / "local", kept) if is_mirrored else (kept, None)
    save(cio.TreeManager(folder, 1, keep_best=1, mirror=mirror), 3, 4)
    if is_mirrored:
        shutil.rmtree(folder)
    manager = cio.TreeManager(folder, 1, mirror=mirror)
    manager.restore()
    with outage(kept, moment), contextlib.suppress(cio.CheckpointError):
        save(manager, 5)
    save(manager, 6, 7)
    assert on_disk(kept) == [3, 7]


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize(("first", "again", "best"), [(0.9, 0.1, 1), (0.1, 0.9, 1), (0.6, 0.55, 2)])
def test_a_number_that_was_saved_again_has_its_better_score(tmp_path, first, again, best, restarts):
    manager = cio.TreeManager(tmp_path, 1, keep_best=1)
    manager.save(1, {"step": 1}, {"loss": first})
    with outage(tmp_path, "before the read"), pytest.raises(cio.CheckpointError):
        manager.save(1, {"step": 1}, {"loss": again})
    if restarts:
        manager = cio.TreeManager(tmp_path, 1, keep_best=1)
    manager.save(2, {"step": 2}, {"loss": 0.5})
    manager.save(3, {"step": 3}, {"loss": 0.8})
    assert (on_disk(tmp_path), manager.best_step) == ([best, 3], best)


def test_a_mirror_catches_up_with_an_earlier_number(tmp_path):
    mirror = tmp_path / "mirror"
    manager = cio.TreeManager(tmp_path / "local", 1, keep_best=1, mirror=mirror)
    save(manager, 3, 4)
    with outage(mirror, "before the read"), pytest.raises(cio.CheckpointError, match="injected"):
        manager.save(3, {"step": 99}, {"loss": 0})
        manager.sync()
    manager.sync()
    assert (cio.load(mirror)["step"], on_disk(mirror)) == (99, [3, 4])


def test_what_the_user_takes_off_the_list_after_an_outage_stays(tmp_path):
    manager, state = cio.TreeManager(tmp_path, 2), tmp_path / state_file.NAME
    save(manager, 1, 2)
    with outage(tmp_path, "before the write"), pytest.raises(cio.CheckpointError):
        save(manager, 3)
    lines = state.read_text().splitlines(keepends=True)
    lines.remove(next(line for line in lines if line.startswith("all_model_checkpoint_timestamps")))
    state.write_text("".join(line for line in lines if "ckpt-1" not in line))
    save(manager, 4)
    assert on_disk(tmp_path) == [1, 3, 4]


def test_a_failed_deletion_is_tried_again(tmp_path, caplog):
    manager = cio.TreeManager(tmp_path, 2)
    with mock.patch.object(LocalStorage, "delete", side_effect=OSError(errno.EIO, "injected")):
        save(manager, 1, 2, 3, 4)
    assert "Could not delete the expired ckpt-1" in caplog.text
    save(manager, 5)
    assert on_disk(tmp_path) == manager.steps == [4, 5]


def test_a_save_that_fails_after_its_commit_counts_with_its_score(tmp_path):
    manager = cio.TreeManager(tmp_path, 1, keep_best=1)
    manager.save(1, {"step": 1}, {"loss": 0.9})
    fails_after_the_switch = [None, OSError(errno.EIO, "injected")]
    with (
        mock.patch.object(LocalTransaction, "_sync", side_effect=fails_after_the_switch),
        pytest.raises(cio.CheckpointError, match="is in place"),
    ):
        manager.save(1, {"step": 1}, {"loss": 0.1})
    with (
        mock.patch.object(LocalTransaction, "commit", side_effect=OSError(errno.EIO, "injected")),
        pytest.raises(cio.CheckpointError, match="injected"),
    ):
        manager.save(1, {"step": 1}, {"loss": 0.7})  # This one replaces nothing.
    manager.save(2, {"step": 2}, {"loss": 0.5})
    manager.save(3, {"step": 3}, {"loss": 0.8})
    assert (on_disk(tmp_path), manager.best_step) == ([1, 3], 1)
