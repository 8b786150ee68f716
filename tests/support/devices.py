"""TensorFlow's devices in the tests. Importing this module does not import TensorFlow."""

import wrapt

import sharding_policies as sp

CPUS = [f"/device:CPU:{number}" for number in range(8)]


def split_cpu_on_import():
    """Makes the devices as soon as TensorFlow is imported, which is before it can initialise."""
    wrapt.register_post_import_hook(lambda _: sp.testing.virtual_devices(len(CPUS)), "tensorflow")


def ignore_xla_device_in_keras():
    """Makes `jit_compile="auto"` mean False on TensorFlow, as it does on a machine with no GPU.

    Keras would take the tests' XLA_CPU device for an accelerator, and each `fit` would cost double.
    """

    def patch(keras):
        if keras.backend.backend() == "tensorflow":
            keras.Model._resolve_auto_jit_compile = lambda _: False

    wrapt.register_post_import_hook(patch, "keras")
