"""Mixes saves, background saves and restores with reading threads, signals and forks.

Every result is compared bit for bit. The seed fixes the operations and the timers, but not how
the threads interleave.
"""

import collections
import faulthandler
import gc
import os
import random
import signal
import tempfile
import threading
import time

import numpy as np
import tensorflow as tf

import checkpoint_io as cio
import sharding_policies as sp

SHAPES = {"table": (2400, 256), "kernel": (300, 300), "bias": (7,)}
NOISE = {name: np.random.default_rng(0).integers(0, 1 << 30, s, "i4") for name, s in SHAPES.items()}
SUFFIX = "/.ATTRIBUTES/VARIABLE_VALUE"


def version_of(name, values):
    """A version's values are the noise plus its number, so that any mixture shows."""
    offsets = np.asarray(values) - NOISE[name]
    if offsets.min() != offsets.max():
        raise AssertionError(f"{name} mixes versions {offsets.min()} to {offsets.max()}")
    return int(offsets.min())


def require(versions, allowed, what):
    if len(set(versions)) != 1 or versions[0] not in allowed:
        raise AssertionError(f"{what} has the versions {versions}, not one of {allowed}")
    return versions[0]


class Model:
    def __init__(self):
        self.variables = {name: tf.Variable(noise) for name, noise in NOISE.items()}
        self.checkpoint = cio.Checkpoint(**self.variables)

    def versions(self):
        return [version_of(name, variable.numpy()) for name, variable in self.variables.items()]


class Stress:
    def __init__(self, folder, rng):
        self.folder, self.rng = folder, rng
        self.trained, self.served, self.swapped = Model(), Model(), Model()
        self.idle = Model().checkpoint  # A handler may come in the middle of an update.
        self.manager = cio.CheckpointManager(self.trained.checkpoint, folder, 2)
        self.version, self.counts, self.failures = 0, collections.Counter(), []
        self.stored = {self.trained.checkpoint.write(f"{folder}/{name}"): 0 for name in "ab"}
        self.interrupting = self.handling = self.ended = False

    def train(self):
        """Adds one to every element, with a dense or a sparse update."""
        self.version += 1
        for variable in self.trained.variables.values():
            ones = tf.ones_like(variable)
            if self.rng.random() < 0.5:
                variable.assign_add(ones)
            else:
                variable.scatter_add(tf.IndexedSlices(ones, tf.range(len(ones))))

    def options(self, **more):
        policy = self.rng.choice([None, sp.MaxShardSizePolicy("1MB"), sp.BalancedPolicy(3)])
        budget, durable = self.rng.choice(["2MiB", "256MiB"]), self.rng.random() < 0.2
        return cio.CheckpointOptions(policy=policy, memory_budget=budget, durable=durable, **more)

    def check_file(self, prefix, allowed):
        self.trained.checkpoint.sync()
        stock = tf.train.load_checkpoint(prefix)
        versions = [version_of(name, stock.get_tensor(name + SUFFIX)) for name in SHAPES]
        return require(versions, allowed, prefix)

    def save(self):
        prefix, later = self.rng.choice(list(self.stored)), self.rng.random() < 0.5
        self.trained.checkpoint.write(prefix, self.options(enable_async=later))
        self.stored[prefix] = self.version
        self.train()

    def managed_save(self):
        version = self.version
        prefix = self.manager.save(options=self.options(enable_async=self.rng.random() < 0.5))
        self.train()
        self.check_file(prefix, [version])

    def restore(self):
        prefix, in_place = self.rng.choice(list(self.stored)), self.rng.random() < 0.5
        model = self.served if in_place else self.swapped
        options = self.options(in_place=in_place, verify_first=self.rng.random() < 0.5)
        model.checkpoint.restore(prefix, options).assert_nontrivial_match()
        require(model.versions(), [self.check_file(prefix, [self.stored[prefix]])], "a restore")

    def interrupted_save(self):
        prefix, options = self.rng.choice(list(self.stored)), self.options()
        arrays = cio.load(prefix)
        arrays |= {name + SUFFIX: noise + self.version for name, noise in NOISE.items()}
        try:
            signal.setitimer(signal.ITIMER_REAL, 0)
            self.interrupting = True
            signal.setitimer(signal.ITIMER_REAL, self.rng.uniform(1e-5, 0.01))
            cio.save(prefix, arrays, policy=options.policy, durable=options.durable)
            self.interrupting = False
        except KeyboardInterrupt:
            self.counts["interrupts"] += 1
        self.stored[prefix] = self.check_file(prefix, [self.stored[prefix], self.version])

    def fork(self):
        """The child saves arrays in the same folder, perhaps beside a background save."""
        signal.setitimer(signal.ITIMER_REAL, 0)
        self.save()
        if not (child := os.fork()):
            status = 1
            try:
                arrays = {"kernel": NOISE["kernel"] + self.version}
                loaded = cio.load(cio.save(f"{self.folder}/child", arrays, durable=False))
                status = (
                    version_of("kernel", loaded["kernel"]) != self.version or not gc.isenabled()
                )
            finally:
                os._exit(status)
        if os.waitpid(child, 0)[1]:
            raise AssertionError("a forked child failed")

    def on_signal(self, *_):
        if self.interrupting and not self.handling:
            self.interrupting = False
            raise KeyboardInterrupt
        if not self.handling:
            self.handling = True
            prefix = self.idle.write(f"{self.folder}/emergency")
            self.check_file(prefix, [0])
            self.counts["saves in a handler"] += 1
            self.handling = False

    def read(self, model, whole):
        try:
            while not self.ended:
                for name, variable in model.variables.items():
                    tf.gather(variable, [0, 5])
                    if whole:
                        tensor = variable.read_value_no_copy()
                        first = version_of(name, tensor)
                        time.sleep(0.002)
                        require([version_of(name, tensor)], [first], "a tensor that was read")
                time.sleep(0.01)
        except BaseException as error:
            self.failures.append(error)

    def run(self, steps):
        readings = [(self.trained, False), (self.served, False), (self.swapped, True)]
        readers = [threading.Thread(target=self.read, args=reading) for reading in readings]
        operations = [self.save, self.managed_save, self.restore, self.interrupted_save, self.fork]
        signal.signal(signal.SIGALRM, self.on_signal)
        self.handling = True
        for operation in operations:  # Python cannot re-enter an import, so finish those first.
            operation()
        self.handling = False
        for reader in readers:
            reader.start()
        try:
            for _ in range(steps):
                faulthandler.dump_traceback_later(120, exit=True)
                (operation,) = self.rng.choices(operations, [4, 2, 6, 3, 1])
                signal.setitimer(signal.ITIMER_REAL, self.rng.uniform(1e-5, 0.1))
                operation()
                self.counts[operation.__name__.replace("_", " ") + "s"] += 1
                if self.failures:
                    raise self.failures[0]
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            faulthandler.cancel_dump_traceback_later()
            self.ended = True
            for reader in readers:
                reader.join()
        self.manager.sync()
        if leftovers := [name for name in os.listdir(self.folder) if name.startswith(".")]:
            raise AssertionError(f"{leftovers} were left behind")


def run(steps, seed=0):
    """Returns the count of each kind of event. Raises if any bit is wrong."""
    with tempfile.TemporaryDirectory() as folder:
        stress = Stress(folder, random.Random(seed))
        stress.run(steps)
    return stress.counts
