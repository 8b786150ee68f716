"""Tries what a commit needs of a folder or bucket."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from checkpoint_io.api.arrays import load, open_checkpoint, save
from checkpoint_io.api.tree_manager import TreeManager
from checkpoint_io.cli.doctor.checks import Check, Setting, WrongError, require_same
from checkpoint_io.runtime.parallel import Scratch
from checkpoint_io.storage import locate, scheme_of
from checkpoint_io.storage.local import files
from checkpoint_io.storage.local.locks import FileLock
from checkpoint_io.transfer.links import random_bits
from sharding_policies import BalancedPolicy, log

_ELEMENTS = 3 << 20


def checks(setting: Setting) -> Iterator[Check]:
    """The checks of a folder."""
    steps: dict[str, Callable[[Setting], Any]] = {
        "save, sync and read back": _round_trip,
        "replace a checkpoint while it is read": _replace,
        "reuse the files of an earlier checkpoint": _reuse,
        "list and delete checkpoints": _manage,
    }
    if not scheme_of(setting.folder):
        steps |= {"file locks": _locks, "direct I/O": _direct}
    for name, step in steps.items():
        yield name, functools.partial(step, setting)


def _save(setting: Setting, name: str, values: Any, **options: Any) -> str:
    prefix = os.path.join(setting.folder, name)
    save(prefix, {"values": values}, storage_options=setting.storage_options, **options)
    return prefix


def _load(setting: Setting, prefix: str) -> Any:
    return load(prefix, storage_options=setting.storage_options)["values"]


def _names(setting: Setting, start: str) -> list[str]:
    location = locate(setting.folder, setting.storage_options)
    return [name for name in location.storage.names(location.path) if name.startswith(start)]


def _round_trip(setting: Setting) -> None:
    values = random_bits("float32", (_ELEMENTS,))
    require_same(_load(setting, _save(setting, "plain", values)), values, "The checkpoint")


def _replace(setting: Setting) -> None:
    """Saves over one prefix, in as many shards and in another number, beside a reader."""
    prefix = _save(setting, "replaced", np.zeros(_ELEMENTS, np.int32), policy=BalancedPolicy(2))
    stop, faults = threading.Event(), list[str]()

    def read() -> None:
        while not stop.is_set() and not faults:
            try:
                if np.ptp(_load(setting, prefix)):
                    faults.append("it got a mixture of two checkpoints")
            except Exception as error:
                if "was replaced or deleted" not in str(error):  # That is a reader's fair answer.
                    faults.append(str(error))

    reader = threading.Thread(target=read)
    reader.start()
    try:
        for number, shards in enumerate((2, 3, 3), start=1):
            values = np.full(_ELEMENTS, number, np.int32)
            _save(setting, "replaced", values, policy=BalancedPolicy(shards))
    finally:
        stop.set()
        reader.join()
    if faults:
        raise WrongError(f"A reader met a checkpoint that was not whole: {faults[0]}")
    require_same(_load(setting, prefix), values, "The last checkpoint")
    if len(left := _names(setting, "replaced.data-")) != shards:
        raise WrongError(f"Files of the old checkpoints were left: {sorted(left)}")


def _reuse(setting: Setting) -> None:
    values = random_bits("float32", (_ELEMENTS,))
    base = _save(setting, "base", values)
    values[0] = 1
    prefix = _save(setting, "increment", values, base=base)
    require_same(_load(setting, prefix), values, "The incremental checkpoint")
    plan = open_checkpoint(prefix, storage_options=setting.storage_options).plan
    if not any(shard.reused for shard in plan.shards):
        log.warning("Files cannot be shared here, so incremental saves write everything.")


def _manage(setting: Setting) -> None:
    def manager() -> Any:
        return TreeManager(setting.folder, 2, storage_options=setting.storage_options)

    first = manager()
    for step in (1, 2, 3):
        first.save(step, {"step": np.array(step)})
    first.sync()
    if (steps := list(manager().steps)) != [2, 3] or _names(setting, "ckpt-1."):
        raise WrongError(f"Only the steps 2 and 3 should be left, but the folder has {steps}.")


def _locks(setting: Setting) -> None:
    os.makedirs(setting.folder, exist_ok=True)
    first, second = (FileLock(os.path.join(setting.folder, "lock")) for _ in range(2))
    try:
        if first.try_acquire() and second.try_acquire() and first.supported:
            log.warning("A lock does not keep others out here. Do not let jobs share a prefix.")
    finally:
        first.release()
        second.release()


def _direct(setting: Setting) -> Mapping[str, Any] | None:
    values, path = random_bits("uint8", (1 << 20,)), os.path.join(setting.folder, "direct")
    files.write_new(path, values.tobytes(), durable=True)
    found = files.read_direct(path, 0, values.size, Scratch())
    if found is None:
        return {"remark": "It is refused here, so files go through the page cache."}
    require_same(found, values, "A file that was read past the cache")
    return None
