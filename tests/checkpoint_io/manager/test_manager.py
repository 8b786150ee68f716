import errno
import functools
import os
import pathlib
import shutil
import time
from unittest import mock

import pytest
import tensorflow as tf

import checkpoint_io as cio
import sharding_policies as sp
from checkpoint_io.storage.local.files import LocalFile
from tests.support.files import VALUE, data_files, flip, on_disk


def manager_of(folder, max_to_keep=3, kind=cio.CheckpointManager, **settings):
    return kind(cio.Checkpoint(v=tf.Variable(0)), folder, max_to_keep, **settings)


def save(manager, *values, losses=()):
    for value, loss in zip(values, losses or [None] * len(values), strict=True):
        manager.checkpoint.v.assign(value)
        manager.save(**({} if loss is None else {"metrics": {"loss": loss}}))
    manager.sync()


def resumed(folder, **settings):
    manager = manager_of(folder, **settings)
    manager.restore_or_initialize()
    return manager


@pytest.mark.parametrize("enable_async", [False, True])
def test_the_manager_is_a_drop_in_for_the_stock_one(tmp_path, enable_async):
    options = cio.CheckpointOptions(policy=sp.MaxShardSizePolicy(8), enable_async=enable_async)
    stock_checkpoint = tf.train.Checkpoint(v=tf.Variable(0))
    manager = cio.CheckpointManager(stock_checkpoint, tmp_path, 2, options=options)
    assert isinstance(manager, tf.train.CheckpointManager)
    assert (manager.restore_or_initialize(), manager.latest_checkpoint) == (None, None)
    save(manager, 1, 2, 3)
    assert int(stock_checkpoint.save_counter) == 3
    assert manager.checkpoints == [str(tmp_path / f"ckpt-{n}") for n in on_disk(tmp_path)]
    assert (
        tf.train.latest_checkpoint(tmp_path)
        == manager.latest_checkpoint
        == str(tmp_path / "ckpt-3")
    )
    assert cio.open_checkpoint(manager.latest_checkpoint).plan.policy == options.policy.description
    stock = manager_of(tmp_path, 2, tf.train.CheckpointManager)
    stock.restore_or_initialize()
    save(stock, 4)
    assert on_disk(tmp_path) == [3, 4]


def test_a_moved_stock_folder_is_taken_over(tmp_path):
    stock = tf.train.CheckpointManager(tf.train.Checkpoint(v=tf.Variable(0)), tmp_path / "old", 3)
    save(stock, 1, 2, 3)
    state = tmp_path / "old" / "checkpoint"
    state.write_text(state.read_text().replace('"ckpt', f'"{tmp_path}/old/ckpt'))
    shutil.copytree(tmp_path / "old", tmp_path / "new")
    manager = resumed(tmp_path / "new")
    assert int(manager.checkpoint.v) == 3
    save(manager, 4)
    assert (on_disk(tmp_path / "new"), on_disk(tmp_path / "old")) == ([2, 3, 4], [1, 2, 3])


@pytest.mark.parametrize("lose_state", [False, True])
def test_latest_best_and_every_kth_together_across_restarts(tmp_path, lose_state):
    losses = [5, 1, 9, float("nan"), 2, 8, 7, 6, 2, 9, 9]
    for step, loss in enumerate(losses, start=1):
        manager = resumed(tmp_path, max_to_keep=2, keep_best=2, keep_every=4)
        save(manager, step, losses=[loss])
        if lose_state:
            (tmp_path / "checkpoint").unlink()
    assert on_disk(tmp_path) == ([*range(1, 12)] if lose_state else [2, 4, 5, 8, 10, 11])
    assert manager.best_checkpoint == str(tmp_path / "ckpt-2")
    best = manager_of(tmp_path, mode="max").best_checkpoint
    assert best == str(tmp_path / ("ckpt-3" if lose_state else "ckpt-10"))
    with pytest.raises(ValueError, match=r"'loss'.*\['accuracy'\]"):
        manager.save(metrics={"accuracy": 1})


def test_keeping_one_every_n_hours(tmp_path, monkeypatch):
    start = time.time()
    for step in range(1, 9):
        monkeypatch.setattr(time, "time", lambda step=step: start + step * 1500)
        save(resumed(tmp_path, max_to_keep=1, keep_checkpoint_every_n_hours=1), step)
    assert on_disk(tmp_path) == [4, 7, 8]


