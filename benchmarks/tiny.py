"""What a call costs when there is next to nothing to compute, beside a tiny `nn.Conv2d`."""

import itertools
from collections.abc import Iterator

import torch
import torchvision
from torch import nn

import oddconv.torch
from benchmarks.tables import OURS, Table
from benchmarks.timing import Call, check, race
from oddconv.torch import sparse

_CHANNELS, _SIDE, _GRID = 16, 4, [4, 4, 4]
_ROW_COUNTS = range(16, 25)


def _deformable() -> Call:
    layer = oddconv.torch.DeformConv2d(_CHANNELS, _CHANNELS, 3, padding=1)
    x, offset, mask = (torch.randn(1, channels, _SIDE, _SIDE) for channels in (_CHANNELS, 18, 9))
    expected = torchvision.ops.deform_conv2d(x, offset, layer.weight, layer.bias, padding=1, mask=mask)
    check(layer(x, offset, mask), expected)
    return lambda: layer(x, offset, mask)


def _sparse() -> Call:
    """Each call has another number of sites than the last, and finds their rulebook built."""
    convolution, norm = sparse.SubMConv3d(_CHANNELS, _CHANNELS, 3, bias=False), nn.BatchNorm1d(_CHANNELS)
    unit, cells, scans = sparse.SparseSequential(convolution, norm, nn.ReLU()).eval(), torch.ones(1, *_GRID), []
    for count in _ROW_COUNTS:
        indices = cells.nonzero()[torch.randperm(cells.numel())[:count]].int()
        x = convolution(sparse.SparseConvTensor(torch.randn(count, _CHANNELS), indices, _GRID, 1))
        dense = torch.conv3d(x.dense(), convolution.weight.movedim(-1, 1), padding=1)
        check(unit(x).features, norm(dense.movedim(1, -1)[tuple(indices.T)]).relu())
        scans.append(x)
    turns = itertools.cycle(scans)
    return lambda: unit(next(turns))


def _timed(call: Call) -> dict[str, float]:
    convolution, x = nn.Conv2d(_CHANNELS, _CHANNELS, 3, padding=1), torch.randn(1, _CHANNELS, _SIDE, _SIDE)
    return race({OURS: call, "nn.Conv2d": lambda: convolution(x)})


def run() -> Iterator[Table]:
    """On all threads, and on one, where `nn.Conv2d` has no threads to wake."""
    threads = torch.get_num_threads()
    for title, target, make in (("deformable", 1.5, _deformable), ("sparse with batch norm and ReLU", 2, _sparse)):
        table = Table(f"Tiny call, {title}", target, ceiling=True)
        for count in dict.fromkeys((threads, 1)):
            torch.set_num_threads(count)
            with torch.no_grad():
                table.add(f"{count} thread{'s' * (count > 1)}", _timed(make()))
        torch.set_num_threads(threads)
        yield table
