"""Rulebooks, and the other arrangements of their tables that sparse layers read."""
