"""Threads, background work and the settings that bound them."""
