"""Simulated LiDAR scans, for the demo, the examples and the benchmarks. `oddconv.io` has the public names."""
