import json
import os
import pathlib
import pty
import shutil
import subprocess
import sys

import keras
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf
import tf_keras

import checkpoint_io as cio
import sharding_policies as sp
from tests.support.arrays import bits, random_array
from tests.support.files import VALUE, data_files, file_sizes, flip
from tests.support.processes import child_env
from tests.support.stock import save_with, stock_load

COMMAND = [sys.executable, "-m", "checkpoint_io"]


@pytest.fixture
def saved(prefix):
    arrays = {
        "model": {"w": np.arange(600, dtype="f").reshape(30, 20), "b": np.ones(20, "f")},
        "step": 7,
    }
    return cio.save(prefix, arrays, policy=sp.MaxShardSizePolicy(1000))


def test_inspect(run, saved):
    text = run("inspect", saved)
    for words in (
        "3 tensors, 621 elements, 2.4 KiB in 3 shards",
        "Files of at most 1,000 bytes",
        "model/\n  b ",
        "[0:11, 0:20]",
    ):
        assert words in text
    report = run("inspect", saved, "--json", "--filter", "model", "--sort", "size")
    assert [tensor["key"] for tensor in report["tensors"]] == ["model/w", "model/b"]
    assert [shard["bytes"] for shard in report["shards"]] == file_sizes(saved)
    one = run("inspect", saved, "--tensor", "w", "--json")
    expected = {
        "min": 0,
        "max": 599,
        "mean": 299.5,
        "std": np.arange(600).std(),
        "nan": 0,
        "zero": 1,
    }
    assert {name: one["statistics"][name] for name in expected} == pytest.approx(expected)
    assert one["first_values"][1][:2] == [20, 21]
    assert "Values:\n7" in run("inspect", saved, "--tensor", "step")
    assert "Did you mean model/w" in run("inspect", saved, "--tensor", "model/ww", code=2)


@pytest.mark.parametrize(
    "dtype", ["string", "bfloat16", "qint8", "int4", "complex64", "bool", "uint64"]
)
def test_every_kind_of_dtype_shows_and_compares(run, dtype):
    for name, shape in (("a", (9, 2)), ("empty", (0,))):
        cio.save(name, {"t": random_array(dtype, shape)})
        assert run("inspect", name, "--tensor", "t", "--json")["dtype"] == dtype
        assert dtype in run("inspect", name, "--tensor", "t")
        assert run("diff", name, name, "--json")["equal"]


def test_keys_are_plain_text_everywhere(run):
    key = "[bold red]x[/]\x1b[2J$\\frac$:smile:"
    cio.save("odd", {key: np.full(999, np.nan)})
    cio.save("none", {})
    texts = [
        run("inspect", "odd", "--plot", "odd.png"),
        run("plan", "odd", "--num-shards", 2),
        run("diff", "odd", "none", code=1),
    ]
    for text in [*texts, run("verify", "odd", "--finite", code=1)]:
        assert "[bold red]x[/" in text
        assert "\x1b" not in text
    assert pathlib.Path("odd.png").read_bytes().startswith(b"\x89PNG")


def test_plan_is_what_reshard_writes(run, saved, tmp_path):
    (tmp_path / "my_policies.py").write_text(
        "import sharding_policies as sp\n"
        "class Rows(sp.ShardingPolicy):\n"
        "    def __init__(self, size, fail=False): self.size, self.fail = size, fail\n"
        "    def plan(self, tensors):"
        " return [[p] for t in tensors for p in t.split(self.size)"
        " if not self.fail or 1 / 0]\n"
    )
    custom = ["--policy", "my_policies:Rows", "--policy-arg", "1KB"]
    for flags in (["--max-shard-size", "700"], ["--num-shards", "5"], custom):
        before = sorted(os.listdir())
        planned = [shard["bytes"] for shard in run("plan", saved, *flags, "--json")["shards"]]
        assert [name for name in sorted(os.listdir()) if name != "__pycache__"] == [
            n for n in before if n != "__pycache__"
        ]
        run("reshard", saved, "new", "--overwrite", *flags)
        assert file_sizes("new") == planned
        assert "No differences" in run("diff", saved, "new")
    assert "ZeroDivisionError" in run("plan", saved, *custom, "--policy-arg", "fail=True", code=2)


