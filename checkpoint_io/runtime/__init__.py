"""Threads, background work, and the settings that limit them."""
