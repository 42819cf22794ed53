"""Point cloud and image files, and simulated LiDAR scans."""

from oddconv.io.cloud import Cloud
from oddconv.io.formats import read_cloud
from oddconv.io.images import read_image
from oddconv.io.voxels import VoxelSettings
from oddconv.simulation.lidar import Scan, simulate_scan

__all__ = ["Cloud", "Scan", "VoxelSettings", "read_cloud", "read_image", "simulate_scan"]
