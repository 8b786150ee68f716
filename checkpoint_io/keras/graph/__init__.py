"""Keras objects in an object graph: annotating and pairing them, on any backend."""