def test_verify(run, saved):
    assert "All 3 tensors" in run("verify", saved, "--finite")
    flip(data_files(saved)[1])
    report = run("verify", saved, "--json", code=1)
    assert [(d["file"], d["key"]) for d in report["damage"]] == [(data_files(saved)[1], "model/w")]
    assert report["readable"] == ["model/b", "step"]
    assert "is damaged" in run("reshard", saved, "copy", code=1)
    assert not data_files("copy")
    cio.save("odd", {"w": np.array([np.nan, np.inf, -np.inf, 1], ml_dtypes.bfloat16)})
    run("verify", "odd")
    assert run("verify", "odd", "--finite", "--json", code=1)["not_finite"] == {
        "w": {"nan": 1, "infinite": 2}
    }


def test_diff(run):
    big = 1 << 60
    cio.save(
        "a",
        {
            "x": [1.0, np.nan, np.inf, 5.0],
            "n": [big],
            "s": "a",
            "shape": [1],
            "type": np.float32(1),
            "only": 1,
        },
    )
    cio.save(
        "b",
        {"x": [1.0, np.nan, np.inf, 5.5], "n": [big + 1], "s": "b", "shape": [1, 2], "type": 1.0},
        policy=sp.BalancedPolicy(4),
    )

    def kinds(*flags):
        return {
            d["key"]: d["kind"]
            for d in run("diff", "a", "b", "--json", *flags, code=1)["differences"]
        }

    always = {"s": "values", "shape": "shape", "type": "dtype", "only": "missing"}
    assert kinds() == {**always, "x": "values", "n": "values"}
    assert kinds("--atol", 1) == kinds("--rtol", 0.1) == always
    assert "1 of 4 elements differ, by up to 0.5; the first is at [3]" in run(
        "diff", "a", "b", code=1
    )


def trained(library, optimizer="adam"):
    model = library.Sequential(
        [library.Input((4,)), library.layers.Dense(30), library.layers.Dense(1)]
    )
    if optimizer:
        model.compile(optimizer, "mse")
        model.train_on_batch(np.ones((2, 4)), np.ones(2))
    return model


@pytest.mark.parametrize("kind", ["keras3", "tf_keras", "legacy"])
def test_dropping_the_optimizer_keeps_the_weights_and_a_valid_graph(run, kind):
    library = keras if kind == "keras3" else tf_keras
    model = trained(library, tf_keras.optimizers.legacy.Adam() if kind == "legacy" else "adam")
    tf.train.Checkpoint(model=model, opt=model.optimizer).write("full")
    run("reshard", "full", "lean", "--drop-optimizer", "--max-shard-size", 200)
    assert len(stock_load("lean")) == len(model.weights) + 1
    fresh = trained(library, optimizer=None)
    tf.train.Checkpoint(model=fresh).read("lean").assert_consumed()
    assert [bits(w) for w in fresh.weights] == [bits(w) for w in model.weights]


@pytest.mark.parametrize("name", ["old", "new"])
def test_renaming_keeps_keras_state_that_is_outside_the_graph(name, run):
    saved, fresh = (keras.layers.Dropout(0.5, seed=seed) for seed in (1, 2))
    cio.Checkpoint(old=saved).write("a")
    run("reshard", "a", "b", "--rename", "old=new")
    assert not cio.Checkpoint(**{name: fresh}).read("b").report.unused
    assert bits(fresh.seed_generator.state) == bits(saved.seed_generator.state)


def test_a_rename_that_changes_no_key_warns(run):
    cio.save("a", {"old/w": np.ones(2)})
    said = run("reshard", "a", "b", "--rename", "old=new", "--rename", "typo=other")
    assert "The rename of 'typo' changes no key." in said
    assert "'old'" not in said
    assert list(cio.load("b")) == ["new/w"]


def test_renamed_and_cast_checkpoints_restore_with_stock(run):
    def layer(dtype=tf.float32, value=0):
        return {"w": tf.Variable(tf.cast([value], dtype))}

    tf.train.Checkpoint(old=layer(value=3), other=layer(value=4)).write("a")
    run(
        "reshard",
        "a",
        "b",
        "--rename",
        "old=nested/new",
        "--cast",
        "bfloat16",
        "--exclude",
        "other",
    )
    assert set(stock_load("b")) == {"nested/new/w" + VALUE, "_CHECKPOINTABLE_OBJECT_GRAPH"}
    for objects in (lambda w: {"old": w}, lambda w: {"nested": {"new": w}}):
        tf.train.Checkpoint(**objects(restored := layer(tf.bfloat16))).read("b").assert_consumed()
        assert float(restored["w"][0]) == 3
    assert "must keep the ending" in run("reshard", "a", "c", "--rename", f"old/w{VALUE}=w", code=2)


