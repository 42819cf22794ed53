"""The sparse backbone of the SECOND detector, laid out as OpenPCDet's VoxelBackBone8x, with random weights."""

import math
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from oddconv import sparse
from oddconv.base.checks import Array, Ints
from oddconv.cli.demo.layers import LayerTiming, print_layers, title
from oddconv.dispatch.explain import recording
from oddconv.io import Cloud, VoxelSettings
from oddconv.io.voxels import VoxelInputs
from oddconv.ops.sparse_conv import SPARSE_CONV

_VOXEL_SIZE = (0.05, 0.05, 0.1)
_BOUNDS = (0, -40, -3, 70.4, 40, 1)
_SHAPE = (1, 41, 1600, 1408, 4)


class _Conv(NamedTuple):
    key: str
    channels: int
    stride: Ints = 1  # 1 marks a submanifold layer
    padding: Ints = 1
    kernel: tuple[int, int, int] = (3, 3, 3)


_CONVS = [
    *[_Conv("subm1", 16)] * 2,
    _Conv("spconv2", 32, 2),
    *[_Conv("subm2", 32)] * 2,
    _Conv("spconv3", 64, 2),
    *[_Conv("subm3", 64)] * 2,
    _Conv("spconv4", 64, 2, (0, 1, 1)),
    *[_Conv("subm4", 64)] * 2,
    _Conv("spconv_down2", 128, (2, 1, 1), 0, (3, 1, 1)),
]


def time_backbone(cloud: Cloud) -> None:
    """Voxelise a cloud as SECOND does, run the backbone on it, and print each layer's time."""
    fourth = "intensity" if "intensity" in cloud.fields else "0"
    voxels = VoxelSettings(_VOXEL_SIZE, _BOUNDS, features=("x", "y", "z", fourth), max_points=5).apply(cloud)
    if not len(voxels.indices):
        raise ValueError(f"no point lies within SECOND's range {_BOUNDS}; the scan must be in the sensor's frame")
    print(f"SECOND's backbone on {len(voxels.indices):,} voxels. Its weights are random, so it detects nothing.")
    rng = np.random.default_rng(0)
    weights = []
    channels = _SHAPE[-1]
    for conv in _CONVS:
        shape = (*conv.kernel, channels, conv.channels)
        weights.append(rng.standard_normal(shape, np.float32) / math.sqrt(math.prod(shape[:-1]) / 8))
        channels = conv.channels
    list(_forward(voxels, weights))  # so that no compilation is timed
    print_layers(list(_forward(voxels, weights)))


def _forward(voxels: VoxelInputs, weights: list[Array]) -> Iterator[LayerTiming]:
    """Run and time each layer: a convolution, batch norm and ReLU. The first to need a rulebook builds it."""
    x = sparse.coo_tensor(voxels.indices.T, voxels.features.astype(np.float32), _SHAPE)
    for conv, weight in zip(_CONVS, weights, strict=True):
        one = np.ones(conv.channels, np.float32)
        zero = np.zeros(conv.channels, np.float32)
        start = time.perf_counter()
        with recording() as choices:
            x = sparse.conv3d(x, weight, stride=conv.stride, padding=conv.padding, subm=conv.stride == 1)
        x = sparse.batch_norm(
            x, scale=one, bias=zero, mean=zero, variance=one, epsilon=1e-3, is_test=True, fuse_with_relu=True
        ).y
        seconds = time.perf_counter() - start
        choice = next(choice for choice in choices if choice.key.op == SPARSE_CONV.name)
        yield LayerTiming(f"{conv.key}: {title(choice)}", x.nnz, choice.kernel.name, seconds)
