"""Stores that differ from S3's general buckets, imitated by a proxy in front of moto or MinIO."""

import threading
import urllib.parse

import numpy as np
import pytest

import checkpoint_io as cio
import sharding_policies as sp
from checkpoint_io.storage import locate
from checkpoint_io.storage.objects import buckets
from tests.support.stores import leftovers, names, save, value_at

CONDITIONS = ("If-Match", "If-None-Match")
PARTS = 9 << 18  # So many values take two parts.

on_s3 = pytest.mark.parametrize("remote", ["moto", "minio"], indirect=True)
on_moto = pytest.mark.parametrize("remote", ["moto"], indirect=True)  # It checks no signature.


def query(request):
    return dict(urllib.parse.parse_qsl(request.path.partition("?")[2], keep_blank_values=True))


def refuses_conditions(request):
    is_conditional = any(name in request.headers for name in CONDITIONS)
    return (501, "NotImplemented") if is_conditional or b"</Key><ETag>" in request.body else request


def ignores_conditions(request):
    return request._replace(
        headers={k: v for k, v in request.headers.items() if k not in CONDITIONS}
    )


def matches_no_etag(request):
    return (412, "PreconditionFailed") if "If-Match" in request.headers else request


def requires_md5(request):
    lacks = "delete" in query(request) and "Content-MD5" not in request.headers
    return (400, "MissingContentMD5") if lacks else request


def lists_only_folders(request):
    is_refused = query(request).get("prefix", "/")[-1:] not in ("/", "")
    return (400, "InvalidRequest") if is_refused or "Content-MD5" in request.headers else request


@on_moto
@pytest.mark.parametrize(
    ("dialect", "is_weaker"),
    [
        (refuses_conditions, True),
        (ignores_conditions, True),
        (matches_no_etag, True),
        (requires_md5, False),
        (lists_only_folders, False),
    ],
)
def test_saves_work_and_leave_nothing(proxied, dialect, is_weaker, warnings_logged):
    proxy, store = proxied
    proxy.edit = dialect

    def interrupt(*_):
        raise KeyboardInterrupt

    save(store, 1, policy=sp.BalancedPolicy(2))
    with pytest.raises(KeyboardInterrupt):
        save(store, 2, 2 * PARTS, progress=interrupt, memory_budget="8MiB")
    save(store, 3, PARTS)
    assert (value_at(store), len(names(store)), leftovers(store)) == (3, 2, [])
    assert ["no conditional writes" in text for text in warnings_logged()] == [True] * is_weaker


@on_moto
def test_without_conditions_a_live_writer_keeps_its_files(proxied):
    proxy, store = proxied
    proxy.edit = refuses_conditions
    save(store, 1, progress=lambda *_: save(store, 2))
    assert (value_at(store), len(names(store)), leftovers(store)) == (1, 2, [])


@on_moto
def test_a_transient_refusal_turns_no_condition_off(proxied, warnings_logged):
    proxy, store = proxied
    proxy.edit = lambda r: (400, "ExpiredToken") if "If-None-Match" in r.headers else r
    with pytest.raises(cio.CheckpointError, match="Check the permissions or credentials"):
        save(store, 1)
    assert (names(store), warnings_logged()) == ([], [])


@on_s3
@pytest.mark.parametrize("algorithm", ["CRC32", "SHA256"])
@pytest.mark.oldest_clients
def test_each_part_reports_the_chosen_checksum(proxied, algorithm):
    proxy, store = proxied
    sent = []
    proxy.edit = lambda request: sent.append(request) or request
    store.options["s3_additional_kwargs"] = {"ChecksumAlgorithm": algorithm}
    save(store, 7, PARTS)
    (ending,) = [r for r in sent if r.method == "POST" and "uploadId" in query(r)]
    assert (value_at(store), ending.body.count(f"<Checksum{algorithm}>".encode())) == (7, 2)


@on_moto
def test_a_vanished_upload_is_not_taken_for_an_older_object_of_its_size(proxied):
    proxy, store = proxied
    prefix = save(store, 1)
    storage = locate(prefix, store.options).storage
    storage.update(f"{prefix}.data-00000-of-00002", lambda: bytes(4 * PARTS), True)
    proxy.edit = lambda r: (
        (404, "NoSuchUpload") if r.method == "POST" and "uploadId" in query(r) else r
    )
    with pytest.raises(cio.CheckpointError, match="NoSuchUpload"):
        save(store, 2, PARTS)
    assert value_at(store) == 1


@on_moto
@pytest.mark.parametrize("size", [99, PARTS])
def test_an_upload_that_is_stored_short_is_refused(proxied, size):
    proxy, store = proxied
    save(store, 1)

    def shorten(request):
        if request.method != "PUT" or ".data-" not in request.path:
            return request
        length = {"Content-Length": str(len(request.body) - 1)}
        return request._replace(body=request.body[:-1], headers={**request.headers, **length})

    proxy.edit = shorten
    with pytest.raises(cio.CheckpointError, match="was stored with the size"):
        save(store, 2, size)
    assert (value_at(store), len(names(store)), leftovers(store)) == (1, 2, [])


@pytest.mark.parametrize("remote", ["gcs", "minio", "azure"], indirect=True)
@pytest.mark.parametrize("size", [pytest.param(999, marks=pytest.mark.oldest_clients), PARTS])
def test_a_byte_that_changes_on_the_way_is_never_committed(proxied, size, no_backoff):
    proxy, store = proxied
    save(store, 1)
    pattern = np.full(99, 2, "i4").tobytes()
    proxy.edit = lambda r: r._replace(body=r.body.replace(pattern, b"\3" + pattern[1:], 1))
    if store.kind == "minio":
        store.options["config_kwargs"] = {"retries": {"total_max_attempts": 1}}
    with pytest.raises(cio.CheckpointError, match="Could not save"):
        save(store, 2, size)
    assert value_at(store) == 1


@on_s3
@pytest.mark.parametrize("setting", ["when_supported", "when_required"])
@pytest.mark.oldest_clients
def test_every_upload_has_a_checksum(proxied, setting):
    proxy, store = proxied
    sent = []
    proxy.edit = lambda request: sent.append(request) or request
    store.options["config_kwargs"] = {"request_checksum_calculation": setting}
    save(store, 1, PARTS)
    header = "x-amz-checksum-crc32" if setting == "when_supported" else "Content-MD5"
    assert {header in request.headers for request in sent if request.method == "PUT"} == {True}


@pytest.mark.oldest_clients
def test_a_silent_server_times_out(proxied, monkeypatch, no_backoff):
    proxy, store = proxied
    save(store, 1)
    over = threading.Event()
    proxy.meddle = lambda *_: over.wait(60) and "refuse"
    monkeypatch.setattr(buckets, "DEADLINE_SECONDS", 0.2)
    if store.kind == "azure":
        store.options["read_timeout"] = 0.03
    for action in (lambda: save(store, 2), lambda: value_at(store)):
        with pytest.raises(cio.CheckpointError, match=r"(?i)time(d )?out"):
            action()
    over.set()
