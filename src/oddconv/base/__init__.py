"""Utilities that depend on no operator: argument checks, memory, sliding windows, limits and seeded samples."""
