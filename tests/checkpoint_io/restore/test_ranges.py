"""Which bytes a read asks for."""

import numpy as np
import pytest

from checkpoint_io.bundle.entries import StoredPiece, StoredTensor
from checkpoint_io.restore.ranges import Destination, PieceRead, chunks_of, merge
from sharding_policies import Box, dtypes

MIB = 1 << 20
WHOLE = Box((0, 0), (8, MIB))  # A row is a checksum block.


def read_of(*boxes, blocks=True, offset=0, shard=0, held=WHOLE):
    piece = StoredPiece(held, shard, offset, held.size, crc=1)
    if blocks:
        piece.block_crcs = bytes(4 * ((offset + held.size - 1) // MIB - offset // MIB))
    tensor = StoredTensor("w", dtypes.BY_NAME["uint8"], held.shape, [piece])
    return PieceRead(tensor, piece, [Destination(box, np.empty(box.shape, "u1")) for box in boxes])


def spans(chunks):
    return [(chunk.start / MIB, chunk.stop / MIB) for chunk in chunks]


@pytest.mark.parametrize(
    ("boxes", "expected"),
    [
        ([WHOLE], [(0, 4), (4, 8)]),
        ([Box((3, 0), (2, MIB))], [(3, 4), (4, 5)]),
        ([Box((6, 5), (1, 1))], [(6, 7)]),
        ([Box((1, 0), (2, 9))], [(1, 2), (2, 3)]),
        ([Box((0, 0), (1, 9)), Box((0, 9), (1, 9)), Box((7, 0), (1, 9))], [(0, 1), (7, 8)]),
    ],
)
def test_only_the_blocks_under_the_boxes_are_read_and_each_once(boxes, expected):
    assert spans(chunks_of(read_of(*boxes), 4 * MIB)) == expected


def test_blocks_follow_the_grid_of_the_file():
    assert spans(chunks_of(read_of(Box((0, 0), (1, MIB)), offset=MIB // 2), 4 * MIB)) == [(0.5, 2)]


def test_a_piece_with_one_checksum_is_read_whole_until_it_is_trusted():
    first, later = (read_of(Box((6, 0), (1, 9)), blocks=False) for _ in range(2))
    later.trusted = True
    assert spans(chunks_of(first, 4 * MIB)) == [(n, n + 1) for n in range(8)]
    assert spans(chunks_of(later, 4 * MIB)) == [(6, 7)]


def test_whole_blocks_go_straight_into_the_target():
    wanted = read_of(WHOLE)
    assert all(
        np.shares_memory(c.direct, wanted.destinations[0].out) for c in chunks_of(wanted, MIB)
    )
    assert [c.direct for c in chunks_of(read_of(Box((0, 1), (1, 9))), MIB)] == [None]


def test_neighbours_share_a_read_within_the_gap_and_the_size():
    small = Box((0,), (100,))
    places = [(0, 10), (0, 120), (0, 400), (1, 510), (1, 610), (1, 710), (1, 810)]
    reads = [read_of(small, shard=shard, offset=offset, held=small) for shard, offset in places]
    groups = merge([chunk for one in reads for chunk in chunks_of(one, MIB)], 350, gap_bytes=50)
    assert [[c.start for c in g] for g in groups] == [[10, 120], [400], [510, 610, 710], [810]]
