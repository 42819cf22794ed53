"""Greedy suppression of rotated rectangles. The device finds which pairs clash, and the host goes through them."""
