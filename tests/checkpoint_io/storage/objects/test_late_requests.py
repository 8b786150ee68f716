"""A request that is repeated, or delivered after its successors, damages no checkpoint."""

import itertools
import random
import time

import numpy as np
import pytest

import checkpoint_io as cio
import sharding_policies as sp
from checkpoint_io.bundle import state_file
from checkpoint_io.storage import leases, locate
from checkpoint_io.storage.objects import claims
from checkpoint_io.storage.objects import store as objects
from harness.loopback import Proxy
from tests.support.servers import open_store
from tests.support.stores import leftovers, names, save, value_at

pytestmark = pytest.mark.usefixtures("no_backoff")

READS = ("GET", "HEAD")


@pytest.fixture
def history(remote, monkeypatch):
    """Saves version n to one prefix. Its large file is uploaded in parts, or copied if n is odd."""
    part = 5 << 20 if remote.kind in ("moto", "minio") else 1 << 20
    monkeypatch.setattr(objects, "_PART_BYTES", part)
    storage, prefix = locate(remote.folder, remote.options).storage, f"{remote.folder}/ckpt"

    def arrays(version):
        return {"big": np.full(part + 9, version // 2, "u1"), "small": np.full(9, version, "u1")}

    class History:
        def save(self, version, through):
            policy, base = sp.MaxShardSizePolicy(part + 9), prefix if version % 2 else None
            cio.save(
                prefix, arrays(version), policy=policy, base=base, storage_options=through.options
            )
            state = locate(prefix, through.options).storage
            state.update(f"{remote.folder}/{state_file.NAME}", lambda: bytes([version]), True)

        def check(self, version):
            loaded = cio.load(prefix, storage_options=remote.options)
            assert all(np.array_equal(loaded[key], value) for key, value in arrays(version).items())
            assert storage.read_whole(f"{remote.folder}/{state_file.NAME}") == bytes([version])

    return History()


@pytest.mark.parametrize(
    "fault", [pytest.param("hold", marks=pytest.mark.oldest_clients), "repeat"]
)
def test_every_request_again_after_each_later_save(proxied, history, fault):
    proxy, store = proxied
    history.save(2, store)
    seen = {}

    def meddle(method, path):  # Each first try, since a held request is sent again at once.
        seen[method, path] = not seen.get((method, path)) or fault == "repeat"
        return fault if method not in READS and seen[method, path] else None

    proxy.meddle = meddle
    for version, order in [(3, 1), (4, -1)]:
        history.save(version, store)
        for request in proxy.held[::order]:
            proxy.deliver(request)
        history.check(version)
    assert len(proxy.held) > 20
    proxy.meddle = lambda *_: None
    for version, order in [(6, 1), (8, -1)]:
        history.save(version, store)
        for request in proxy.held[::order]:
            proxy.deliver(request)
        history.check(version)


@pytest.mark.slow
def test_every_request_is_delayed_and_loses_its_first_answer(proxied, history):
    proxy, store = proxied
    history.save(2, store)
    seen, delays = {}, random.Random(0)

    def meddle(method, path):
        time.sleep(delays.uniform(0, 0.005))  # Requests that are made together change places.
        seen[method, path] = not seen.get((method, path))
        return "drop" if seen[method, path] else None

    proxy.meddle = meddle
    for version in (3, 4):
        history.save(version, store)
        history.check(version)
    assert len(names(store)) == 4


@pytest.mark.slow
@pytest.mark.parametrize("remote", ["gcs", "minio", "azure"], indirect=True)
def test_each_request_alone_is_overtaken_by_its_successors(proxied, history):
    """The held request arrives after each of those that follow it, in this save and the next."""
    proxy, store = proxied
    history.save(2, store)
    for turn in itertools.count():
        numbers = itertools.count()

        def meddle(method, path, turn=turn, numbers=numbers):
            if method in READS:
                return None
            number = next(numbers)
            if number > turn + 1:
                proxy.deliver(proxy.held[0])
            return "hold" if number == turn else None

        proxy.held.clear()
        proxy.meddle = meddle
        history.save(4 + 2 * turn, store)
        if not proxy.held:
            break
        proxy.deliver(proxy.held[0])
        history.check(4 + 2 * turn)
    assert turn > 10


@pytest.mark.oldest_clients
def test_a_late_delete_keeps_equal_values_saved_since(proxied, warnings_logged):
    proxy, store = proxied
    save(store, 1)
    tries = itertools.cycle(["hold", None])
    proxy.meddle = lambda method, path: (
        next(tries) if method == "DELETE" or path.endswith("?delete") else None
    )
    locate(store.folder, store.options).storage.delete(f"{store.folder}/ckpt")
    proxy.meddle = lambda *_: None
    assert names(store) == []
    save(store, 1)
    for request in proxy.held:
        # MinIO ignores the condition on a delete, and there is no other name for the index.
        if store.kind != "minio" or b".index" not in request.body:
            proxy.deliver(request)
    assert value_at(store) == 1
    warned = ["sent again" in text for text in warnings_logged()]
    assert warned == ([True] if store.kind in ("moto", "minio") else [])


def test_late_requests_of_a_failed_save_do_not_damage_the_next(proxied):
    proxy, store = proxied

    def interrupt(*_):
        raise KeyboardInterrupt

    save(store, 1)
    proxy.meddle = lambda method, path: None if method in READS else "repeat"
    with pytest.raises(KeyboardInterrupt):
        save(store, 2, progress=interrupt)
    proxy.meddle = lambda *_: None
    save(store, 3)
    for request in proxy.held:
        # Unless the client has sent it again, only MinIO would carry out a repeated delete.
        if store.kind != "minio" or not request.path.endswith("?delete"):
            proxy.deliver(request)
    assert value_at(store) == 3


def test_an_index_that_may_still_arrive_keeps_its_files(proxied):
    proxy, store = proxied
    save(store, 1)
    proxy.edit = lambda request: (
        (proxy.held.append(request), (403, "AccessDenied"))[1]
        if request.method not in READS and b".index" in request.path.encode() + request.body[:300]
        else request
    )
    with pytest.raises(cio.CheckpointError):
        save(store, 2)
    proxy.edit = lambda request: request
    save(store, 3, name="other")
    assert value_at(store) == 1
    proxy.deliver(proxy.held[0])
    assert value_at(store) == 2
    save(store, 4)
    assert (value_at(store), len(names(store)), leftovers(store)) == (4, 4, [])


def test_a_stalled_writer_does_not_write_over_its_successor(remote, monkeypatch):
    storage, prefix = locate(remote.folder, remote.options).storage, f"{remote.folder}/ckpt"
    stalled = storage.begin(prefix, 1, True)
    with monkeypatch.context() as patch:
        patch.setattr(claims, "LEASE_SECONDS", -1)
        save(remote, 1, name="other")
    save(remote, 2)
    assert "ckpt.data-00000-of-00001" in names(remote)
    with pytest.raises(OSError, match="stalled for so long"):
        stalled.create(0, 40).write(0, np.zeros(40, "u1"))
    with pytest.raises(OSError, match="stalled for so long"):
        stalled.commit(lambda count: b"index")
    stalled.close()
    assert (value_at(remote), leftovers(remote)) == (2, [])


def test_a_claim_is_renewed(request, monkeypatch):
    monkeypatch.setattr(leases, "RENEW_SECONDS", 0.01)
    store = open_store(request, "moto")
    with Proxy(store.url) as proxy:

        def wait_for_renewals(*_):
            proxy.log.clear()
            while sum(entry[0] == "PUT" for entry in proxy.log) < 2:
                time.sleep(0.01)

        save(store.through(proxy.url), 1, progress=wait_for_renewals)
    assert (value_at(store), leftovers(store)) == (1, [])
