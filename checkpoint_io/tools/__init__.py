"""Reshard, average, compare and convert stored checkpoints, with no framework."""
