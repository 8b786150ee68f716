"""The commands that work on a whole run."""

import json
import math
import os
import sys

import keras
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

import checkpoint_io as cio
import sharding_policies as sp
from checkpoint_io.cli.main import main
from tests.support.files import VALUE, data_files, flip
from tests.support.processes import run_python


@pytest.fixture
def command(capsys):
    def command(*arguments, code=0):
        assert main([str(each) for each in arguments]) == code
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in arguments else out + err

    return command


def objects():
    mask = tf.Variable([0, -math.inf])
    return {"w": tf.Variable([0.0, 0.0]), "count": tf.Variable(0), "mask": mask}


def train(folder, losses=(5, 1, 4, 3, 2, 6), ruined=math.inf, **rules):
    checkpoint = cio.Checkpoint(**objects())
    manager = cio.CheckpointManager(checkpoint, str(folder), **{"max_to_keep": None, **rules})
    for step, loss in enumerate(losses, start=1):
        checkpoint.w.assign([step, math.nan if step >= ruined else 0])
        checkpoint.count.assign(step)
        manager.save(step, metrics={"loss": loss})


def test_list_says_why_each_is_kept(tmp_path, command):
    train(tmp_path, max_to_keep=2, keep_best=1, metric="loss", keep_every=3)
    cio.save(tmp_path / "ckpt-0", {"a": 1})
    report = command("list", tmp_path, "--json")
    assert [(c["step"], c["kept"], c["latest"], c["best"]) for c in report["checkpoints"]] == [
        (0, ["unlisted"], False, False),
        (2, ["best"], False, True),
        (3, ["keep_every"], False, False),
        (5, ["recent"], False, False),
        (6, ["recent", "keep_every"], True, False),
    ]
    assert report["checkpoints"][-1]["bytes"] == cio.verify(tmp_path).nbytes
    assert "loss=1 " in command("list", tmp_path, "--plot", tmp_path / "loss.svg")
    assert "best: ckpt-2" in (tmp_path / "loss.svg").read_text()
    (tmp_path / "ckpt-3.index").write_bytes(b"odd")
    assert "unreadable" in command("list", tmp_path, code=1)
    assert "one checkpoint" in command("list", tmp_path / "ckpt-2", code=2)
    assert "no numbered checkpoints" in command("list", tmp_path / "typo", code=2)


def test_a_command_takes_the_best_or_a_step(tmp_path, command):
    train(tmp_path, (5, 1, 4))
    assert command("inspect", tmp_path, "--best", "--json")["prefix"].endswith("ckpt-2")
    command("reshard", tmp_path, tmp_path / "first", "--step=1")
    assert cio.load(tmp_path / "first")["count" + VALUE] == 1
    assert "no checkpoint of step 9" in command("verify", tmp_path, "--step=9", code=2)


def test_a_stock_managers_folder_with_no_tensorflow(tmp_path, command):
    checkpoint = tf.train.Checkpoint(**objects())
    manager = tf.train.CheckpointManager(checkpoint, tmp_path, 3, checkpoint_name="model")
    for step in range(8, 12):
        checkpoint.w.assign([step, 0])
        manager.save(step)
    script = """
        import sys
        from checkpoint_io.cli.main import main
        run = sys.argv[1]
        average = ["average", run, run + "/a", "--last=2"]
        for words in ["list", run], ["verify", run, "--all"], average:
            assert main(words) == 0
        assert "tensorflow" not in sys.modules
    """
    lines = run_python(script, str(tmp_path)).stdout.splitlines()
    assert [line.split()[0] for line in lines[1:4]] == ["model-9", "model-10", "model-11"]
    assert cio.load(tmp_path / "a")["w" + VALUE].tolist() == [10.5, 0]
    assert "nothing to plot" in command("list", tmp_path, "--plot", tmp_path / "a.png", code=2)


def test_a_run_in_an_object_store(moto_store, command):
    url, options = moto_store.folder + "/run", moto_store.options
    train(url, (2, 1, 3), options=cio.CheckpointOptions(storage_options=options))
    access = "--storage-options", json.dumps(options), "--json"
    assert [c["best"] for c in command("list", url, *access)["checkpoints"]] == [False, True, False]
    command("average", url, url + "/mean", "--best=2", *access)
    assert cio.load(url + "/mean", storage_options=options)["w" + VALUE][0] == 1.5


def test_verify_names_the_first_to_go_bad(tmp_path, command):
    train(tmp_path, ruined=4)
    assert command("verify", tmp_path, "--all", "--json")["ok"]
    assert "ckpt-4, in w." in command("verify", tmp_path, "--all", "--finite", code=1)
    flip(data_files(str(tmp_path / "ckpt-2"))[0])
    report = command("verify", tmp_path, "--all", "--finite", "--json", code=1)
    assert report["first_bad"]["prefix"].endswith("ckpt-2")
    assert [c["ok"] for c in report["checkpoints"]] == [True, False, True, False, False, False]


