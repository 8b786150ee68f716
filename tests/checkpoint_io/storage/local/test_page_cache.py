import os
import re
import subprocess
import sys

import numpy as np
import pytest

from checkpoint_io.storage.local import page_cache
from checkpoint_io.storage.local.store import LocalStorage

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Linux's page cache")
MIB = 1 << 20
DATA = np.random.default_rng(0).bytes(9 * MIB)


@pytest.fixture
def cold(tmp_path):
    """An open file that is not in the cache."""
    with open(tmp_path / "file", "w+b", buffering=0) as file:
        file.write(DATA)
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        yield file


def fetched_by(action):
    def total():
        with open("/proc/thread-self/io") as file:
            return int(dict(line.split(": ") for line in file)["read_bytes"])

    before = total()
    action()
    return total() - before


def test_it_fetches_the_huge_pages_under_a_range_and_no_others(cold):
    kernel = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    kind = subprocess.check_output(["stat", "-f", "-c", "%t", cold.name], text=True).strip()
    if (
        kernel < (5, 18)
        or kind != "ef53"
        or not os.path.isdir("/sys/kernel/mm/transparent_hugepage")
    ):
        pytest.skip("This needs ext4, on a kernel that reads ahead in huge pages.")
    page_cache.prefetch(cold.fileno(), 8 * MIB, 2 * MIB)  # Loads what the first call needs.
    fetched = fetched_by(lambda: page_cache.prefetch(cold.fileno(), 3 * MIB, 2 * MIB))
    assert fetched == 4 * MIB
    assert not fetched_by(lambda: page_cache.prefetch(cold.fileno(), 2 * MIB, 4 * MIB))
    assert not fetched_by(lambda: page_cache.prefetch(cold.fileno(), 0, MIB))


@pytest.mark.parametrize("offset", [7 * MIB, 9 * MIB, 64 * MIB])
def test_a_read_past_the_end_is_an_error_and_no_signal(offset, cold):
    with pytest.raises(EOFError):
        LocalStorage().read_into(cold.name, offset, [bytearray(4 * MIB)])


@pytest.mark.parametrize("refused", ["mmap", "mincore", "madvise"])
def test_reads_work_where_the_hint_is_refused(refused, cold, monkeypatch):
    failure = page_cache._FAILED if refused == "mmap" else -1
    monkeypatch.setattr(page_cache._libc(), refused, lambda *_: failure)
    assert LocalStorage().read(cold.name, 5, 8 * MIB) == DATA[5 : 8 * MIB + 5]
    with open("/proc/self/maps") as maps:
        assert cold.name not in maps.read()
