"""The restore job and its steps."""
