"""Keras objects as a state, and loaders of weights, for Keras 3 and tf_keras."""