def test_a_new_run_calls_init_fn_and_saves_at_its_interval(tmp_path):
    step, calls = tf.Variable(0), []
    manager = manager_of(
        tmp_path, None, step_counter=step, checkpoint_interval=3, init_fn=lambda: calls.append(1)
    )
    manager.restore_or_initialize()
    for _ in range(8):
        manager.save(step.assign_add(1))
    manager.save(step, check_interval=False)
    assert (on_disk(tmp_path), calls) == ([1, 4, 7, 8], [1])


def test_only_listed_checkpoints_are_deleted_and_only_after_a_commit(tmp_path, monkeypatch):
    manager = manager_of(tmp_path, 1)
    save(manager, 1)
    for path in tmp_path.glob("ckpt-1.*"):
        shutil.copy(path, str(path).replace("ckpt-1.", "ckpt-100."))
    cio.save(tmp_path / "ckpt-50", {"a": 1})
    with monkeypatch.context() as patch:
        patch.setattr(LocalFile, "write", mock.Mock(side_effect=OSError(errno.EIO, "injected")))
        with pytest.raises(cio.CheckpointError, match=r"Could not save .*ckpt-2: injected"):
            save(manager, 2)
    assert on_disk(tmp_path) == [1, 50, 100]
    save(resumed(tmp_path, max_to_keep=1), 2, 3)
    assert on_disk(tmp_path) == [3, 50, 100]


def test_a_checkpoint_that_a_kill_left_unlisted_is_kept_and_tried_last(tmp_path):
    manager = manager_of(tmp_path, 1)
    save(manager, 1)
    state = (tmp_path / "checkpoint").read_bytes()
    manager_of(tmp_path, None).save(77)
    (tmp_path / "checkpoint").write_bytes(state)
    assert resumed(tmp_path).latest_checkpoint == str(tmp_path / "ckpt-1")
    save(resumed(tmp_path, max_to_keep=1), 2)
    assert on_disk(tmp_path) == [2, 77]
    os.remove(data_files(str(tmp_path / "ckpt-2"))[0])
    assert resumed(tmp_path).latest_checkpoint == str(tmp_path / "ckpt-77")


@pytest.mark.parametrize("state", ["kept", "lost", "garbled"])
@pytest.mark.parametrize("writer", [cio.CheckpointManager, tf.train.CheckpointManager])
def test_a_restore_warns_and_falls_back_to_the_newest_intact_checkpoint(
    tmp_path, state, writer, warnings_logged
):
    save(manager_of(tmp_path, 4, writer), *range(1, 12))
    flip(data_files(str(tmp_path / "ckpt-11"))[0])
    os.truncate(tmp_path / "ckpt-10.index", 10)
    if state == "lost":
        (tmp_path / "checkpoint").unlink()
    elif state == "garbled":
        (tmp_path / "checkpoint").write_bytes(b"\0\xff")
    manager = manager_of(tmp_path, 2)
    assert manager.restore_or_initialize() == manager.latest_checkpoint == str(tmp_path / "ckpt-9")
    assert int(manager.checkpoint.v) == 9
    assert sum("SKIPPING THE DAMAGED" in text for text in warnings_logged()) == 2
    manager.save(20)
    assert {9, 20} <= set(on_disk(tmp_path))
    assert tf.train.latest_checkpoint(tmp_path) == str(tmp_path / "ckpt-20")


@pytest.mark.parametrize("remove", ["*.data-*", "*.index", "ckpt*"])
def test_a_restore_raises_if_no_checkpoint_is_intact(tmp_path, remove):
    save(manager_of(tmp_path), 1, 2)
    for path in tmp_path.glob(remove):
        path.unlink()
    with pytest.raises(cio.CorruptCheckpointError, match=r"(?s)is whole.*ckpt-2.*ckpt-1"):
        manager_of(tmp_path, init_fn=pytest.fail).restore_or_initialize()


def test_a_mismatch_is_not_taken_for_damage(tmp_path):
    save(manager_of(tmp_path), 1, 2)
    with pytest.raises(cio.MismatchError):
        cio.CheckpointManager(
            cio.Checkpoint(v=tf.Variable([0, 0])), tmp_path, 3
        ).restore_or_initialize()


def test_relative_and_gfile_folders_are_managed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("relative/run", "ram://managed"):
        save(manager_of(folder, 1, keep_best=1), 1, 2, 3, losses=[0, 1, 1])
        manager = resumed(folder)
        assert manager.checkpoints == [f"{folder}/ckpt-1", f"{folder}/ckpt-3"]
        assert (int(manager.checkpoint.v), tf.train.latest_checkpoint(folder)) == (
            3,
            f"{folder}/ckpt-3",
        )
        assert not tf.io.gfile.glob(f"{folder}/ckpt-2*")


