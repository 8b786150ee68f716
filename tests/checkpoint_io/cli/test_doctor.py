import json
import os
import sys
import tempfile
import threading

import pytest

from checkpoint_io.cli.doctor import child, command, of_folder
from checkpoint_io.cli.doctor.checks import Folders
from tests.support.processes import run_python


@pytest.fixture
def only_the_folder(monkeypatch):
    monkeypatch.setattr(command, "_GROUPS", {"folder": "checkpoint_io", "jax": "no_such_package"})


def outcomes(checks):
    lines = []
    child.run_checks(checks, lines.append)
    return {line["name"]: line for line in lines if "status" in line}


@pytest.mark.slow
def test_every_check_passes_and_nothing_is_left(run, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")
    report = run("doctor", tmp_path, "--json")
    assert report["ok"] and {check["status"] for check in report["checks"]} <= {"ok", "skipped"}
    checks = {check["name"]: check for check in report["checks"]}
    assert {"XLA_CPU:0: awkward variables", "DTensor: background save"} <= checks.keys()
    assert checks["CPU:0: speed"]["stock_restore_mb_per_s"] > 0
    assert os.listdir(tmp_path) == []


@pytest.mark.slow
def test_a_bucket(run, moto_store, only_the_folder):
    s3fs = pytest.importorskip("s3fs")
    text = run("doctor", moto_store.folder, "--storage-options", json.dumps(moto_store.options))
    assert "None of 5 checks failed" in text and "skipped  jax" in text
    assert s3fs.S3FileSystem(**moto_store.options).find(moto_store.folder) == []


@pytest.mark.parametrize(
    ("code", "words"), [("os.abort()", "ended with code"), ("time.sleep(99)", "no answer")]
)
def test_a_crash_or_a_hang_fails_its_check(
    code, words, run, tmp_path, monkeypatch, only_the_folder
):
    script = tmp_path / "python"
    lines = [f"#!{sys.executable}", "import os, time", """print('{"name": "x"}', flush=True)"""]
    script.write_text("\n".join([*lines, code]))
    script.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(script))
    monkeypatch.setattr(command, "_TIMEOUT_SECONDS", 3)
    report = run("doctor", "--json", code=1)
    assert not report["ok"] and report["checks"][0]["name"] == "x"
    assert words in report["checks"][0]["remark"]


def test_what_a_folder_lacks_is_a_warning_or_a_failure(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError(1, "Operation not permitted")

    def results(name):
        return outcomes(of_folder.checks(Folders("", str(tmp_path / name), None)))

    monkeypatch.setattr(os, "link", refuse)
    assert results("a")["reuse the files of an earlier checkpoint"]["status"] == "warning"
    monkeypatch.setattr(os, "replace", refuse)
    monkeypatch.setattr(os, "rename", refuse)
    assert results("b")["save, sync and read back"]["status"] == "failed"


def test_wrong_values_on_a_device_are_found(tmp_path, monkeypatch):
    from checkpoint_io.cli.doctor import of_tensorflow
    from checkpoint_io.tf.variables import targets

    monkeypatch.setattr(targets._Assigned, "assign", lambda *_: None)
    checks = of_tensorflow.checks(Folders(str(tmp_path), str(tmp_path), None))
    (result,) = outcomes([next(checks)]).values()
    assert result["status"] == "failed" and "other values" in result["remark"]


def test_a_missing_folder_is_bad_use(run):
    assert "is not a folder" in run("doctor", "missing", code=2)


def test_a_url_that_can_only_be_read_is_bad_use(run):
    assert "can only be read" in run("doctor", "memory://runs", code=2)


def test_a_missing_temporary_folder_is_named(run, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    assert "TMPDIR" in run("doctor", tmp_path, code=2)


def test_a_full_temporary_folder_is_named(tmp_path):
    pytest.importorskip("resource")
    script = """
        import resource, sys
        from checkpoint_io.cli.main import main
        resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))
        sys.exit(main(["doctor", sys.argv[1]]))
    """
    done = run_python(script, tmp_path, check=False)
    assert done.returncode == 2 and "TMPDIR" in done.stderr and "Traceback" not in done.stderr


def test_nothing_is_imported_from_the_working_directory(run, tmp_path, only_the_folder):
    (tmp_path / "numpy.py").write_text("raise SystemExit(3)")
    assert run("doctor", tmp_path, "--json")["ok"]


def test_any_error_of_the_reader_fails_its_check(tmp_path, monkeypatch):
    def load(*arguments, real=of_folder._load):
        if threading.current_thread() is not threading.main_thread():
            raise ValueError("a torn read")
        return real(*arguments)

    monkeypatch.setattr(of_folder, "_load", load)
    _, replace, *_ = of_folder.checks(Folders("", str(tmp_path), None))
    (result,) = outcomes([replace]).values()
    assert result["status"] == "failed" and "a torn read" in result["remark"]
