"""The nearest points of each query."""
