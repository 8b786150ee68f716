"""The steps of an incremental save. docs/incremental.md states their rules and bounds."""
