"""The public functions: they check arguments and dispatch."""
