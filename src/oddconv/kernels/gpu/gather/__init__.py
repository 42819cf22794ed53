"""Gathering listed rows, and their weighted sums."""
