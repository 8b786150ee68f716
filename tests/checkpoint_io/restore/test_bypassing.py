import pytest

from checkpoint_io.restore import fetching

GIB = 1 << 30


@pytest.fixture
def share_past(monkeypatch):
    """The share of 200 reads of a GiB that go past the cache, given each way's seconds a read."""
    now = [0.0]
    monkeypatch.setattr(fetching.time, "perf_counter", lambda: now[0])

    def run(repeats, through, past, stalled=()):
        bypass, count = fetching.Bypass(threads=1), 0
        for number in range(200):
            is_past = bypass.pays(repeats)
            with bypass.timing(GIB, is_past):
                now[0] += 100 if number in stalled else past if is_past else through
            count += is_past
        return count / 200

    return run


@pytest.mark.parametrize(
    ("repeats", "through", "past", "passes"),
    [
        (0, 1.0, 0.25, True),
        (0, 5.0, 5.0, False),  # A slow disk.
        (1, 1.0, 0.25, True),
        (1, 0.4, 0.25, False),  # Two reads past the cache take longer than one through it.
        (1, 50.0, 5.0, False),
    ],
)
def test_the_cache_is_passed_only_where_that_pays(repeats, through, past, passes, share_past):
    assert share_past(repeats, through, past) == pytest.approx(int(passes), abs=0.02)


def test_one_stall_does_not_condemn_a_disk(share_past):
    assert share_past(0, 1.0, 0.25, stalled={1, 50}) == 1
