"""The module by which stored pickles name the simulator's public class and function."""

from oddconv.simulation.lidar import Scan, simulate_scan

__all__ = ["Scan", "simulate_scan"]
