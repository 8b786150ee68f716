import collections
import os
import shutil

import numpy as np
import pytest
import tensorflow as tf

import checkpoint_io as cio
import sharding_policies as sp
from tests.support.files import data_files, flip

Adam = collections.namedtuple("Adam", "count mean")


def state(step):
    weights = [np.full(3, step, "f"), np.full((2, 2), -step, "f")]
    return {"weights": weights, "opt": (Adam(step, np.full(3, step / 2)), None), "note": "é" * step}


def assert_at(tree, step):
    np.testing.assert_equal(tree, state(step))
    assert type(tree["opt"][0]) is Adam


def test_retention_holds_across_a_restart(store):
    def manager(enable_async=False):
        return cio.TreeManager(
            store.folder,
            2,
            keep_best=1,
            metric="accuracy",
            mode="max",
            keep_every=4,
            enable_async=enable_async,
            storage_options=store.options,
        )

    first = manager()
    assert (first.steps, first.best_step, first.restore(state(0))) == ([], None, None)
    for step in (1, 2, 4):
        first.save(step, state(step), {"accuracy": np.float32(step == 2)})
    second = manager(enable_async=True)
    for step in (5, 6, 7):
        prefix = second.save(np.int32(step), state(step), {"accuracy": 0.5})
    second.sync()
    assert (second.steps, second.best_step) == ([2, 4, 6, 7], 2)
    assert prefix == f"{store.folder}/ckpt-7"
    assert_at(manager().restore(state(0)), 7)
    assert_at(second.restore(state(0), second.best_step), 2)
    assert second.restore(step=4)["opt/0/count"] == 4
    with pytest.raises(cio.CheckpointError, match="no checkpoint of step 5"):
        second.restore(state(0), 5)


def test_a_lost_folder_resumes_from_its_mirror(tmp_path, moto_store):
    def manager():
        where = {"mirror": moto_store.folder, "storage_options": moto_store.options}
        return cio.TreeManager(tmp_path / "run", 1, keep_best=1, **where)

    first = manager()
    for step in (1, 2):
        first.save(step, state(step), {"loss": step})
    first.sync()
    shutil.rmtree(tmp_path / "run")
    second = manager()
    assert_at(second.restore(state(0)), 2)
    assert_at(second.restore(state(0), second.best_step), 1)
    second.save(3, state(3), {"loss": 3})
    second.sync()
    assert cio.TreeManager(moto_store.folder, 1, storage_options=moto_store.options).steps == [1, 3]


def test_step_zero_is_a_step(tmp_path):
    manager = cio.TreeManager(tmp_path, None)
    manager.save(0, state(0), {"loss": 0})
    manager.save(1, state(1), {"loss": 1})
    assert (manager.steps, manager.best_step) == ([0, 1], 0)
    assert_at(manager.restore(state(9), 0), 0)


def test_damage_falls_back_but_a_misfit_does_not(tmp_path, warnings_logged):
    manager = cio.TreeManager(tmp_path, 3)
    older, newer = (manager.save(step, state(step)) for step in (1, 2))
    with pytest.raises(cio.MismatchError, match="ckpt-2"):
        manager.restore({**state(0), "more": 0})
    rules = cio.RestoreRules(skip_mismatch=True)
    assert manager.restore({"opt": [Adam(0, np.ones(9))]}, rules=rules)["opt"][0].count == 2
    flip(data_files(newer)[0])
    assert_at(manager.restore(state(0)), 1)
    assert manager.steps == [1]
    assert any("SKIPPING" in warning for warning in warnings_logged())
    with pytest.raises(cio.CorruptCheckpointError):
        manager.restore(state(0), 2)
    flip(data_files(older)[0])
    with pytest.raises(cio.CorruptCheckpointError, match="is whole"):
        manager.restore(state(0))


