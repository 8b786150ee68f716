"""A pytest plugin that runs tests on Keras's JAX backend:

python -m pytest -p tests.support.on_jax tests/checkpoint_io/fit/test_resume.py
"""

import os

os.environ.update(KERAS_BACKEND="jax", JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="8")

import keras

assert keras.backend.backend() == "jax"
# Words in the names of the tests that are about TensorFlow alone.
LEFT_OUT = ["tf_keras", "library1-<lambda>", "strategy", "stock", "deferred", "must_be_built"]
LEFT_OUT += ["first_release"]  # It compares with a run on TensorFlow's random numbers.


def pytest_collection_modifyitems(items):
    os.environ["KERAS_BACKEND"] = "jax"  # For the processes that tests start.
    items[:] = [item for item in items if not any(word in item.name for word in LEFT_OUT)]
