"""TensorFlow's tensor bundle format, as pure functions on bytes. See docs/guarantees.md."""
