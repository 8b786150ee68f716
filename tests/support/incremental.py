"""Making and checking incremental saves."""

import numpy as np

import checkpoint_io as cio
from tests.support.arrays import bits, noise
from tests.support.stock import stock_load


def model(rows=3072):
    """A table of 4 KiB rows, frozen weights and a small trained one."""
    return {
        "table": noise([rows, 1024], "i4"),
        "frozen": noise([100, 333], seed=1),
        "trained": np.zeros(1000, "f4"),
    }


def save(prefix, arrays, base=None, **settings):
    """Without a base, a first incremental save."""
    return cio.save(str(prefix), arrays, base=base or prefix, **{"durable": False, **settings})


def plan_of(prefix, **settings):
    return cio.open_checkpoint(prefix, **settings).plan


def reused(prefix, **settings):
    return [shard.reused for shard in plan_of(prefix, **settings).shards]


def assert_holds(prefix, arrays):
    """Both loaders give just these bits."""
    for loaded in (cio.load(prefix), stock_load(prefix)):
        assert loaded.keys() == arrays.keys()
        assert [key for key in arrays if bits(loaded[key]) != bits(arrays[key])] == []
