import os
import shutil
import time

import pytest
import tensorflow as tf

import checkpoint_io as cio
import sharding_policies as sp
from checkpoint_io.storage.local.store import LocalStorage
from tests.support import data_files, flip


def manager_of(folder, max_to_keep=3, kind=cio.CheckpointManager, **settings):
    return kind(cio.Checkpoint(v=tf.Variable(0)), folder, max_to_keep, **settings)


def save(manager, *values, losses=()):
    for value, loss in zip(values, losses or [None] * len(values), strict=True):
        manager.checkpoint.v.assign(value)
        manager.save(**({} if loss is None else {"metrics": {"loss": loss}}))
    manager.sync()


def on_disk(folder):
    """The numbers of the checkpoints that have any file."""
    return sorted(
        {int(name.split(".")[0][5:]) for name in os.listdir(folder) if name[:5] == "ckpt-"}
    )


def resumed(folder, **settings):
    manager = manager_of(folder, **settings)
    manager.restore_or_initialize()
    return manager


@pytest.mark.parametrize("enable_async", [False, True])
def test_it_is_a_drop_in_with_options(tmp_path, enable_async):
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


def test_it_takes_over_a_stock_folder_even_a_moved_one(tmp_path):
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
    assert on_disk(tmp_path) == [2, 4, 5, 8, 10, 11]
    assert manager.best_checkpoint == str(tmp_path / "ckpt-2")
    assert manager_of(tmp_path, mode="max").best_checkpoint == str(tmp_path / "ckpt-10")
    with pytest.raises(ValueError, match=r"'loss'.*\['accuracy'\]"):
        manager.save(metrics={"accuracy": 1})


def test_keeping_one_every_n_hours(tmp_path, monkeypatch):
    start = time.time()
    for step in range(1, 9):
        monkeypatch.setattr(time, "time", lambda step=step: start + step * 1500)
        save(resumed(tmp_path, max_to_keep=1, keep_checkpoint_every_n_hours=1), step)
    assert on_disk(tmp_path) == [4, 7, 8]


def test_intervals_numbers_and_init_fn(tmp_path):
    step, calls = tf.Variable(0), []
    manager = manager_of(
        tmp_path, None, step_counter=step, checkpoint_interval=3, init_fn=lambda: calls.append(1)
    )
    manager.restore_or_initialize()
    for _ in range(8):
        manager.save(step.assign_add(1))
    manager.save(step, check_interval=False)
    assert (on_disk(tmp_path), calls) == ([1, 4, 7, 8], [1])


def test_it_deletes_only_its_own_and_only_after_the_commit(tmp_path, monkeypatch):
    manager = manager_of(tmp_path, 1)
    save(manager, 1)
    for path in tmp_path.glob("ckpt-1.*"):
        shutil.copy(path, str(path).replace("ckpt-1.", "ckpt-100."))
    cio.save(tmp_path / "ckpt-50", {"a": 1})
    with monkeypatch.context() as patch:
        patch.setattr(LocalStorage, "window_bytes", None)
        with pytest.raises(TypeError):
            save(manager, 2)
    assert on_disk(tmp_path) == [1, 50, 100]
    save(resumed(tmp_path, max_to_keep=1), 2, 3)
    assert on_disk(tmp_path) == [3, 50, 100]


def test_a_checkpoint_that_a_kill_left_unlisted_is_retired(tmp_path):
    manager = manager_of(tmp_path, 1)
    save(manager, 1)
    state = (tmp_path / "checkpoint").read_bytes()
    manager_of(tmp_path, None).save(77)
    (tmp_path / "checkpoint").write_bytes(state)
    save(resumed(tmp_path, max_to_keep=1), 2)
    assert on_disk(tmp_path) == [2]


@pytest.mark.parametrize("state", ["kept", "lost", "garbled"])
@pytest.mark.parametrize("writer", [cio.CheckpointManager, tf.train.CheckpointManager])
def test_it_falls_back_loudly_to_the_newest_whole_checkpoint(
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
def test_with_no_whole_checkpoint_it_does_not_start_afresh(tmp_path, remove):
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


def test_relative_paths_graph_mode_and_gfile(tmp_path, monkeypatch):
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
    with tf.Graph().as_default(), tf.compat.v1.Session().as_default() as session:
        manager = manager_of("graph", 1)
        session.run(manager.checkpoint.v.initializer)
        assert [manager.save() for _ in range(2)] == ["graph/ckpt-1", "graph/ckpt-2"]
    assert on_disk("graph") == [2]
