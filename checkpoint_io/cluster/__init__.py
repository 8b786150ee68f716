"""Coordination among the workers of a cluster, independent of any framework."""
