"""The command's entry point for Bazel, which puts a main file's folder first on the path.

In checkpoint_io, that folder's `keras` and `jax` would hide the real ones.
"""

import sys

from checkpoint_io.cli.main import main

sys.exit(main())
