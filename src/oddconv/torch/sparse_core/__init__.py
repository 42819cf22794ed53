"""What the two sparse front ends share: `sparse` with spconv's names, and `minkowski` with MinkowskiEngine's.

A front end translates names, weights and coordinates. It then calls `convolution.convolve`, which chooses how the layer
runs. Nothing here knows a front end's tensors or modules.
"""
