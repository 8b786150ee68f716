import pytest

from checkpoint_io.restore import fetching

GIB = 1 << 30


@pytest.fixture
def share_direct(monkeypatch):
    """The share of 200 reads of a GiB that are direct, given the seconds of each kind of read."""
    now = [0.0]
    monkeypatch.setattr(fetching.time, "perf_counter", lambda: now[0])

    def run(repeats, cached, direct, stalled=()):
        bypass, count = fetching.Bypass(threads=1), 0
        for number in range(200):
            is_direct = bypass.pays(repeats)
            with bypass.timing(GIB, is_direct):
                now[0] += 100 if number in stalled else direct if is_direct else cached
            count += is_direct
        return count / 200

    return run


@pytest.mark.parametrize(
    ("repeats", "cached", "direct", "bypasses"),
    [
        (0, 1.0, 0.25, True),
        (0, 5.0, 5.0, False),  # A slow disk.
        (1, 1.0, 0.25, True),
        (1, 0.4, 0.25, False),  # Two reads past the cache take longer than one through it.
        (1, 50.0, 5.0, False),
    ],
)
def test_the_cache_is_bypassed_only_where_that_is_faster(
    repeats, cached, direct, bypasses, share_direct
):
    assert share_direct(repeats, cached, direct) == pytest.approx(int(bypasses), abs=0.02)


def test_one_stall_does_not_turn_off_direct_reads(share_direct):
    assert share_direct(0, 1.0, 0.25, stalled={1, 50}) == 1
