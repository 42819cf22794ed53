"""Rotated non-maximum suppression. The device finds the pairs that overlap, and the host makes the greedy pass."""
