"""TensorFlow variables in every layout across devices."""

import numpy as np
import tensorflow as tf

import checkpoint_io as cio
import sharding_policies as sp
from tests.support.devices import CPUS

P, ShardedVariable = sp.PartitionSpec, tf.__internal__.distribute.ShardedVariable
XLA = "/device:XLA_CPU:0"
CUBE = sp.Mesh({"x": 2, "y": 2, "z": 2}, CPUS)


def layout(axes, *dims):
    return cio.convert_sharding(sp.Mesh(axes).shard(P(*dims)), "dtensor")


PLACEMENTS = {
    "cpu": lambda: "CPU:5",
    "xla": lambda: XLA,
    "mirrored": lambda: tf.distribute.MirroredStrategy(CPUS[2:5]),
    "dtensor rows": lambda: layout({"x": 4, "r": 2}, "x", None),
    "dtensor grid": lambda: layout({"a": 2, "b": 3}, "a", "b"),
    "mesh": lambda: CUBE.shard(P("x", ("y", "z"))),
    "uneven mesh": lambda: sp.Mesh({"x": 7}, [*CPUS[:6], XLA]).shard(P(None, "x")),
    "replicated mesh": lambda: CUBE.shard(P("z")),
}
LAYOUTS = [*PLACEMENTS, "3 partitions", "5 partitions"]


def make(name, array):
    if "partitions" in name:
        return ShardedVariable([tf.Variable(part) for part in np.array_split(array, int(name[0]))])
    return cio.place(array, PLACEMENTS[name]())
