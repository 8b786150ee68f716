"""What each place holds after restarts, and which checkpoint a restore then takes."""

import itertools
import os
import shutil
import time
from unittest import mock

import pytest
import tensorflow as tf

import checkpoint_io as cio
from tests.support.files import data_files, flip, on_disk
from tests.support.mirror import save, stalled, stock_value, value


def test_the_mirror_is_an_ordinary_managers_folder(places):
    manager = places.resumed(2)
    save(manager, 1, 2, 3)
    assert places.in_mirror() == {2: 2, 3: 3}
    assert manager.checkpoints == [f"{places.local}/ckpt-{n}" for n in (2, 3)]
    stock = tf.train.CheckpointManager(tf.train.Checkpoint(v=tf.Variable(0)), places.mirror, 2)
    assert stock.restore_or_initialize() == f"{places.mirror}/ckpt-3"
    save(stock, 4)
    assert places.in_mirror() == {3: 3, 4: 4}


def test_a_restore_takes_the_local_copy_and_else_the_mirrors(places):
    save(places.manager(), 1, 2)
    assert places.manager().restore_or_initialize() == f"{places.local}/ckpt-2"
    flip(data_files(f"{places.local}/ckpt-2")[0])
    manager = places.manager()
    assert manager.restore_or_initialize() == manager.latest_checkpoint == f"{places.mirror}/ckpt-2"
    assert manager.checkpoints == [f"{places.local}/ckpt-1", f"{places.mirror}/ckpt-2"]
    flip(data_files(f"{places.mirror}/ckpt-2")[0])
    assert value(places.resumed()) == 1
    for folder in (places.local, places.mirror):
        os.unlink(folder / "ckpt-1.index")
    with pytest.raises(cio.CorruptCheckpointError, match="or its mirror is whole"):
        places.resumed()


def test_a_run_goes_on_through_wipes_whatever_the_clocks_say(places):
    for life, skew in enumerate([0, 1e6, 2e6, -1e6]):
        with mock.patch("time.time", lambda real=time.time, skew=skew: real() + skew):
            manager = places.resumed(2)
            assert value(manager) == int(manager.checkpoint.save_counter) == 2 * life
            for _ in range(2):
                manager.checkpoint.v.assign_add(1)
                manager.save()
                manager.sync()
        assert stock_value(places.mirror) == 2 * life + 2
        places.wipe()
    # As with stock TensorFlow, a clock that went back keeps what it cannot place.
    assert places.in_mirror().items() >= {7: 7, 8: 8}.items() and min(places.in_mirror()) >= 5


def test_what_only_the_mirror_has_is_listed_ranked_and_kept(places):
    rules = {"max_to_keep": 2, "keep_best": 1, "keep_every": 3}
    losses = {1: 0.1, 2: 0.5, 3: 0.5, 4: 0.5, 5: 0.5, 7: 0.3, 8: 0.4, 10: 0.5, 11: 0.05}
    save(places.manager(**rules), 1, 2, 3, 4, 5, losses=losses)
    places.wipe()
    manager = places.manager(**rules)
    assert manager.best_checkpoint == f"{places.mirror}/ckpt-1"
    assert manager.checkpoints == [f"{places.mirror}/ckpt-{n}" for n in (1, 3, 4, 5)]
    manager.checkpoint.restore(manager.latest_checkpoint)
    with stalled():
        save(manager, 7, losses=losses, sync=False)
        there = [f"{places.mirror}/ckpt-{n}" for n in (1, 3, 5)]
        assert manager.checkpoints == [*there, f"{places.local}/ckpt-7"]
    save(manager, 8, 10, losses=losses)
    assert [*places.in_mirror()] == [1, 3, 8, 10]
    assert manager.best_checkpoint == f"{places.mirror}/ckpt-1"
    save(manager, 11, losses=losses)
    assert [*places.in_mirror()] == [3, 10, 11]


def test_hours_are_counted_across_wipes(places):
    """No machine lives for an hour, so only the mirror can tell that one has passed."""
    now, steps = [time.time()], itertools.count(1)
    with mock.patch("time.time", lambda: now[0]):
        for _ in range(4):
            manager = places.resumed(1, keep_checkpoint_every_n_hours=1)
            for _ in range(2):
                now[0] += 1300
                save(manager, next(steps))
            places.wipe()
    assert [*places.in_mirror()] == [3, 6, 8]


def test_what_is_preserved_by_the_hour_is_not_skipped(places):
    now = [time.time()]
    with mock.patch("time.time", lambda: now[0]):
        manager = places.manager(1, keep_checkpoint_every_n_hours=1)
        with stalled() as reached:
            for step in range(1, 9):
                now[0] += 1300
                save(manager, step, sync=False)
                assert reached()
        manager.sync()
        assert on_disk(places.local) == [*places.in_mirror()] == [3, 6, 8]
        for step in range(9, 14):
            now[0] += 1300
            save(manager, step)
    assert on_disk(places.local) == [*places.in_mirror()] == [3, 6, 9, 12, 13]


