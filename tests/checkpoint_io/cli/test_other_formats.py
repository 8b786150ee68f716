"""Keras's files and safetensors in the commands, with their own libraries as oracles."""

import json
import pathlib
import zipfile

import h5py
import keras
import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy

import checkpoint_io as cio
from tests.support.arrays import bits, random_array
from tests.support.files import flip
from tests.support.processes import run_python


@pytest.fixture(scope="module")
def model():
    L = keras.layers
    inputs = keras.Input((3,), dtype="int32")
    x = L.BatchNormalization(name="norm")(L.GRU(4)(L.Embedding(9, 4, name="words")(inputs)))
    model = keras.Model(inputs, L.Dense(2, name="head", dtype="bfloat16")(x))
    model.compile("adam", "mse")
    model.optimizer.build(model.trainable_variables)
    return model


def rezipped(model, path):
    model.save("plain.keras")
    with zipfile.ZipFile("plain.keras") as old, zipfile.ZipFile(path, "w", 8) as new:
        for name in old.namelist():
            new.writestr(name, "not even JSON" if name == "config.json" else old.read(name))


@pytest.mark.parametrize(
    ("path", "save"),
    [
        ("m.weights.h5", keras.Model.save_weights),
        ("m.weights.json", lambda model, path: model.save_weights(path, max_shard_size=3e-7)),
        ("m.keras", keras.Model.save),
        ("deflated.keras", rezipped),
        ("folder", lambda model, path: model.save(path, zipped=False)),
    ],
)
def test_keras_files_convert_to_their_weights(run, model, path, save):
    save(model, path)
    run("convert", path, "out/ckpt", "--names", "--drop-optimizer")
    found = {key: bits(value) for key, value in cio.load("out/ckpt").items()}
    assert found == {weight.path: bits(weight) for weight in model.weights}
    (head,) = run("inspect", path, "--filter", "head/kernel", "--json")["tensors"]
    assert (head["dtype"], head["shape"]) == ("bfloat16", [4, 2])
    assert not list(pathlib.Path("out").glob(".unpacked*"))


@pytest.mark.parametrize("path", ["m.weights.h5", "m.keras", "deflated.keras"])
def test_the_functions_read_keras_files(run, model, path):
    saves = {"m.weights.h5": keras.Model.save_weights, "m.keras": keras.Model.save}
    saves.get(path, rezipped)(model, path)
    expected = {weight.path: bits(weight) for weight in model.weights}
    with cio.open_checkpoint(path) as reader:
        found = {info.name: bits(reader.read(key)) for key, info in reader.tensors.items()}
    assert expected.items() <= found.items()
    cio.reshard(path, "out/ckpt", drop_optimizer=True)
    assert sorted(map(bits, cio.load("out/ckpt").values())) == sorted(expected.values())
    report = cio.verify(path)
    assert report.ok and report.format == "Keras"
    assert report.checksums_checked == path.endswith(".keras")


def test_verify_checks_every_member_of_an_archive(run, model):
    model.save("m.keras")
    data = pathlib.Path("m.keras").read_bytes()
    flip("m.keras", data.index(b'"class_name"'))
    report = cio.verify("m.keras")
    assert "config.json" in report.damage[0].problem and report.readable
    pathlib.Path("m.keras").write_bytes(data)
    flip("m.keras", data.index(bits(model.weights[0])[1]))
    report = cio.verify("m.keras")
    assert "model.weights.h5" in report.damage[0].problem and not report.readable
    with pytest.raises(cio.CorruptCheckpointError, match="CRC"):
        cio.reshard("m.keras", "out/ckpt")


def stack(*names):
    return keras.Sequential([keras.Input((2,)), *(keras.layers.Dense(2, name=n) for n in names)])


def test_the_mean_of_keras_files_is_the_mean_of_their_weights(run):
    first, second = stack("body", None), stack("body", None)
    first.save_weights("first.weights.h5")
    second.save("second.keras")
    run("average", "first.weights.h5", "second.keras", "mean")
    expected = (first.layers[1].kernel.numpy() + second.layers[1].kernel.numpy()) / 2
    np.testing.assert_allclose(cio.load("mean")["layers/dense_1/vars/0"], expected, atol=1e-7)


def test_keras_files_with_layers_in_another_order_are_averaged_by_layer(run):
    (first := stack("a", "b")).save("first.keras")
    (second := stack("b", "a")).save("second.keras")
    run("average", "first.keras", "second.keras", "mean")
    expected = (first.get_layer("a").kernel.numpy() + second.get_layer("a").kernel.numpy()) / 2
    np.testing.assert_allclose(cio.load("mean")["layers/dense_1/vars/0"], expected, atol=1e-7)
    stack("a", "c").save("third.keras")
    assert "cannot be averaged" in run("average", "first.keras", "third.keras", "other", code=2)