def test_reshard_repairs_stock_float16_in_place(run):
    array = random_array("float16", (64, 64))
    save_with("stock", "half", tf.train.experimental.MaxShardSizePolicy(3000), v=tf.Variable(array))
    with pytest.raises(tf.errors.InvalidArgumentError, match="half not supported"):
        tf.train.Checkpoint(v=tf.Variable(array)).read("half")
    assert "--overwrite" in run("reshard", "half", "half", code=2)
    run("reshard", "half", "sliced", "--keep-slices")
    assert len(cio.open_checkpoint("sliced").plan.shards[0].pieces) > 2
    cio.reshard("half", "half", overwrite=True)
    tf.train.Checkpoint(v=(v := tf.Variable(np.zeros_like(array)))).read("half").assert_consumed()
    assert bits(v) == bits(array)


def test_a_saved_model_stays_loadable(run, tmp_path):
    (tmp_path / "words.txt").write_text("asset")
    module = tf.Module()
    module.w, module.words = tf.Variable(tf.range(1000.0)), tf.saved_model.Asset("words.txt")
    module.f = tf.function(
        lambda: {"w": module.w[-1], "text": tf.io.read_file(module.words)}, input_signature=[]
    )
    tf.saved_model.save(module, "model", signatures=module.f)
    run("reshard", "model", "small", "--max-shard-size", "1KB")
    assert "would not load" in run("reshard", "model", "other", "--cast", "float16", code=2)
    shutil.rmtree("model")
    assert len(data_files("small/variables/variables")) >= 4
    result = tf.saved_model.load("small").signatures["serving_default"]()
    assert (float(result["w"]), result["text"].numpy()) == (999, b"asset")


def test_convert_safetensors(run):
    arrays = {
        dtype: random_array(dtype, (40, 7))
        for dtype in ("float32", "float16", "int64", "bool", "uint8")
    }
    arrays |= {"scalar": np.array(1.5), "empty": np.ones((0, 3))}
    safetensors.numpy.save_file(arrays, "in.safetensors")
    run("convert", "in.safetensors", "ckpt", "--max-shard-size", 600)
    run("convert", "ckpt", "one.safetensors")
    run("convert", "ckpt", "many/model.safetensors", "--max-shard-size", "2.5KB")
    where = json.loads(pathlib.Path("many/model.safetensors.index.json").read_text())["weight_map"]
    sharded = {key: safetensors.numpy.load_file(f"many/{name}")[key] for key, name in where.items()}
    assert len(set(where.values())) == 2
    run("convert", "many", "back")
    for found in (
        stock_load("ckpt"),
        safetensors.numpy.load_file("one.safetensors"),
        sharded,
        cio.load("back"),
    ):
        assert {k: bits(v) for k, v in found.items()} == {k: bits(v) for k, v in arrays.items()}
    assert "exists" in run("convert", "ckpt", "one.safetensors", code=2)
    run("convert", "ckpt", "bf.safetensors", "--include", "scalar", "--cast", "bfloat16")
    assert "float64 against bfloat16" in run("diff", "ckpt", "bf.safetensors", code=1)
    os.truncate("one.safetensors", 2000)
    assert "is damaged" in run("convert", "one.safetensors", "cut", code=1)


@pytest.mark.parametrize(
    "header",
    [
        b"[]",
        b"{",
        b'{"a": 1}',
        b'{"a": {"dtype": "F32", "shape": [-1], "data_offsets": [0, 4]}}',
        b'{"a": {"dtype": "F32", "shape": [99999999999], "data_offsets": [0, 399999999996]}}',
    ],
)
def test_bad_safetensors_headers(run, header):
    pathlib.Path("bad.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    assert "bad.safetensors is damaged" in run("convert", "bad.safetensors", "out", code=1)


def test_convert_npz(run):
    grid = np.arange(3_000_000.0).reshape(1500, 2000)
    arrays = {
        "a/b": np.arange(5),
        "columns": np.asfortranarray(grid),
        "big-endian": np.arange(3, dtype=">i4"),
        "flag": np.True_,
    }
    np.savez("in.npz", **arrays)
    run("convert", "in.npz", "ckpt")
    run("convert", "ckpt", "out.npz")
    with np.load("out.npz") as written:
        for key, array in arrays.items():
            np.testing.assert_array_equal(written[key], array)
    np.savez_compressed("pickled.npz", a=np.array([{}]))
    assert "would need pickle" in run("convert", "pickled.npz", "out", code=2)
    flip("in.npz", 5000)
    assert "is damaged" in run("convert", "in.npz", "out", code=1)
    cio.save("odd", {"words": ["a"], "brain": np.ones(1, ml_dtypes.bfloat16), "fine": 1})
    assert "cannot hold brain (bfloat16), words (string)" in run(
        "convert", "odd", "odd.npz", code=2
    )
    assert "cannot hold words (string)" in run("convert", "odd", "odd.safetensors", code=2)
    assert not any(name.startswith(".") for name in os.listdir())


def test_whatever_people_paste(run, tmp_path, monkeypatch, moto_store):
    folder = tmp_path / "my [run] é"
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(v=tf.Variable(1)), folder, 2)
    latest = [manager.save() for _ in range(10)][-1]
    monkeypatch.setenv("HOME", str(tmp_path))
    pasted = [
        latest,
        latest + ".index",
        data_files(latest)[0],
        folder,
        f"{folder}/",
        folder / "checkpoint",
    ]
    for path in [*pasted, "~/my [run] é", f'"{folder}"', folder.as_uri()]:
        assert run("inspect", path, "--json")["prefix"] == latest
    windows = 'model_checkpoint_path: "C:\\\\Users\\\\me\\\\ckpt-9"\r\n'
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (folder / "checkpoint").write_bytes(windows.encode(encoding))
        assert run("inspect", folder, "--json")["prefix"] == str(folder / "ckpt-9")
    (folder / "checkpoint").unlink()
    assert "has no state file. Using ckpt-10" in run("verify", folder)
    access = ["--storage-options", json.dumps(moto_store.options)]
    run("reshard", folder, f"{moto_store.folder}/up", *access)
    run("diff", folder, moto_store.folder, *access)


