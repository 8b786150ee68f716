"""Names for the objects of Keras 3 and tf_keras, neither of which this folder may import."""

from __future__ import annotations

from typing import Any, TypeAlias

Layer: TypeAlias = Any  # A model is a layer too.
Variable: TypeAlias = Any  # Keras's or TensorFlow's.
