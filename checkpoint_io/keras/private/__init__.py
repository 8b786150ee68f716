"""Every use of a private Keras name."""
