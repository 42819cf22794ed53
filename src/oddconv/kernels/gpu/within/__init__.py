"""The points within a radius of each query."""
