import numpy as np

from checkpoint_io.transfer.links import tiles
from sharding_policies import geometry
from sharding_policies.geometry import Box


def test_tiles_have_one_shape_stay_inside_and_give_the_box_in_order():
    rng = np.random.default_rng(0)
    for _ in range(500):
        shape = rng.integers(1, 9, rng.integers(0, 5))
        held = Box(rng.integers(0, 4, len(shape)), shape)
        offset = rng.integers(0, shape)
        box = Box(offset + held.start, rng.integers(1, shape - offset + 1))
        values, most = np.arange(held.size).reshape(held.shape), int(rng.integers(1, 60))
        found = list(tiles(box, held, most))
        assert len({tile.box.shape for tile in found}) == 1
        for tile in found:
            assert tile.box.size <= most
            assert geometry.contains(held, tile.box) and geometry.contains(tile.box, tile.used)
        used = [values[geometry.index_in(tile.used, held)].ravel() for tile in found]
        assert (
            np.concatenate(used).tolist() == values[geometry.index_in(box, held)].ravel().tolist()
        )