def embedding_of(words):
    lookup = keras.layers.StringLookup(name="lookup")
    lookup.adapt(words)
    layers = [keras.Input((1,), dtype="string"), lookup, keras.layers.Embedding(4, 2, name="rows")]
    return keras.Sequential(layers)


def save_as(ending, model, name):
    if ending:
        model.save(name + ending)
    else:
        cio.Checkpoint(model=model).write(name)
    return name + ending


@pytest.mark.parametrize("ending", ["", ".keras"])
def test_only_models_with_one_vocabulary_are_averaged(run, ending):
    a, b, c = (
        save_as(ending, embedding_of(list(words)), name)
        for name, words in {"a": "xyz", "b": "xyz", "c": "uvw"}.items()
    )
    assert len(cio.average([a, b], "mean")) == 2
    with pytest.raises(cio.MismatchError, match="vocabulary"):
        cio.average([a, c], "other")


@pytest.mark.parametrize("ending", ["", ".keras"])
def test_different_quantized_weights_are_not_averaged(run, ending):
    models = {"a": stack("head"), "b": stack("head")}
    for model in models.values():
        model.quantize("int8")
    with pytest.raises(cio.MismatchError, match="quantized"):
        cio.average([save_as(ending, model, name) for name, model in models.items()], "mean")


def test_a_conversion_names_the_assets_that_it_leaves_out(run, caplog):
    embedding_of(["x", "y"]).save("m.keras")
    cio.reshard("m.keras", "out/ckpt")
    assert "vocabulary.txt" in caplog.text


def test_variables_are_made_from_safetensors(run):
    safetensors.numpy.save_file({"w": np.arange(4.0)}, "m.safetensors")
    assert cio.load_variables("m.safetensors")["w"].numpy().tolist() == [0, 1, 2, 3]


def test_the_commands_import_no_framework_and_h5py_only_for_its_files(run, model, prefix):
    model.save("m.keras")
    cio.save(prefix, {"w": np.ones(2)})
    code = """
        import sys
        from checkpoint_io.cli.main import main
        assert main(["inspect", sys.argv[1]]) == 0 and "h5py" not in sys.modules
        assert main(["convert", "m.keras", "m.safetensors"]) == 0
        assert main(["diff", "m.keras", "m.safetensors"]) == 0
        print(sorted({"keras", "tensorflow"} & sys.modules.keys()))
    """
    assert run_python(code, prefix).stdout.endswith("[]\n")


def test_every_layout_of_a_dataset_is_read(run):
    values = np.arange(60).reshape(3, 4, 5)
    with h5py.File("odd.h5", "w", userblock_size=512) as file:
        file["plain"], file["big"], file["scalar"] = values, values.astype(">f4"), np.float16(2)
        file["empty"], file["flags"] = np.zeros((0, 3)), values > 7
        file.create_dataset("packed", data=values, chunks=(2, 3, 1), compression="gzip")
    run("convert", "odd.h5", "odd.npz")
    with h5py.File("odd.h5") as file, np.load("odd.npz") as found:
        assert set(found) == set(file)
        for key in file:
            assert found[key].dtype.name == file[key].dtype.name
            np.testing.assert_array_equal(found[key], file[key][()])


def virtual(file):
    layout = h5py.VirtualLayout((2,), "f")
    layout[:] = h5py.VirtualSource("other.h5", "w", (2,))
    file.create_virtual_dataset("w", layout)


def filtered(file):
    file.create_dataset("w", (2,), "f", compression=32001, allow_unknown_filter=True)


@pytest.mark.parametrize(
    ("edit", "words", "code"),
    [
        (lambda f: f.update(w=h5py.ExternalLink("other.h5", "w")), "external or soft link", 2),
        (lambda f: f.update(w=h5py.SoftLink("/")), "external or soft link", 2),
        (lambda f: f.update(w=f["/"]), "second link", 2),
        (virtual, "virtual or external", 2),
        (lambda f: f.create_dataset("w", (2,), "f", external=[("other.h5", 0, 8)]), "external", 2),
        (filtered, "filter 32001", 2),
        (lambda f: f.update(w="text"), "only numbers", 2),
        (lambda f: f.create_dataset("w", (1 << 40,), "f", chunks=True), "stores 0 bytes", 1),
        (lambda f: f.update(w=h5py.Empty("f")), "impossible shape", 1),
        (lambda f: f.create_group("vars").attrs.create("name", 3), "is not text", 1),
    ],
)
def test_odd_content_is_refused(run, edit, words, code):
    with h5py.File("other.h5", "w") as file:
        file["w"] = np.ones(2, "f")
    with h5py.File("odd.weights.h5", "w") as file:
        edit(file)
    assert words in run("convert", "odd.weights.h5", "out.npz", code=code)