def test_incremental_saves_reuse_what_is_frozen(tmp_path):
    manager = cio.TreeManager(tmp_path, 1, incremental=True, policy=sp.MaxShardSizePolicy("4MiB"))
    frozen = np.arange(1 << 21, dtype="f")
    for step in (1, 2, 3):
        prefix = manager.save(step, (frozen, state(step)))
    shards = cio.open_checkpoint(prefix).plan.shards
    assert sum(shard.nbytes for shard in shards if shard.reused) >= frozen.nbytes
    restored = manager.restore((frozen * 0, state(0)))
    np.testing.assert_equal(restored, (frozen, state(3)))


def test_the_folder_stays_put_and_failures_are_heard(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("no room")

    monkeypatch.chdir(tmp_path)
    manager = cio.TreeManager("run", 1)
    os.mkdir("elsewhere")
    monkeypatch.chdir("elsewhere")
    manager.save(1, state(1))
    assert_at(manager.restore(state(0), 1), 1)
    failing = cio.TreeManager(tmp_path / "run", 1, enable_async=True, progress=fail)
    failing.save(2, state(2))
    with pytest.raises(cio.CheckpointError, match="no room"):
        failing.sync()
    assert (failing.steps, os.listdir()) == ([1], [])


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({"max_to_keep": 0}, (), "max_to_keep"),
        ({"mode": "best"}, (), "mode"),
        ({"cluster_timeout": 0}, (), "cluster_timeout"),
        ({"policy": "1GB"}, (), "policy"),
        ({}, ({"a": 1}, 1), "step must be a whole number"),
        ({}, (1.5, {"a": 1}), "step must be a whole number"),
        ({}, (1, None), "no tree"),
        ({}, (1, {"a": 1}, {"loss": np.ones(2)}), "The metric 'loss' must be one number"),
        ({"keep_best": 1}, (1, {"a": 1}, {"accuracy": 1}), "kept by 'loss'"),
    ],
)
def test_bad_arguments(settings, arguments, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        cio.TreeManager(tmp_path, **{"max_to_keep": 1, **settings}).save(*arguments)
    assert not os.listdir(tmp_path)


def test_every_command_takes_the_folder(run):
    manager = cio.TreeManager("run", 3, keep_best=1)
    for step in (1, 2, 3):
        manager.save(step, state(step), {"loss": abs(step - 2)})
    assert tf.train.load_variable("run", "opt/0/count") == 3
    assert "best" in run("list", "run")
    assert "mean" in run("inspect", "run")
    run("verify", "run", "--all", "--finite")
    run("plan", "run", "--num-shards=2")
    assert "weights/0" in run("diff", "run/ckpt-1", "run", code=1)
    run("average", "run", "mean", "--last=3")
    np.testing.assert_equal(cio.load("mean", state(0))["weights"], state(2)["weights"])
    run("reshard", "run", "cut", "--num-shards=2")
    assert_at(cio.load("cut", state(0)), 3)
    for name in ("state.npz", "state.safetensors"):
        run("convert", "run", name, "--exclude=note")
        run("convert", name, "back", "--overwrite")
        np.testing.assert_equal(cio.load("back", {"opt": state(0)["opt"]})["opt"], state(3)["opt"])


def test_a_number_in_place_of_metrics_or_a_tree(tmp_path):
    manager = cio.TreeManager(tmp_path, 1)
    for loss in (0.5, 0.0, np.ones(2)):
        with pytest.raises(TypeError, match="metrics must map names to numbers"):
            manager.save(1, state(1), loss)
    with pytest.raises(TypeError, match=r"restore\(step=1\)"):
        manager.restore(1)
    assert manager.steps == []


def test_a_tilde_is_the_home_folder_unless_a_run_is_in_a_folder_of_that_name(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    cio.TreeManager("./~/earlier", 1).save(1, {"a": 1})
    manager = cio.TreeManager("~/run", 1, mirror="~/safe")
    assert manager.save(2, {"a": 2}) == str(tmp_path / "home/run/ckpt-2")
    manager.sync()
    cio.save("~/plain", {"a": 3})
    assert [cio.load(f"~/{name}")["a"] for name in ("earlier", "safe", "plain")] == [1, 2, 3]
    assert (cio.TreeManager("~/earlier", 1).steps, os.listdir("~")) == ([1], ["earlier"])
