"""Adapters that run our policies in TensorFlow's saver, and its callbacks in our saver."""
