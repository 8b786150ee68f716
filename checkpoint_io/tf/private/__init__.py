"""Every use of a private TensorFlow name. TensorFlow has no public restore hook."""
