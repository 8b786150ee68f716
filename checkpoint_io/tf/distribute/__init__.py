"""Strategies, parameter servers, DTensor and XLA."""
