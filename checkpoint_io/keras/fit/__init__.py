"""The callback."""
