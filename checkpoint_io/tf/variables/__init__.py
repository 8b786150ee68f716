"""Tensors and variables as sources and targets, and making variables on devices."""
