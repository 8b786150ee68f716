"""Time and peak memory of one call, in a process of its own. Linux only."""

import multiprocessing
import pathlib
import re
import time


def _status(field):
    text = pathlib.Path("/proc/self/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+)", text)[1]) / 1024


def measure(action):
    """The seconds that it takes, and the MiB by which the process peaks above where it began."""
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, start = _status("VmRSS"), time.perf_counter()
    action()
    return time.perf_counter() - start, max(_status("VmHWM") - before, 0)


def in_fresh_process(function, *arguments):
    """Forks from a process that has imported the libraries but has never run TensorFlow."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(function, arguments)
