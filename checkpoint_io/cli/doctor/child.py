"""Runs one group of checks in a process of its own, and reports each as a line of JSON.

TensorFlow and JAX cannot share a GPU or TPU in one process, and a driver's crash or hang should
end as a failed check. The folders come on standard input, since they may hold credentials.
"""

from __future__ import annotations

import importlib
import json
import logging
import logging.handlers
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from checkpoint_io.cli.doctor.checks import Check, CheckFailedError, Folders


def run_checks(checks: Iterator[Check], report: Callable[[dict[str, Any]], object]) -> None:
    """Reports each check's name as it starts, and then its result."""
    logged = logging.handlers.BufferingHandler(sys.maxsize)
    logged.setLevel(logging.WARNING)
    logging.getLogger("absl").addHandler(logged)
    for name, check in checks:
        report({"name": name})
        start, result = time.perf_counter(), dict[str, Any](name=name, status="ok")
        try:
            result |= check() or {}
        except Exception as error:
            kind = "" if isinstance(error, CheckFailedError) else f"{type(error).__name__}: "
            result |= {"status": "failed", "remark": f"{kind}{error}"}
        if logged.buffer:
            result["warnings"] = list(dict.fromkeys(r.getMessage() for r in logged.buffer))
            result["status"] = result["status"].replace("ok", "warning")
            logged.flush()
        report({**result, "seconds": round(time.perf_counter() - start, 2)})
    logging.getLogger("absl").removeHandler(logged)


def main(group: str) -> None:
    """Runs a group with the folders on standard input."""
    with os.fdopen(os.dup(1), "w") as results:
        os.dup2(2, 1)  # Whatever a library prints stays out of the results.
        module = importlib.import_module(f"checkpoint_io.cli.doctor.of_{group}")
        checks = module.checks(Folders(*json.load(sys.stdin)))
        run_checks(checks, lambda line: print(json.dumps(line), file=results, flush=True))
