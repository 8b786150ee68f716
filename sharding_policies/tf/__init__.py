"""Policies under TensorFlow's own saver, and its callbacks under ours."""
