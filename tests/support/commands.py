"""A fixture that runs the command line in this process."""

import json

import pytest

from checkpoint_io.cli.main import main


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs a command in the temporary folder, checks its exit code, and returns what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, code=0):
        capsys.readouterr()
        try:
            returned = main(list(map(str, arguments)))
        except SystemExit as exit:
            returned = exit.code
        out, err = capsys.readouterr()
        assert returned == code, out + err
        return json.loads(out) if "--json" in arguments else out + err

    return run
