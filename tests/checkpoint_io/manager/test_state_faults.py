"""Retention stays exact when a write of the state file fails, or meets another."""

import contextlib
import errno
import os
import time
from unittest import mock

import pytest

import checkpoint_io as cio
from checkpoint_io.bundle import state_file
from checkpoint_io.storage.local.store import LocalStorage
from tests.checkpoint_io.manager.test_manager import on_disk
from tests.servers import STORES, open_store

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
    assert {1, 3} <= set(on_disk(tmp_path))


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
