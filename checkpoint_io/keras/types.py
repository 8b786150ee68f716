"""Names for the objects of Keras 3 and tf_keras, neither of which this folder may import."""

from __future__ import annotations

from typing import Any, TypeAlias

Layer: TypeAlias = Any  # A model is a layer too.
Variable: TypeAlias = Any  # Keras's or TensorFlow's.
Optimizer: TypeAlias = Any
Metric: TypeAlias = Any
AnyCheckpoint: TypeAlias = Any  # A `Checkpoint`, or one of TensorFlow's own two classes.
Status: TypeAlias = Any  # What a restore returns: TensorFlow's status, or one with its methods.
