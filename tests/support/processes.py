"""Runs a module's jobs as real processes, and collects what each prints after FOUND."""

import contextlib
import json
import subprocess
import sys
import tempfile

from tests.support import ROOT, child_env


@contextlib.contextmanager
def launcher(module, folder):
    """Yields a function that starts a process. All are ended with the block."""
    with contextlib.ExitStack() as running:

        def start(*arguments, **env):
            command = [sys.executable, "-m", module, *map(str, arguments)]
            log = running.enter_context(tempfile.TemporaryFile("w+", dir=folder))
            process = subprocess.Popen(
                command, cwd=ROOT, env=child_env(**env), stdout=log, stderr=log
            )
            running.callback(process.wait)
            running.callback(process.kill)
            process.log = log
            return process

        yield start


def findings(process, returncode=0):
    process.wait(240)
    process.log.seek(0)
    output = process.log.read()
    assert process.returncode == returncode, output[-5000:]
    lines = (line[6:] for line in output.splitlines() if line.startswith("FOUND "))
    return {name: value for line in lines for name, value in json.loads(line).items()}