@pytest.mark.parametrize(
    ("choice", "mean", "count"),
    [(["--last=3"], 5, 6), (["--best=2"], 3.5, 5), (["ckpt-4", "ckpt-1"], 2.5, 4)],
)
def test_stock_tensorflow_restores_an_average(choice, mean, count, tmp_path, command):
    train(tmp_path, metric="loss")
    sources = [tmp_path, *choice] if len(choice) == 1 else [tmp_path / name for name in choice]
    sources.sort(key=lambda each: not isinstance(each, str))
    command("average", *sources, tmp_path / "mean", "--max-shard-size=4")
    stock = tf.train.Checkpoint(**objects())
    stock.read(str(tmp_path / "mean")).assert_existing_objects_matched().expect_partial()
    assert (stock.w[0], stock.count, stock.mask[1]) == (mean, count, -math.inf)


def test_an_average_of_more_than_the_kept_best_warns(tmp_path, warnings_logged):
    train(tmp_path, max_to_keep=1, keep_best=1, metric="loss")
    cio.average(tmp_path, tmp_path / "mean", best=2)
    assert "only the best that are left: ckpt-2 (loss=1), ckpt-6 (loss=6)" in warnings_logged()[-1]


def test_narrow_floats_are_summed_wide_however_they_are_cut(tmp_path):
    rng, prefixes, terms = np.random.default_rng(0), [], []
    for number in range(3):
        terms.append(
            {
                "half": np.full(3, 6e4, np.float16),
                "brain": rng.normal(size=99).astype(ml_dtypes.bfloat16),
                "large": rng.normal(size=(700, 1000)).astype("f"),
                "scalar": np.complex64(number * 1j),
                "empty": np.zeros((0, 2)),
            }
        )
        tree, policy = {**terms[-1], "text": str(number)}, sp.BalancedPolicy(number + 1)
        prefixes.append(cio.save(tmp_path / f"c-{number + 9}", tree, policy=policy, durable=False))
    assert cio.average(prefixes[::-1], tmp_path / "mean", memory_budget="1MiB") == prefixes
    mean = cio.load(tmp_path / "mean")
    assert mean.pop("text") == b"2"
    for key, values in mean.items():
        wide = sum(np.asarray(t[key]).astype("c16" if key == "scalar" else "f8") for t in terms)
        np.testing.assert_array_equal(values, (wide / 3).astype(terms[0][key].dtype), strict=True)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_an_average_stays_within_the_budget(prefix):
    script = """
        import sys, numpy as np, checkpoint_io as cio
        from harness.measuring import measure

        large = {"w": np.ones((1 << 15, 1024), "f")}
        paths = [cio.save(f"{sys.argv[1]}-{n}", large, durable=False) for n in range(2)]
        print(measure(lambda: cio.average(paths * 3, sys.argv[1], memory_budget="16MiB"))[1])
    """
    assert float(run_python(script, prefix).stdout) <= 16 + 64


def test_keras_weights_are_averaged_through_their_layers(tmp_path):
    def model(frozen, values):
        layers = [keras.layers.Dense(1, use_bias=False) for _ in values]
        made = keras.Sequential([keras.Input((1,)), *layers])
        made.set_weights([np.full((1, 1), value) for value in values])
        layers[frozen].trainable = False
        made.compile("sgd", "mse")
        made.optimizer.build(made.trainable_variables)
        return made

    prefixes = [
        cio.Checkpoint(model=model(frozen, values)).write(str(tmp_path / f"c-{frozen}"))
        for frozen, values in enumerate([(1, 10), (3, 30)])
    ]
    cio.average(prefixes, tmp_path / "mean", drop_optimizer=True)
    cio.load_weights(served := model(0, (0, 0)), tmp_path / "mean")
    assert [weight.item() for weight in served.get_weights()] == [2, 20]


def test_what_average_refuses(tmp_path, command):
    train(tmp_path, (1, 2), metric="loss")
    other, out = cio.save(tmp_path / "other", {"w" + VALUE: np.ones(3, "f")}), tmp_path / "out"
    assert "cannot be averaged" in command("average", tmp_path, other, out, code=2)
    assert "has 2 that" in command("average", "--last=3", tmp_path, out, code=2)
    assert "positive" in command("average", "--best=0", tmp_path, out, code=2)
    assert "two or more" in command("average", tmp_path, out, code=2)
    assert "--overwrite" in command("average", "--last=2", tmp_path, other, code=2)
    os.truncate(data_files(str(tmp_path / "ckpt-1"))[0], 4)
    assert "damaged" in command("average", "--last=2", tmp_path, out, code=1)
    assert not list(tmp_path.glob("out*"))
