"""Object stores on 127.0.0.1, as fixtures. Set SHARDWRIGHT_MINIO to a minio program to add it."""

import dataclasses
import os
import secrets
import sys

import pytest

from tests import loopback
from tests.loopback import free_port

BUCKET = "checkpoints"
STORES = ["moto", "gcs", "minio"]


@dataclasses.dataclass
class Store:
    """A new folder in some storage, and the options that reach it."""

    kind: str
    folder: str
    options: dict | None = None

    def through(self, url):
        return dataclasses.replace(self, options={**self.options, "endpoint_url": url})


def _with_bucket(url):
    import s3fs

    s3fs.S3FileSystem(**loopback.s3_options(url)).call_s3("create_bucket", Bucket=BUCKET)
    return "s3", loopback.s3_options(url)


@pytest.fixture(scope="session")
def moto_server():
    port = free_port()
    with loopback.serving(
        [sys.executable, "-m", "moto.server", "-H127.0.0.1", f"-p{port}"], port
    ) as url:
        yield _with_bucket(url)


@pytest.fixture(scope="session")
def minio_server(tmp_path_factory):
    if not os.environ.get("SHARDWRIGHT_MINIO"):
        pytest.skip("SHARDWRIGHT_MINIO is not set")
    with loopback.minio(os.environ["SHARDWRIGHT_MINIO"], tmp_path_factory.mktemp("minio")) as url:
        yield _with_bucket(url)


@pytest.fixture(scope="session")
def gcs_server():
    port = free_port()
    command = [
        sys.executable,
        "-m",
        "gcp_storage_emulator",
        "start",
        "--host=127.0.0.1",
        f"--port={port}",
    ]
    with loopback.serving([*command, "--in-memory", f"--default-bucket={BUCKET}"], port) as url:
        yield "gs", {"endpoint_url": url, "token": "anon", "project": "test"}


def open_store(request, kind):
    if kind == "local":
        return Store(kind, str(request.getfixturevalue("tmp_path") / "run [1] é"))
    scheme, options = request.getfixturevalue(f"{kind}_server")
    return Store(kind, f"{scheme}://{BUCKET}/{secrets.token_hex(4)}/run [1] é", options)


@pytest.fixture(params=["local", *STORES])
def store(request):
    return open_store(request, request.param)


@pytest.fixture(params=STORES)
def remote(request):
    return open_store(request, request.param)


@pytest.fixture
def moto_store(request):
    return open_store(request, "moto")
