"""A layer with a large kernel makes no table of taps by sites."""

import pytest
import torch
from torch.profiler import profile

import oddconv
from oddconv.torch import minkowski as ME
from oddconv.torch.minkowski import convolution, pairs, pooling, wide_pooling
from tests.pytorch.nets import assert_same

KINDS = [ME.MinkowskiSumPooling, ME.MinkowskiAvgPooling, ME.MinkowskiMaxPooling, ME.MinkowskiPoolingTranspose]
CROSS = {"region_type": ME.RegionType.HYPER_CROSS}


def scattered(count, side, rank=3, **options):
    torch.manual_seed(0)
    coordinates = torch.randint(-side // 2, side // 2, (count, 1 + rank))
    coordinates[:, 0] = coordinates[:, 0] % 2 * 3
    return ME.SparseTensor(torch.randn(count, 3, dtype=torch.float64), coordinates, **options)


def on_the_same_sites(x, features):
    return ME.SparseTensor(features, coordinate_map_key=x.coordinate_map_key, coordinate_manager=x.coordinate_manager)


def with_gradient(layer, x, targets=None):
    features = x.F.detach().requires_grad_()
    out = layer(on_the_same_sites(x, features), targets)
    return [out.F, *torch.autograd.grad(out.F, features, torch.arange(out.F.numel()).view_as(out.F).cos())]


def without_tables(monkeypatch, in_slices=False):
    monkeypatch.setattr(wide_pooling, "LISTED_TAPS", 1000 * in_slices)
    monkeypatch.setattr(pooling, "_SMALL_TABLE", -1)
    monkeypatch.setattr(pooling, "FEW_TAPS", 0)
    monkeypatch.setattr(pooling, "_FEW_IN_A_CELL", 0)
    monkeypatch.setattr(pairs, "_AT_ONCE", 1000)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("rank", "window", "options"),
    [
        (3, (5, 5), {}),
        (3, (7, 1), {}),
        (3, ((8, 1, 5), (4, 1, 2), (1, 2, 3)), {}),
        (2, (10, 3, 2), {}),
        (1, (9, 2), {}),
        (4, (4, 2), {}),
        (3, ((9, 1, 5), 2, 2), CROSS),
    ],
)
def test_against_the_table(kind, rank, window, options, monkeypatch):
    generator = ME.KernelGenerator(*window, dimension=rank, **options)
    layer, x = kind(*window, kernel_generator=generator, dimension=rank), scattered(300, 14, rank)
    if layer.is_transpose:
        x = ME.MinkowskiSumPooling(window[1], window[1], dimension=rank)(x)
    others = scattered(40, 40, rank, tensor_stride=layer(x).tensor_stride, coordinate_manager=x.coordinate_manager)
    none = ME.MinkowskiPruning()(x, torch.zeros(len(x), dtype=torch.bool))
    calls = [(x,), (x, others), (none,), (none, others)]
    expected = [with_gradient(layer, *call) for call in calls]
    for in_slices in (False, True):
        without_tables(monkeypatch, in_slices)
        for call, wanted in zip(calls, expected, strict=True):
            assert_same(with_gradient(layer, *call), wanted, 1e-12)


@pytest.mark.parametrize("in_slices", [False, True])
def test_ties_and_values_that_are_not_finite(in_slices, monkeypatch):
    layer, x = ME.MinkowskiMaxPooling(6, dimension=3), scattered(300, 10)
    x.F.round_()
    x.F[:, 1] = -torch.inf
    x.F[7, 2] = torch.nan
    expected = with_gradient(layer, x)
    without_tables(monkeypatch, in_slices)
    torch.testing.assert_close(with_gradient(layer, x), expected, equal_nan=True)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("kernel", "stride"), [(32, 32), (1000, 1000), (33, 16), (21, 1)])
def test_memory_follows_the_sites(kind, kernel, stride):
    layer, x = kind(kernel, stride, dimension=3), scattered(3000, 128)
    if layer.is_transpose:
        x = ME.MinkowskiSumPooling(stride, stride, dimension=3)(x)
    with profile(profile_memory=True) as profiler:
        choices = oddconv.explain(with_gradient, layer, x)
    assert all(getattr(choice.problem, "taps", 1) == 1 for choice in choices)
    assert max(event.self_cpu_memory_usage for event in profiler.events()) < 2**21


@pytest.mark.parametrize(
    "kind", ["Convolution", "ConvolutionTranspose", "GenerativeConvolutionTranspose", "ChannelwiseConvolution"]
)
def test_a_convolution_whose_large_kernel_is_its_stride(kind, monkeypatch):
    size, channels = (8, 7, 9), [3] if "Channelwise" in kind else [3, 2]
    layer = getattr(ME, f"Minkowski{kind}")(*channels, size, size, bias=True, dimension=3).double()
    x = ME.MinkowskiSumPooling(2, 2, dimension=3)(scattered(12, 40))
    if layer.is_transpose:
        x = ME.MinkowskiSumPooling(size, size, dimension=3)(x)

    def results():
        return [*with_gradient(layer, x), *torch.autograd.grad(layer(x).F.square().sum(), [*layer.parameters()])]

    assert all(getattr(choice.problem, "taps", 1) < 10 for choice in oddconv.explain(results))
    found = results()
    with torch.autocast("cpu", torch.bfloat16):
        assert layer.float()(on_the_same_sites(x, x.F.float())).dtype == torch.bfloat16
    with pytest.raises(TypeError, match="float64"):
        layer(x)
    layer.double()
    monkeypatch.setattr(convolution, "FEW_TAPS", 10**6)
    assert_same(found, results(), 1e-12)


def test_a_large_cube_generates_every_tap():
    x = scattered(5, 6, tensor_stride=2)
    out = ME.MinkowskiPoolingTranspose((9, 8, 7), 2, dimension=3)(x)
    taps = torch.cartesian_prod(*(torch.arange(*ends) for ends in [(0, 1), (-4, 5), (0, 8), (-3, 4)]))
    sites, rows = (x.C[:, None] + taps).flatten(0, 1).unique(dim=0, return_inverse=True)
    assert out.C.tolist() == sites.tolist()
    assert_same(out.F, torch.zeros_like(out.F).index_add(0, rows, x.F.repeat_interleave(len(taps), 0)))


def test_the_map_of_a_large_cell():
    x = ME.SparseTensor(torch.ones(3, 1), torch.tensor([[0, 5, 5, 5], [0, -1, 0, 0], [0, 999, 0, 9]]))
    manager, fine = x.coordinate_manager, x.coordinate_map_key
    coarse, window = manager.stride(fine, 1000), {"stride": 1000, "kernel_size": 1000, "is_pool": True}
    assert manager.kernel_map(fine, coarse, **window)[0].tolist() == [[0, 1, 2], [1, 0, 1]]
    assert manager.kernel_map(coarse, fine, is_transpose=True, **window)[0].tolist() == [[1, 0, 1], [0, 1, 2]]
