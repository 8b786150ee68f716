"""Saving numbered versions at a local prefix, and interrupting those saves."""

import os

import numpy as np
import pytest

import checkpoint_io as cio
import sharding_policies as sp
from checkpoint_io.storage.local.store import LocalStorage
from tests.support.stock import stock_load

OPERATIONS = (
    "open",
    "write",
    "fsync",
    "pwrite",
    "replace",
    "link",
    "unlink",
    "mkdir",
    "rmdir",
    "listdir",
)


def save(prefix, version, shards=2, size=600_000, **settings):
    arrays = {key: np.full(size, version, "i4") for key in "ab"}
    return cio.save(prefix, arrays, policy=sp.BalancedPolicy(shards), **settings)


def version_at(prefix):
    """The version that both readers find whole, or None if there is no checkpoint."""
    if not os.path.exists(prefix + ".index"):
        return None
    arrays = [*stock_load(prefix).values(), *cio.load(prefix).values()]
    (version,) = {int(end) for array in arrays for end in (array.min(), array.max())}
    return version


def usual_names(shards, base="ckpt"):
    return [*(f"{base}.data-{i:05d}-of-{shards:05d}" for i in range(shards)), f"{base}.index"]


class Tripwire:
    """Calls `action(name, args)` before each storage operation, while it is entered."""

    def __init__(self, action):
        self.action, self.patch, self.busy = action, pytest.MonkeyPatch(), False

    def __enter__(self):
        self.patch.setattr(LocalStorage, "write_threads", 1)
        for name in OPERATIONS:
            if hasattr(os, name):
                self.patch.setattr(os, name, self.wrap(name, getattr(os, name)))

    def __exit__(self, *_):
        self.patch.undo()

    def wrap(self, name, real):
        def wrapper(*args, **kwargs):
            if not self.busy:
                self.busy = True
                try:
                    self.action(name, args)
                finally:
                    self.busy = False
            return real(*args, **kwargs)

        return wrapper
