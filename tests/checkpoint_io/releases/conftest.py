import pathlib
import shutil

import pytest


@pytest.fixture(autouse=True, params=["87919a7"])
def release(request, tmp_path, monkeypatch):
    """Makes a copy of what a release wrote, and makes that the current folder."""
    shutil.copytree(pathlib.Path(__file__).with_name(request.param), tmp_path, dirs_exist_ok=True)
    for name in (".shardwright-mirror", "only-in-mirror-ckpt.jsonl"):
        path = tmp_path / "mirrored/local" / name
        path.write_text(path.read_text().replace("@FOLDER@", str(tmp_path)))
    monkeypatch.chdir(tmp_path)
