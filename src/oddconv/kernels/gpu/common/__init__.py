"""Small parts that several operators use."""
