"""Points grouped into voxels."""
