"""Voxelisation. A point's *key* is the row-major number of its cell in (z, y, x), or -1 if it has none.

cells       positions -> keys, and keys -> cells; both together are dynamic voxelisation
numbering   keys -> voxels, by a hash table; the kernel of `ops.voxels`
padding     the points, voxel by voxel, which completes hard voxelisation
"""
