"""Loading weights alone."""