def test_damage_is_named(run, model):
    model.save("m.keras")
    model.save_weights("m.weights.h5")
    for path in map(pathlib.Path, ("m.keras", "m.weights.h5")):
        pathlib.Path(f"cut{path}").write_bytes(path.read_bytes()[:-200])
        assert f"cut{path} is damaged" in run("inspect", f"cut{path}", code=1)
    flip("m.keras", pathlib.Path("m.keras").read_bytes().index(bits(model.weights[0])[1]))
    assert "CRC" in run("convert", "m.keras", "out.safetensors", code=1)
    for name, words in ("../m.weights.h5", "beside it"), ("gone.h5", "gone.h5 is damaged"):
        pathlib.Path("m.weights.json").write_text(json.dumps({"weight_map": {"/vars": [name]}}))
        assert words in run("inspect", "m.weights.json", code=1)


def test_an_attribute_of_a_damaged_type_is_not_converted(run):
    with h5py.File("m.weights.h5", "w") as file:
        file.create_group("vars").attrs["name"] = "dense"
    path = pathlib.Path("m.weights.h5")
    string_type, unknown_type = b"name\0\0\0\0\x19\x01", b"name\0\0\0\0\x19\xd4"
    path.write_bytes(path.read_bytes().replace(string_type, unknown_type))
    assert "is damaged" in run("inspect", path, code=1)


@pytest.mark.slow
def test_a_keras_file_is_read_from_an_object_store(run, model, moto_store):
    import fsspec

    model.save("m.keras")
    fsspec.filesystem("s3", **moto_store.options).put("m.keras", f"{moto_store.folder}/m.keras")
    access = ["--storage-options", json.dumps(moto_store.options)]
    assert "No differences" in run("diff", "m.keras", f"{moto_store.folder}/m.keras", *access)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{}, {"chunks": (256, 4096), "compression": "lzf"}])
def test_a_large_dataset_is_streamed(run, layout):
    with h5py.File("large.weights.h5", "w") as file:
        file.create_dataset("vars/0", data=np.ones((16384, 4096), "f"), **layout)
    code = """
        import h5py
        import checkpoint_io.cli.rewriting
        from checkpoint_io.cli.main import main
        from harness.measuring import measure
        flags = ["convert", "large.weights.h5", "out.safetensors", "--memory-budget", "16MiB"]
        print(measure(lambda: main(flags))[1])
    """
    assert float(run_python(code).stdout.split()[-1]) < 16 + 64
    assert safetensors.numpy.load_file("out.safetensors")["vars/0"].min() == 1


@pytest.mark.parametrize("metadata", [{"format": "pt", "note": "é\n"}, None])
def test_safetensors_metadata_survives_a_round_trip(run, metadata):
    safetensors.numpy.save_file({"v": np.ones(9), "w": np.ones(9)}, "a.safetensors", metadata)
    run("convert", "a.safetensors", "first")
    run("reshard", "first", "second", "--num-shards", 2)
    run("convert", "second", "b.safetensors", "--max-shard-size", 80)
    run("convert", "b.safetensors.index.json", "c.safetensors")
    for path in ("b-00002-of-00002.safetensors", "c.safetensors"):
        assert safetensors.safe_open(path, "np").metadata() == metadata


@pytest.mark.parametrize(
    ("dtype", "theirs"),
    [
        ("float8_e4m3fnuz", "F8_E4M3FNUZ"),
        ("float8_e5m2fnuz", "F8_E5M2FNUZ"),
        ("float4_e2m1fn", "F4"),
    ],
)
def test_narrow_floats_pass_through_safetensors(run, dtype, theirs):
    values = random_array(dtype, (3, 6))
    cio.save("first", {"w": values, "x": np.ones(2, "f")})
    run("convert", "first", "a.safetensors")
    stored = dict(safetensors.deserialize(pathlib.Path("a.safetensors").read_bytes()))["w"]
    codes = values.view(np.uint8).ravel().tolist()
    if theirs == "F4":
        codes = [low + 16 * high for low, high in zip(codes[::2], codes[1::2], strict=True)]
    assert (stored["dtype"], stored["shape"], list(stored["data"])) == (theirs, [3, 6], codes)
    run("convert", "a.safetensors", "second")
    assert bits(cio.load("second")["w"]) == bits(values)


def test_half_a_byte_is_refused(run):
    cio.save("odd", {"w": np.zeros(3, ml_dtypes.float4_e2m1fn)})
    assert "cannot hold w" in run("convert", "odd", "a.safetensors", code=2)
