import random

import numpy as np
import pytest

from sharding_policies import geometry
from sharding_policies.cover import find_cover_fault
from sharding_policies.geometry import Box, BoxIndex
from sharding_policies.sizes import format_size, parse_size
from sharding_policies.slice_spec import format_spec, parse_spec


def random_box(rng, outer):
    start = [low + rng.randrange(n) for low, n in zip(outer.start, outer.shape, strict=True)]
    return Box(
        start, [rng.randint(1, end - low) for low, end in zip(start, outer.stop, strict=True)]
    )


def random_tiling(rng, box, depth=4):
    axis = rng.randrange(len(box.shape))
    if not depth or box.shape[axis] == 1:
        return [box]
    at = rng.randrange(1, box.shape[axis])
    first, second, start = list(box.shape), list(box.shape), list(box.start)
    first[axis], second[axis], start[axis] = at, box.shape[axis] - at, box.start[axis] + at
    halves = (Box(box.start, first), Box(start, second))
    return [tile for half in halves for tile in random_tiling(rng, half, depth - 1)]


def test_cover_check_agrees_with_counting_elements():
    rng = random.Random(0)
    for _ in range(1500):
        rank = rng.randint(1, 4)
        region = Box(
            [rng.randrange(3) for _ in range(rank)], [rng.randint(1, 5) for _ in range(rank)]
        )
        boxes = random_tiling(rng, region)
        if rng.random() < 0.5:
            boxes.pop(rng.randrange(len(boxes)))
        if rng.random() < 0.5:
            boxes.append(random_box(rng, region))
        counts = np.zeros(region.shape, int)
        for box in boxes:
            counts[geometry.index_in(box, region)] += 1
        fault = find_cover_fault(region, boxes)
        assert (fault is None) == (counts == 1).all()
        if fault:
            blamed = counts[geometry.index_in(fault.box, region)]
            assert blamed.size
            assert (blamed > 1).all() if fault.repeated else (blamed == 0).all()


def test_runs_list_a_flat_range_in_order():
    rng, outer = random.Random(1), Box((2, 0, 1), (3, 4, 5))
    numbers = np.arange(outer.size).reshape(outer.shape)
    for _ in range(300):
        first, last = sorted(rng.sample(range(outer.size + 1), 2))
        runs = list(geometry.runs(outer, first, last))
        assert len(runs) <= 5
        listed = [n for run in runs for n in numbers[geometry.index_in(run, outer)].flat]
        assert listed == list(range(first, last))


def test_box_index_finds_what_trying_all_finds():
    rng, outer = random.Random(2), geometry.whole((30, 30))
    boxes = [random_box(rng, outer) for _ in range(60)]
    index = BoxIndex(boxes)
    for _ in range(100):
        probe = random_box(rng, outer)
        expected = {i for i, box in enumerate(boxes) if geometry.intersect(box, probe)}
        assert {i for i, _ in index.overlapping(probe)} == expected


def test_slice_specs():
    assert parse_spec("8 4 2,3:-") == ((8, 4), Box((2, 0), (3, 4)))
    assert format_spec((8, 4), Box((2, 0), (3, 4))) == "8 4 2,3:0,4"
    assert format_spec((8, 4), geometry.whole((8, 4))) == ""
    with pytest.raises(ValueError, match="not a slice spec"):
        parse_spec("8 4 2,3")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("500MB", 500_000_000),
        ("1.5 GiB", 3 << 29),
        ("2gb", 2_000_000_000),
        (" 64 kib\n", 65536),
        ("1.1MB", 1_100_000),
        ("5\N{NO-BREAK SPACE}MB", 5_000_000),
        ("1e6", 1_000_000),
        ("1_000", 1000),
        (np.int64(7), 7),
        (5e8, 500_000_000),
    ],
)
def test_sizes(text, expected):
    assert parse_size(text, "size") == expected


@pytest.mark.parametrize(
    "bad", [0, -1, "0MB", "-5MB", "", "MB", "big", "1,5GB", "500M", 1.5, float("nan"), float("inf")]
)
def test_bad_sizes_name_the_argument(bad):
    with pytest.raises(ValueError, match="the_cap"):
        parse_size(bad, "the_cap")


@pytest.mark.parametrize("bad", [None, True, [1], b"1MB"])
def test_sizes_of_other_types(bad):
    with pytest.raises(TypeError, match="the_cap"):
        parse_size(bad, "the_cap")


def test_format_size():
    assert [format_size(n) for n in (0, 1023, 1536, 5 << 30)] == [
        "0 B",
        "1023 B",
        "1.5 KiB",
        "5.0 GiB",
    ]