def test_other_files_are_named_for_what_they_are(run, saved):
    pathlib.Path("model.bin").write_bytes(b"\x89HDF\r\n\x1a\n")
    tf.raw_ops.Save(filename="old.ckpt", tensor_names=["a"], data=[tf.constant(1)])
    pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
    for name in ("lfs.index", "lfs.safetensors", data_files(saved)[0]):
        pathlib.Path(name).write_text(pointer)
    kinds = {
        "model.bin": "HDF5",
        "old.ckpt": "V1 format",
        "lfs": "Git LFS",
        "lfs.safetensors": "Git LFS",
        saved: "Git LFS",
        "typo": "The folder has ckpt",
    }
    for path, words in kinds.items():
        assert words in run("verify", path, code=2)


@pytest.mark.parametrize(
    "flags",
    [
        ["plan"],
        ["plan", "--max-shard-size", "lots"],
        ["plan", "--num-shards", "0"],
        ["plan", "--policy", "nowhere:Nothing"],
        ["plan", "--policy", "os:getcwd"],
        ["plan", "--num-shards", "2", "--cast", "float7"],
        ["plan", "--num-shards", "2", "--rename", "a"],
        ["inspect", "--plot", "picture.doc"],
        ["inspect", "--plot", "no/such/folder.png"],
        ["inspect", "--filter", "^a"],
        ["inspect", "--storage-options", "secret"],
        ["reshard", "."],
        ["convert", "model.keras"],
        ["diff", "missing"],
    ],
    ids=" ".join,
)
def test_mistakes_exit_with_2(run, saved, flags):
    assert "error: " in run(flags[0], saved, *flags[1:], code=2)


def test_a_closed_pipe_is_quiet_and_a_terminal_gets_progress(prefix):
    cio.save(prefix, {f"tensor{i}": np.ones(300) for i in range(5000)})
    piped = subprocess.Popen(
        [*COMMAND, "inspect", prefix],
        env=child_env(),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )
    piped.stdout.close()
    assert piped.stderr.read() == b""
    piped.wait()
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        [*COMMAND, "verify", prefix],
        env=child_env(TERM="xterm"),
        stdout=subprocess.DEVNULL,
        stderr=theirs,
    ) as shown:
        os.close(theirs)
        seen = b""
        while b"MiB" not in seen:
            seen += os.read(ours, 4096)
    os.close(ours)
    assert (b"Verifying" in seen, shown.returncode) == (True, 0)


def test_demo(run):
    assert run("demo").count("every bit is equal") == 2


def test_a_state_file_with_a_name_that_cannot_be_a_path(run):
    cio.save("run/modèle-1", {"a": 1})
    pathlib.Path("run/checkpoint").write_text('model_checkpoint_path: "a\\000b"')
    assert "modèle-1" in run("verify", "run")
    pathlib.Path("run/checkpoint").write_text('model_checkpoint_path: "modèle-1"', "utf-8")
    env = child_env(LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    done = subprocess.run([*COMMAND, "verify", "run"], capture_output=True, text=True, env=env)
    assert done.returncode == 2
    assert done.stderr.endswith("Set PYTHONUTF8=1.\n")
