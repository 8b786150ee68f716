"""Kills, exits, forks, teams and memory. All but the teams run as real processes."""

import concurrent.futures
import contextlib
import itertools
import json
import sys
import textwrap
from unittest import mock

import pytest

import checkpoint_io as cio
from checkpoint_io.cluster.team import Team
from checkpoint_io.manager.manager import Manager
from checkpoint_io.manager.mirror import copying
from checkpoint_io.manager.retention import Retention
from checkpoint_io.runtime import background
from checkpoint_io.save.state import Capture, Savable
from checkpoint_io.transfer.sources import array_source
from tests.support.board import MemoryBoard
from tests.support.files import on_disk
from tests.support.processes import run_python
from tests.support.servers import open_store

PRELUDE = """
import atexit, json, os, sys, threading, time
import numpy as np
import checkpoint_io as cio
from checkpoint_io.manager.mirror import copying

local, mirror, options = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
manager_of = lambda **k: cio.TreeManager(local, 1, mirror=mirror, storage_options=options, **k)
send, arrived = copying.send, threading.Event()

def slowly(*arguments):
    arrived.set()
    time.sleep(0.3)
    send(*arguments)
"""


def run(code, local, mirror, options=None, check=True):
    source = PRELUDE + textwrap.dedent(code)
    return run_python(source, local, mirror, json.dumps(options), check=check)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "kills"), [("local", 10), ("moto", 3)])
def test_the_mirror_restores_after_kills_during_copies(kind, kills, request):
    store = open_store(request, kind)
    code = f"from harness import mirror_kills as k; print(k.count_losses({kills}, mirror, options))"
    mirror = store.folder.replace("[1]", "1")  # Stock TensorFlow would take that for a pattern.
    assert run(code, "", mirror, store.options).stdout == "0\n"


@pytest.mark.parametrize("kind", ["local", "moto"])
def test_an_exit_finishes_the_copy_of_a_background_save(places, kind, request):
    store = open_store(request, kind)
    code = """
        copying.send, manager = slowly, manager_of(enable_async=True)
        for step in (1, 2, 3):
            manager.save(step, {"w": np.full(3_000_000, step)})
        del manager
        raise KeyboardInterrupt
    """
    done = run(code, places.local, store.folder, store.options, check=False)
    assert cio.load(store.folder, storage_options=store.options)["w"][0] == 3, done.stderr
    assert on_disk(places.local) == [3]


def test_a_save_at_exit_is_copied(places):
    run("atexit.register(manager_of().save, 1, {'w': 1})", places.local, places.mirror)
    assert cio.load(places.mirror)["w"] == 1


def test_an_exit_does_not_wait_for_an_outage_to_end(places):
    places.mirror.write_text("in the way")
    done = run("manager_of().save(1, {'w': 1})", places.local, places.mirror, check=False)
    assert done.returncode == 1
    assert f"Shardwright: The mirror {places.mirror} is not up to date" in done.stderr


def test_a_failure_that_sync_has_raised_leaves_the_exit_status_alone(places):
    places.mirror.write_text("in the way")
    code = """
        manager = manager_of()
        manager.save(1, {"w": 1})
        try:
            manager.sync()
        except cio.CheckpointError:
            print("seen")
    """
    assert run(code, places.local, places.mirror).stdout == "seen\n"


def test_a_child_that_is_forked_during_a_copy_saves_and_exits(places):
    code = """
        copying.send, manager = slowly, manager_of()
        manager.save(1, {"w": 1})
        arrived.wait()
        read, write = os.pipe()
        if not os.fork():
            os.read(read, 1)
            manager.save(2, {"w": 2})
            sys.exit()
        manager.sync()
        assert cio.load(mirror)["w"] == 1
        os.write(write, b"!")
        assert os.wait()[1] == 0
    """
    run(code, places.local, places.mirror)
    assert cio.load(places.mirror)["w"] == 2 and on_disk(places.mirror) == [2]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_copy_stays_within_the_memory_bound(places, moto_store):
    code = """
        from harness.measuring import measure

        manager, tree = manager_of(memory_budget="32MiB"), {"w": np.ones(40 << 20, "f4")}
        manager.save(0, {"w": 0})
        manager.sync()
        print(measure(lambda: (manager.save(1, tree), manager.save(2, tree), manager.sync()))[1])
    """
    done = run(code, places.local, moto_store.folder, moto_store.options)
    assert float(done.stdout) < 32 + 64


class Worker(Savable):
    """One of a team of threads, with a manager of its own. The leader writes for all."""

    def __init__(self, rank, boards, places):
        self.rank, self.value, calls = rank, None, itertools.count()
        self.new_team = lambda: Team(boards(next(calls))[rank], 30)
        self.options = cio.CheckpointOptions()
        self.manager = Manager(
            str(places.local), "ckpt", Retention(1), self.options, mirror=places.mirror
        )

    def teams(self, timeout):
        return self.new_team

    def capture(self, context):
        return Capture([] if self.rank else [array_source("w", self.value, False)])

    def load(self, prefix):
        self.value = int(cio.load(prefix)["w"])


def test_the_leader_copies_and_shares_the_outcome_with_the_team(places, monkeypatch):
    # Threads stand for processes here, each of which has the queue of saves to itself.
    monkeypatch.setattr(background._queue, "lock", contextlib.nullcontext())

    def on_all(action):
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            return [f.exception() or f.result() for f in [pool.submit(action, w) for w in team]]

    def start():
        made = [MemoryBoard.for_team(2) for _ in range(20)]
        return [Worker(rank, made.__getitem__, places) for rank in range(2)]

    def save(worker, step):
        worker.value = step
        worker.manager.save(worker, worker.options, step, step, {})
        worker.manager.sync(worker.new_team)

    team = start()
    with mock.patch.object(copying, "send", wraps=copying.send) as send:
        assert on_all(lambda worker: save(worker, 1)) == [None, None]
        team[1].manager.sync()
    assert send.call_count == 1
    places.wipe()
    team = start()
    found = on_all(
        lambda w: (w.manager.restore(w.load, w.new_team), w.manager.checkpoints, w.value)
    )
    assert found == [(f"{places.mirror}/ckpt-1", [f"{places.mirror}/ckpt-1"], 1)] * 2
    with mock.patch.object(copying, "send", side_effect=OSError("no route")):
        assert ["no route" in str(e) for e in on_all(lambda w: save(w, 2))] == [True, True]
