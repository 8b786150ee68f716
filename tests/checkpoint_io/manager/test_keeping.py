"""No default loses a checkpoint: mistakes, damage, kills and second writers."""

import collections
import errno
import os
import shutil
from unittest import mock

import numpy as np
import pytest

import checkpoint_io as cio
import sharding_policies as sp
from checkpoint_io.manager.folder import Folder
from checkpoint_io.storage.local.store import LocalStorage
from tests.support.files import data_files, flip, on_disk, rot


def manager_of(folder, max_to_keep=1, **settings):
    return cio.TreeManager(folder, max_to_keep, durable=False, **settings)


def save(manager, *steps, loss=None, value=None):
    for step in steps:
        tree = {"w": np.full(50, step if value is None else value)}
        manager.save(step, tree, None if loss is None else {"loss": loss})
        manager.sync()


def value(manager, step=None):
    return manager.restore(step=step)["w"][0]


def indexes(folder):
    return sorted(path.stem for path in folder.glob("*.index"))


@pytest.mark.parametrize(("metric", "best"), [("val_accuracy", 2), ("mae", 1)])
def test_the_mode_follows_the_metrics_name(tmp_path, metric, best):
    manager = manager_of(tmp_path, keep_best=1, metric=metric)
    for step, score in enumerate([0.1, 0.9, 0.8], start=1):
        manager.save(step, {"w": 0}, {metric: score})
    assert (manager.best_step, manager.steps) == (best, [best, 3])


def test_a_smoke_tests_score_does_not_cost_the_run_its_best(tmp_path, caplog):
    trained = manager_of(tmp_path, keep_best=1)
    save(trained, 10, loss=0.5)
    save(trained, 20, loss=0.9)
    save(manager_of(tmp_path, keep_best=1), 1, loss=0.1)
    assert value(manager_of(tmp_path)) == 1 and "earlier run reached ckpt-20" in caplog.text
    resumed = manager_of(tmp_path, keep_best=1)
    assert value(resumed, 20) == 20
    save(resumed, 30, loss=0.8)
    assert resumed.steps == [10, 1, 30]


def test_a_run_after_a_smoke_test_gets_its_best_into_the_mirror(tmp_path):
    local, settings = tmp_path / "local", {"mirror": tmp_path / "mirror", "keep_best": 1}
    save(manager_of(local, 3, **settings), 1, 2, 3, loss=5, value=0)
    real = manager_of(local, 3, **settings)
    for step in range(1, 6):
        save(real, step, loss=0.1 if step == 2 else 1)
    shutil.rmtree(local)
    wiped = manager_of(local, 3, **settings)
    assert (value(wiped), wiped.best_step, value(wiped, 2)) == (5, 2, 2)
    assert cio.load(tmp_path / "mirror" / "ckpt-2")["w"][0] == 0


def test_an_unknown_direction_is_refused_only_where_it_is_needed(tmp_path):
    with pytest.raises(ValueError, match="which way 'bleu' improves"):
        manager_of(tmp_path, keep_best=1, metric="bleu")
    manager = manager_of(tmp_path, 3, metric="bleu")
    manager.save(1, {"w": 0}, {"bleu": 1})
    with pytest.raises(ValueError, match="which way"):
        assert manager.best_step
    manager_of(tmp_path, 3, metric="bleu", mode="max").save(2, {"w": 0}, {"bleu": 2})
    assert manager_of(tmp_path, metric="bleu").best_step == 2