def test_a_restart_with_other_rules_spares_the_mirrors_best(places):
    save(places.manager(1, keep_best=1), 1, 2, losses={1: 0.1, 2: 0.5})
    places.wipe()
    save(places.resumed(1), 3, 4)
    assert [*places.in_mirror()] == [1, 4]


@pytest.mark.parametrize("skew", [0, -1e6])
def test_a_restore_prefers_a_newer_mirror_to_a_stale_folder(places, tmp_path, skew):
    save(places.manager(), 1, 2)
    with mock.patch("time.time", lambda real=time.time: real() + skew):
        save(places.resumed(directory=tmp_path / "other"), 3, 4, 5, 6)
    before, manager = places.files_in_mirror(), places.manager()
    assert manager.restore_or_initialize() == f"{places.mirror}/ckpt-6"
    manager.sync()
    assert places.files_in_mirror() == before
    save(manager, 7)
    assert stock_value(places.mirror) == value(places.resumed()) == 7


def test_a_stale_folder_that_saves_on_does_not_touch_a_newer_mirror(places, tmp_path):
    save(places.manager(), 1, 2)
    save(places.resumed(directory=tmp_path / "other"), 3, 4, 5)
    before, manager = places.files_in_mirror(), places.manager()
    with pytest.raises(cio.CheckpointError, match="ckpt-5, which is further on"):
        save(manager, 3, add=100)
    assert places.files_in_mirror() == before
    assert manager.latest_checkpoint == f"{places.local}/ckpt-3"


def test_of_two_saves_under_one_name_the_later_counts(places, tmp_path):
    save(places.manager(), 1, 2, 3)
    flip(data_files(f"{places.mirror}/ckpt-3")[0])
    other = places.resumed(directory=tmp_path / "other")
    assert value(other) == 2
    save(other, 3, add=100)
    manager = places.resumed()
    manager.sync()
    assert value(manager) == places.in_mirror()[3] == 103
    assert manager.checkpoints[-1] == f"{places.mirror}/ckpt-3" and len(manager.checkpoints) == 3
    # And the other way round: the folder has the later one, and the mirror has missed it.
    save(places.resumed(directory=tmp_path / "other", mirror=None), 3, add=200)
    other = places.resumed(directory=tmp_path / "other")
    other.sync()
    assert value(other) == places.in_mirror()[3] == 203


@pytest.mark.parametrize(
    ("there", "skew", "here_since", "expected"),
    [(10, 0, [], 110), (10, -1e6, [], 110), (3, 0, [], 103), (3, 0, [6, 7], 7)],
)
def test_the_later_of_two_machines_that_resumed_one_checkpoint_wins(
    places, there, skew, here_since, expected
):
    save(places.manager(), 1, 2)
    save(places.resumed(mirror=None), 3, 4, 5)
    with mock.patch("time.time", lambda real=time.time: real() + skew):
        save(places.resumed(directory=places.local.with_name("other")), there, add=100)
    save(places.resumed(mirror=None), *here_since)
    manager = places.resumed()
    manager.sync()
    assert value(manager) == stock_value(places.mirror) == expected
    save(manager, 8)
    places.wipe()
    assert value(places.resumed()) == 8


def test_a_run_that_went_back_resumes_from_its_lower_step(places):
    manager = places.manager()
    save(manager, 10, 20, 30)
    places.wipe()
    with mock.patch("time.time", lambda real=time.time: real() - 1e6):
        save(places.resumed(), 15)
    places.wipe()
    assert value(places.resumed()) == stock_value(places.mirror) == 15


@pytest.mark.parametrize("by_stock", [False, True])
def test_the_mirror_catches_up_with_saves_that_were_made_without_it(places, by_stock):
    save(places.manager(2), 1, 2)
    between = places.manager(2, mirror=None)
    if by_stock:
        between = tf.train.CheckpointManager(tf.train.Checkpoint(v=tf.Variable(0)), places.local, 2)
    save(between, 3, 4, 5)
    manager = places.resumed(2)
    manager.sync()
    assert value(manager) == stock_value(places.mirror) == 5
    save(manager, 6, 7)
    assert [n for n in places.in_mirror() if n > 2] == [6, 7]
    places.wipe()
    assert value(places.resumed()) == 7


@pytest.mark.parametrize("asks", [False, True])
def test_a_fresh_run_leaves_another_runs_mirror_alone(places, asks, warnings_logged):
    save(places.manager(), 1, 2, 3)
    places.wipe()
    before, manager = places.files_in_mirror(), places.manager()
    assert not asks or manager.latest_checkpoint
    for step in range(1, 6):  # Also once it has outgrown the other.
        with pytest.raises(cio.CheckpointError, match="different runs"):
            save(manager, step, add=100)
    assert manager.latest_checkpoint == f"{places.local}/ckpt-5"
    assert any("different runs" in warning for warning in warnings_logged())
    with pytest.raises(cio.CheckpointError, match="different runs"):
        places.resumed()
    assert places.files_in_mirror() == before


