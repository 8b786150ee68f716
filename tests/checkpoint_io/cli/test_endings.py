import os
import signal

import numpy as np
import pytest

import checkpoint_io as cio
from tests.support.processes import run_python

pytestmark = pytest.mark.skipif(os.name != "posix", reason="sends signals")

# Sends the signal when a function is called, and again while the command clears up.
SCRIPT = """
    import os, shutil, signal, sys
    from checkpoint_io.cli.doctor import command
    from checkpoint_io.cli.main import main

    number, handler, function, *arguments = sys.argv[1:]
    signal.signal(int(number), getattr(signal, handler))

    def after_signal(real):
        return lambda *args, **kwargs: os.kill(os.getpid(), int(number)) or real(*args, **kwargs)

    exec(f"{function} = after_signal({function})")
    shutil.rmtree = after_signal(shutil.rmtree)
    sys.exit(main(arguments))
"""


@pytest.mark.parametrize(
    ("name", "handler", "code", "left"),
    [
        ("SIGTERM", "SIG_DFL", 143, []),
        ("SIGHUP", "SIG_DFL", 129, []),
        ("SIGHUP", "SIG_IGN", 0, ["w.npz"]),  # As under nohup.
    ],
)
def test_a_conversion_that_is_told_to_end_leaves_nothing(name, handler, code, left, tmp_path):
    source, out = cio.save(tmp_path / "ckpt", {"w": np.ones(8)}), tmp_path / "out"
    arguments = "os.fsync", "convert", source, out / "w.npz"
    done = run_python(SCRIPT, int(signal.Signals[name]), handler, *arguments, check=False)
    assert (done.returncode, os.listdir(out)) == (code, left), done.stderr


def test_a_doctor_that_is_told_to_end_leaves_nothing(tmp_path):
    arguments = int(signal.SIGTERM), "SIG_DFL", "command._lines_for", "doctor"
    done = run_python(SCRIPT, *arguments, check=False, env={"TMPDIR": str(tmp_path)})
    assert (done.returncode, os.listdir(tmp_path)) == (143, []), done.stderr


def test_the_handlers_are_put_back(run):
    before = signal.getsignal(signal.SIGTERM)
    run("inspect", "missing", code=2)
    assert signal.getsignal(signal.SIGTERM) == before
