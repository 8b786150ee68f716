"""Trees of arrays as states: nested containers, to and from keys."""