def test_a_look_at_the_latest_checkpoint_is_no_restore(places):
    save(places.manager(1), 1)
    places.wipe()
    manager = places.manager(1)
    assert manager.latest_checkpoint
    with pytest.raises(cio.CheckpointError, match="different runs"):
        save(manager, 1, add=100)
    assert places.in_mirror() == {1: 1}


@pytest.mark.parametrize("by_stock", [(), ("local",), ("mirror",)])
def test_another_run_is_not_resumed_because_its_steps_are_higher(places, by_stock):
    for where, steps in (("mirror", (10, 20)), ("local", (1, 2))):
        folder, stock = getattr(places, where), tf.train.Checkpoint(v=tf.Variable(0))
        ours = places.manager(directory=folder, mirror=None)
        save(tf.train.CheckpointManager(stock, folder, 2) if where in by_stock else ours, *steps)
    before, manager = places.files_in_mirror(), places.manager()
    for action in (manager.restore_or_initialize, manager.sync, lambda: save(manager, 30)):
        with pytest.raises(cio.CheckpointError, match="different runs"):
            action()
    assert places.files_in_mirror() == before and on_disk(places.local) == [1, 2, 30]


def test_a_stale_folder_follows_a_run_that_was_restored_by_hand(places, tmp_path):
    save(places.manager(1), 1, 2)
    save(places.manager(1, directory=tmp_path / "other"), 3, 4)
    assert value(places.resumed(1)) == 4


@pytest.mark.parametrize("folder", ["wiped", "stale", "ahead"])
def test_a_restart_under_another_name_resumes_from_the_newest(places, tmp_path, folder):
    save(places.manager(), 1, 2)
    elsewhere = {"mirror": None} if folder == "ahead" else {"directory": tmp_path / "other"}
    save(places.resumed(**elsewhere), 3)
    if folder == "wiped":
        places.wipe()
    newest = f"{places.local if folder == 'ahead' else places.mirror}/ckpt-3"
    manager = places.manager(1, checkpoint_name="new", init_fn=pytest.fail)
    assert manager.latest_checkpoint == manager.restore_or_initialize() == newest
    assert value(manager) == 3
    save(manager, 4, 5)
    places.wipe()
    assert value(places.resumed(checkpoint_name="new")) == stock_value(places.mirror) == 5
    assert places.in_mirror()[2] == 2


def test_stock_folders_with_the_same_names_are_not_taken_for_copies(places):
    for folder, add in ((places.local, 0), (places.mirror, 100)):
        stock = tf.train.CheckpointManager(tf.train.Checkpoint(v=tf.Variable(0)), folder, 2)
        save(stock, 1, add=add)
    with pytest.raises(cio.CheckpointError, match="from another run"):
        places.manager().sync()
    assert places.in_mirror() == {1: 101}


def test_a_run_restored_by_hand_goes_on_and_keeps_what_was_there(places):
    save(places.manager(2), 1, 2, 3)
    places.wipe()
    manager = places.manager(2)
    manager.checkpoint.restore(tf.train.latest_checkpoint(places.mirror))
    save(manager, 4, 5, 6)
    assert [*places.in_mirror()] == [2, 3, 5, 6]
    places.wipe()
    flip(data_files(f"{places.mirror}/ckpt-6")[0])
    assert value(places.resumed(2)) == 5


def test_starting_afresh_takes_the_mirror_over(places):
    save(places.manager(1, keep_best=1), 5, 6, losses={5: 0.1, 6: 0.2})
    places.wipe()
    manager = places.manager(1, keep_best=1)
    manager._manager.start_afresh()
    save(manager, 1, 2, losses={1: 0.8, 2: 0.9})
    assert [*places.in_mirror()] == [1, 2]
    assert manager.best_checkpoint == f"{places.local}/ckpt-1"


def test_a_folder_that_is_emptied_during_a_run_goes_on(places):
    manager = places.manager(2)
    save(manager, 1, 2, 3)
    places.wipe()
    save(manager, 4)
    assert [*places.in_mirror()] == [3, 4]


def test_a_mirror_that_lost_files_gets_them_again(places):
    manager = places.manager()
    save(manager, 1, 2)
    os.unlink(data_files(f"{places.mirror}/ckpt-2")[0])
    manager.sync()
    assert places.in_mirror() == {1: 1, 2: 2}
    os.unlink(places.mirror / "checkpoint")
    manager.sync()
    assert tf.train.latest_checkpoint(places.mirror) == f"{places.mirror}/ckpt-2"
    shutil.rmtree(places.mirror)
    places.mirror.mkdir()
    manager.sync()
    assert places.in_mirror() == {2: 2}


def test_managers_of_two_names_share_both_places(places):
    first, second = (places.manager(1, checkpoint_name=name) for name in ("a", "sub/b"))
    save(first, 1, 2)
    save(second, 7, 8)
    places.wipe()
    assert [value(places.resumed(checkpoint_name=name)) for name in ("a", "sub/b")] == [2, 8]
    assert not (places.mirror / "a-1.index").exists()