@pytest.mark.parametrize(
    "bad",
    [
        {"metric": None},
        {"keep_checkpoint_every_n_hours": "2"},
        {"keep_checkpoint_every_n_hours": -1},
        {"keep_every": 2.5},
    ],
    ids=str,
)
def test_senseless_arguments_are_refused_at_once(tmp_path, bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        manager_of(tmp_path, **bad)


def test_later_steps_stay_until_the_run_has_passed_them(tmp_path):
    save(manager_of(tmp_path, 2), 90, 100)
    manager = manager_of(tmp_path, 2)
    save(manager, 1, 2, 3)
    assert on_disk(tmp_path) == [2, 3, 90, 100]
    save(manager, 95)
    assert on_disk(tmp_path) == [3, 95, 100]


@pytest.mark.parametrize("has_links", [True, False])
def test_a_worse_save_sets_the_best_aside_in_both_places(tmp_path, has_links):
    local, mirror = tmp_path / "local", tmp_path / "mirror"
    manager = manager_of(local, keep_best=1, mirror=mirror)
    with mock.patch("os.link", os.link if has_links else mock.Mock(side_effect=OSError("none"))):
        save(manager, 1, loss=0.1)
        save(manager, 1, loss=0.9, value=7)
    for folder in (local, mirror):
        restarted = manager_of(folder, keep_best=1)
        assert (value(restarted), value(restarted, restarted.best_step)) == (7, 1)
    save(manager, 2, loss=0.05)
    assert indexes(local) == indexes(mirror) == ["ckpt-2"]


@pytest.mark.parametrize(("again", "kept"), [(1, "ckpt-1"), (7, "ckpt-1.save1")])
def test_a_score_stays_with_its_values_when_a_step_is_saved_again(tmp_path, again, kept):
    manager = manager_of(tmp_path, keep_best=1)
    save(manager, 1, loss=0.1)
    save(manager, 1, value=again)
    save(manager, 2, 3, loss=0.5)
    assert (indexes(tmp_path), value(manager, manager.best_step)) == ([kept, "ckpt-3"], 1)


@pytest.mark.parametrize("harm", ["short", "missing", "index", "found", "unreadable"])
def test_a_damaged_best_displaces_no_other_after_a_restart(tmp_path, harm, monkeypatch):
    save(manager_of(tmp_path, keep_best=1, policy=sp.BalancedPolicy(2)), 1, loss=0.1)
    path, read = data_files(f"{tmp_path}/ckpt-1")[1], LocalStorage.read_into

    def failing(storage, file, *rest):
        if file == path:
            raise OSError(errno.EIO, "injected")
        read(storage, file, *rest)

    {
        "short": lambda: os.truncate(path, 9),
        "missing": lambda: os.unlink(path),
        "index": lambda: os.truncate(tmp_path / "ckpt-1.index", 9),
        "found": lambda: (rot(path, 0), cio.verify(tmp_path)),
        "unreadable": lambda: monkeypatch.setattr(LocalStorage, "read_into", failing),
    }[harm]()
    manager = manager_of(tmp_path, keep_best=1)
    assert (manager.steps, manager.best_step) == ([], None)
    save(manager, 2, loss=0.2)
    save(manager, 3, 4, loss=0.5)
    assert (manager.steps, manager_of(tmp_path).best_step) == ([2, 4], 2)


def test_a_repaired_checkpoint_counts_again_once_it_is_restored(tmp_path):
    save(manager_of(tmp_path, 2), 1, 2)
    for restored, steps in ((1, [1]), (2, [1, 2])):
        flip(data_files(f"{tmp_path}/ckpt-2")[0])
        assert (value(manager_of(tmp_path)), manager_of(tmp_path).steps) == (restored, steps)


@pytest.mark.parametrize("bad", ["ckpt-2.data", "ckpt-2.index", "ckpt-1.index", "checkpoint"])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_an_unreadable_file_leads_to_another_copy(tmp_path, bad, is_mirrored):
    local, mirror = tmp_path / "local", tmp_path / "mirror" if is_mirrored else None
    save(manager_of(local, 2, mirror=mirror), 1, 2)
    read = LocalStorage.read_into

    def failing(storage, file, *rest):
        if file.startswith(f"{local}/{bad}"):
            raise OSError(errno.EIO, "injected")
        read(storage, file, *rest)

    with mock.patch.multiple(LocalStorage, read_into=failing, is_uncached=lambda *_: False):
        manager = manager_of(local, 2, mirror=mirror)
        assert value(manager) == (1 if "ckpt-2" in bad and not is_mirrored else 2)
        save(manager, 3)


@pytest.mark.parametrize("before", [(), (1, 2)])
@pytest.mark.parametrize("step", ["update", "delete_expired"])
def test_the_next_save_finishes_what_a_kill_interrupted(tmp_path, before, step):
    save(manager_of(tmp_path), *before)
    with mock.patch.object(Folder, step, side_effect=SystemExit), pytest.raises(SystemExit):
        save(manager_of(tmp_path), 3)
    save(manager_of(tmp_path), 4)
    assert sorted(os.listdir(tmp_path)) == [
        "checkpoint",
        "ckpt-4.data-00000-of-00001",
        "ckpt-4.index",
    ]


def test_a_backup_that_is_copied_back_stays(tmp_path):
    manager = manager_of(run := tmp_path / "run")
    save(manager, 1)
    shutil.copytree(run, tmp_path / "backup")
    save(manager, 2)
    for path in tmp_path.glob("backup/ckpt-1.*"):
        shutil.copy2(path, run)
    save(manager, 3, 4)
    assert on_disk(run) == [1, 4]


def test_a_deletion_spares_a_later_save_under_the_same_name(tmp_path):
    save(manager_of(tmp_path), 1)
    delete = LocalStorage.delete

    def overtaken(*arguments):
        with mock.patch.object(LocalStorage, "delete", delete):
            save(manager_of(tmp_path), 1, value=7)
        delete(*arguments)

    with mock.patch.object(LocalStorage, "delete", overtaken):
        save(manager_of(tmp_path), 2)
    assert value(manager_of(tmp_path)) == 7


@pytest.mark.parametrize("folder", ["intact", "stale"])
def test_a_run_that_has_not_restored_replaces_nothing_in_the_mirror(tmp_path, folder):
    local, mirror = tmp_path / "local", tmp_path / "mirror"
    trained = manager_of(local, mirror=mirror)
    save(trained, 1)
    shutil.copytree(local, tmp_path / "stale")
    save(trained, 2)
    with pytest.raises(cio.CheckpointError, match=r"another run|further on"):
        save(
            manager_of(local if folder == "intact" else tmp_path / folder, mirror=mirror),
            2,
            value=0,
        )
    assert cio.load(mirror)["w"][0] == 2


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("file", ["index", "data-00001-of-00002"])
def test_sync_sends_the_mirrors_short_best_and_newest_again(tmp_path, step, file):
    settings = {"keep_best": 1, "mirror": tmp_path / "mirror", "policy": sp.BalancedPolicy(2)}
    save(manager_of(tmp_path / "local", **settings), 1, 2, loss=1)
    os.truncate(tmp_path / f"mirror/ckpt-{step}.{file}", 5)
    manager_of(tmp_path / "local", **settings).sync()
    assert cio.verify(tmp_path / f"mirror/ckpt-{step}")


@pytest.mark.parametrize("found_by", ["copy", "verify"])
def test_damage_in_a_shared_file_of_the_mirror_is_mended_in_the_best_too(tmp_path, found_by):
    mirror, policy = tmp_path / "mirror", sp.GroupByPolicy(["frozen"])
    manager = manager_of(
        tmp_path / "local", keep_best=1, mirror=mirror, incremental=True, policy=policy
    )
    for step in (1, 2, 3):
        if step == 3:
            shared = max(data_files(f"{mirror}/ckpt-2"), key=os.path.getsize)
            flip(shared)
            os.utime(shared, (4e9, 4e9))  # Newer than its index, so a copy checks all of it.
            assert found_by == "copy" or not cio.verify(mirror)
        manager.save(step, {"frozen": np.arange(20_000.0), "w": step}, {"loss": step})
        manager.sync()
    assert cio.verify(mirror / "ckpt-1") and cio.verify(mirror / "ckpt-3")


def test_a_wiped_folder_leads_to_the_runs_best(tmp_path):
    local, mirror = tmp_path / "local", tmp_path / "mirror"
    save(manager_of(local, keep_best=1, mirror=mirror), 1, 2, loss=0.1)
    shutil.rmtree(local)
    manager = manager_of(local, keep_best=1, mirror=mirror)
    manager.restore()
    save(manager, 3, loss=0.7)
    assert value(manager_of(local), manager_of(local).best_step) == 1
    shutil.rmtree(mirror)
    with pytest.raises(cio.CheckpointError, match="only its mirror has"):
        assert manager_of(local).best_step


def test_a_restore_refuses_a_branch_that_is_behind_in_every_way(tmp_path):
    local, mirror = tmp_path / "local", tmp_path / "mirror"
    save(manager_of(local, mirror=mirror), 1)
    other = manager_of(tmp_path / "other", mirror=mirror)
    other.restore()
    save(other, 2)
    save(manager_of(local), 2, 3, 4)
    with pytest.raises(cio.CheckpointError, match="different runs"):
        manager_of(local, mirror=mirror).restore()


@pytest.mark.parametrize("file", ["latest.weights.h5", "chief/checkpoint"])
def test_a_folder_of_keras_backups_is_refused_unless_it_has_ours(tmp_path, file):
    save(manager_of(tmp_path / "both"), 1)
    for folder in ("both", "theirs"):
        (tmp_path / folder / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / folder / file).touch()
    assert manager_of(tmp_path / "both").steps == [1]
    with pytest.raises(cio.CheckpointError, match="BackupAndRestore"):
        manager_of(tmp_path / "theirs")


def test_a_subfolder_named_checkpoint_is_no_state_file(tmp_path):
    cio.save(tmp_path / "ckpt-1", {"w": np.ones(1)})
    (tmp_path / "checkpoint").mkdir()
    assert cio.load(tmp_path)["w"][0] == value(manager_of(tmp_path)) == 1
    with pytest.raises(cio.CheckpointError, match="is a folder"):
        save(manager_of(tmp_path), 2)
    assert on_disk(tmp_path) == [1]


def test_the_reads_do_not_grow_with_the_checkpoints_kept(tmp_path):
    reads, read = collections.Counter(), LocalStorage.read_into
    for kept in (10, 40):
        save(manager_of(tmp_path / str(kept), kept), *range(kept))

        def counting(*arguments, kept=kept):
            reads[kept] += 1
            read(*arguments)

        with mock.patch.multiple(LocalStorage, read_into=counting, is_uncached=lambda *_: False):
            manager = manager_of(tmp_path / str(kept), kept)
            manager.restore()
            save(manager, kept)
    assert reads[10] == reads[40]
