"""The NumPy interface to the operators on dense arrays."""
