"""TensorFlow's logical CPU devices. Importing this module does not import TensorFlow."""

import wrapt

import sharding_policies as sp

CPUS = [f"/device:CPU:{number}" for number in range(8)]


def split_cpu_on_import():
    """Makes the devices as soon as TensorFlow is imported, which is before it can initialise."""
    wrapt.register_post_import_hook(lambda _: sp.testing.virtual_devices(len(CPUS)), "tensorflow")
