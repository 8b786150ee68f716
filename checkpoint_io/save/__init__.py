"""The save job and its steps."""