def test_saves_in_graph_mode_are_managed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with tf.Graph().as_default(), tf.compat.v1.Session().as_default() as session:
        manager = manager_of("graph", 1)
        session.run(manager.checkpoint.v.initializer)
        assert [manager.save() for _ in range(2)] == ["graph/ckpt-1", "graph/ckpt-2"]
    assert on_disk("graph") == [2]


def test_a_relative_folder_is_unchanged_by_a_chdir(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    manager = manager_of("run", 2)
    save(manager, 1, 2)
    os.mkdir("elsewhere")
    os.chdir("elsewhere")
    save(manager, 3)
    assert manager.restore_or_initialize() == str(tmp_path / "run" / "ckpt-3")
    assert (on_disk("../run"), os.listdir()) == ([2, 3], [])
    os.chdir(tmp_path)
    assert manager.checkpoints == ["run/ckpt-2", "run/ckpt-3"]


def test_the_fallback_follows_the_order_of_saves_through_preserved_ones(tmp_path):
    with mock.patch("time.time", return_value=1e9) as clock:
        manager = manager_of(tmp_path, 1, keep_checkpoint_every_n_hours=1, keep_best=1)
        for number, seconds, loss in [(9, 100, 0), (7, 8000, 1), (8, 12000, 1), (1, 50, 1)]:
            clock.return_value = 1e9 + seconds
            manager.save(number, metrics={"loss": loss})
    for number in (1, 8, 7, 9):
        assert resumed(tmp_path).latest_checkpoint == str(tmp_path / f"ckpt-{number}")
        os.remove(data_files(str(tmp_path / f"ckpt-{number}"))[0])


@pytest.mark.parametrize("restart", [False, True])
def test_what_the_user_takes_off_the_list_is_kept(tmp_path, restart):
    manager = manager_of(tmp_path, 2)
    save(manager, 1, 2)
    lines = (tmp_path / "checkpoint").read_text().splitlines(keepends=True)
    (tmp_path / "checkpoint").write_text("".join([lines[0], lines[2], *lines[4:]]))
    save(resumed(tmp_path, max_to_keep=2) if restart else manager, 3, 4, 5)
    assert on_disk(tmp_path) == [1, 4, 5]


def test_a_plain_save_beside_a_live_manager_does_not_stop_retention(tmp_path):
    manager = manager_of(tmp_path, 2)
    for value in range(4):
        save(manager, value)
        cio.Checkpoint(v=tf.Variable(0)).save(tmp_path / "final")
    assert on_disk(tmp_path) == [3, 4] and cio.verify(tmp_path / "final-1")


def test_an_evaluator_sees_the_folder_as_it_is_now(tmp_path):
    trainer, evaluator = manager_of(tmp_path, 1), manager_of(tmp_path, 1)
    for value in (1, 2):
        save(trainer, value)
        assert evaluator.restore_or_initialize() == trainer.latest_checkpoint
        assert int(evaluator.checkpoint.v) == value


@pytest.mark.parametrize("writer", [cio.CheckpointManager, tf.train.CheckpointManager])
def test_managers_of_two_names_share_a_folder(tmp_path, writer):
    best, last = (manager_of(tmp_path, 1, writer, checkpoint_name=n) for n in ("best", "ckpt"))
    for value in (1, 2):
        save(best, value)
        save(last, 10 * value, 10 * value + 1)
    restored = {n: resumed(tmp_path, checkpoint_name=n) for n in ("best", "ckpt", "new")}
    assert [int(manager.checkpoint.v) for manager in restored.values()] == [2, 21, 21]
    manager_of(tmp_path, 1, checkpoint_name="best").save(3)
    assert (on_disk(tmp_path), int(resumed(tmp_path).checkpoint.v)) == ([4], 21)
    assert (tmp_path / "best-2.index").exists() == (writer is tf.train.CheckpointManager)


def test_the_state_file_is_followed_elsewhere_and_nothing_there_is_deleted(
    tmp_path, warnings_logged
):
    wanted = cio.Checkpoint(v=tf.Variable(4)).save(tmp_path / "pretrained" / "ckpt")
    save(manager_of(tmp_path / "run"), 9)
    tf.compat.v1.train.update_checkpoint_state(
        str(tmp_path / "run"), wanted, [wanted], None, [time.time()], 1.0
    )
    manager = resumed(tmp_path / "run", max_to_keep=1)
    assert (manager.latest_checkpoint, int(manager.checkpoint.v)) == (wanted, 4)
    assert sum("has a different ckpt-1" in text for text in warnings_logged()) == 1
    save(manager, 5, 6)
    assert (on_disk(tmp_path / "pretrained"), on_disk(tmp_path / "run")) == ([1], [1, 3])


class Lenient(tf.train.Checkpoint):
    def restore(self, path):
        return super().restore(path).expect_partial()


class Watched(cio.Checkpoint):
    def _write(self, file_prefix, options=None):
        self.written = super()._write(file_prefix, options)
        return self.written


class OldStyle(tf.compat.v1.train.Checkpoint):
    def restore(self, save_path):
        return super().restore(save_path).expect_partial()


@pytest.mark.parametrize("kind", [tf.compat.v1.train.Checkpoint, OldStyle, Lenient, Watched])
def test_every_class_of_checkpoint_gets_our_saver_and_loader(kind, tmp_path):
    saved = kind(a=tf.Variable(1), b=tf.Variable(2))
    path = cio.CheckpointManager(saved, tmp_path, 1).save()
    assert cio.open_checkpoint(path).plan.policy and getattr(saved, "written", path) == path
    fresh = kind(a=tf.Variable(0), b=tf.Variable(0))
    options = cio.CheckpointOptions(rules=cio.RestoreRules(exclude="b"))
    cio.CheckpointManager(fresh, tmp_path, 1, options=options).restore_or_initialize()
    assert [int(v) for v in (fresh.a, fresh.b, fresh.save_counter)] == [1, 0, 1]
    assert isinstance(fresh, kind)


@pytest.mark.parametrize("name", ["inner/ckpt", pathlib.Path("ckpt"), "a.b [1]"])
def test_names_and_counters_as_the_stock_manager_takes_them(name, tmp_path):
    def outcome(api):
        folder, step = tmp_path / api.__name__, tf.Variable(0.0)
        make = functools.partial(api.CheckpointManager, directory=folder, checkpoint_name=name)
        manager = make(
            api.Checkpoint(s=step), max_to_keep=2, step_counter=step, checkpoint_interval=0.5
        )
        for _ in range(7):
            step.assign_add(0.25)
            manager.save()
        listing = make(None, max_to_keep=2)
        paths = [
            *manager.checkpoints,
            listing.latest_checkpoint,
            tf.train.latest_checkpoint(folder),
        ]
        return [os.path.relpath(path or folder, folder) for path in paths]

    ours, stock = outcome(cio), outcome(tf.train)
    # TensorFlow takes the brackets for a pattern, and so finds no latest checkpoint.
    assert ours == stock and ours[:3] == [f"{name}-3", f"{name}-4", f"{name}-4"]
    assert len([*(tmp_path / "checkpoint_io").rglob("*.index")]) == 2


def test_a_name_outside_the_folder_is_never_deleted(tmp_path, warnings_logged):
    save(manager_of(tmp_path / "run", 1, checkpoint_name=str(tmp_path / "ckpt")), 1, 2)
    assert on_disk(tmp_path) == [1, 2] and "which is outside" in warnings_logged()[0]
    assert int(resumed(tmp_path / "run", checkpoint_name=str(tmp_path / "ckpt")).checkpoint.v) == 2


def test_resharding_keeps_the_step_and_the_metrics(tmp_path):
    save(manager_of(tmp_path / "run"), 1, 2, losses=[0.1, 0.9])
    for old, new in ((1, 5), (2, 6)):
        cio.reshard(tmp_path / f"run/ckpt-{old}", tmp_path / f"ckpt-{new}", sp.BalancedPolicy(2))
    assert manager_of(tmp_path).best_checkpoint == str(tmp_path / "ckpt-5")


def test_the_array_functions_take_every_path_that_the_commands_do(tmp_path):
    save(manager_of(tmp_path), 1, 2)
    ends = ["", "checkpoint", "ckpt-2.index", "ckpt-2.data-00000-of-00001"]
    for path in [*(tmp_path / end for end in ends), f'"{tmp_path}"']:
        assert cio.load(path)["v" + VALUE] == cio.open_checkpoint(path).read("v" + VALUE) == 2
        assert cio.verify(path)


def test_a_folder_of_the_first_release_goes_on(tmp_path):
    """It has keep_best=1, keep_checkpoint_every_n_hours=1, and the losses 5, 1, 4, 3 and 2."""
    folder = shutil.copytree(pathlib.Path(__file__).with_name("format1"), tmp_path / "run")
    assert on_disk(folder) == [2, 3, 5]
    manager = resumed(folder, max_to_keep=1, keep_best=1)
    assert (int(manager.checkpoint.v), manager.best_checkpoint) == (5, str(folder / "ckpt-2"))
    save(manager, 6, losses=[9])
    assert on_disk(folder) == [2, 3, 6]
