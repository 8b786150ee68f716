"""Object graphs: capturing them, and matching them to a checkpoint."""
