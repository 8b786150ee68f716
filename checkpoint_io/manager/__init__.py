"""Folders of checkpoints, with no framework: the manager, retention, and finding a checkpoint."""
