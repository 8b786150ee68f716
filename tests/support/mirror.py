"""A manager with a mirror, and a way to stall its copies."""

import contextlib
import os
import shutil
import threading
from unittest import mock

import tensorflow as tf

import checkpoint_io as cio
from checkpoint_io.manager.mirror import copying
from tests.support.files import VALUE, on_disk


class Places:
    """A local folder and its mirror."""

    def __init__(self, root):
        self.local, self.mirror = root / "local", root / "mirror"

    def manager(self, max_to_keep=3, **settings):
        settings = {"directory": self.local, "mirror": self.mirror, **settings}
        return cio.CheckpointManager(
            cio.Checkpoint(v=tf.Variable(0)), max_to_keep=max_to_keep, **settings
        )

    def resumed(self, *arguments, **settings):
        manager = self.manager(*arguments, **settings)
        manager.restore_or_initialize()
        return manager

    def wipe(self):
        shutil.rmtree(self.local)

    def in_mirror(self):
        """By its number, the value that stock TensorFlow reads from each checkpoint."""
        return {n: stock_value(f"{self.mirror}/ckpt-{n}") for n in on_disk(self.mirror)}

    def files_in_mirror(self):
        return {path.name: path.read_bytes() for path in self.mirror.iterdir()}


def stock_value(path):
    return int(tf.train.load_checkpoint(os.fspath(path)).get_tensor(f"v{VALUE}"))


def value(manager):
    return int(manager.checkpoint.v)


def save(manager, *steps, losses=None, add=0, sync=True):
    """Saves each step under its own number, with `add` more than that as the value."""
    for step in steps:
        manager.checkpoint.v.assign(step + add)
        manager.save(step, **({"metrics": {"loss": losses[step]}} if losses else {}))
        if sync:
            manager.sync()


@contextlib.contextmanager
def stalled():
    """Holds every copy at its start. Yields a function that waits for one to get there."""
    arrived, free, send = threading.Event(), threading.Event(), copying.send

    def hold(*arguments):
        arrived.set()
        assert free.wait(60)
        send(*arguments)

    with mock.patch.object(copying, "send", hold):
        try:
            yield lambda: arrived.wait(60)
        finally:
            free.set()
