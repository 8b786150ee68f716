"""Helpers that several test modules share. Only the modules that need TensorFlow import it."""
