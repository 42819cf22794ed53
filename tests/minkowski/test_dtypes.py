"""Half types and integers at large magnitudes, against float64."""

import numpy as np
import pytest
import torch

from oddconv.torch import minkowski as ME

Mode = ME.SparseTensorQuantizationMode
ROWS = 6000  # more than a half type can count
SITES = torch.cartesian_prod(torch.arange(2), torch.arange(-20, 30), torch.arange(60)).int()
CROWD = SITES * torch.tensor([1, 0.01, 0.01]) + torch.tensor([0, 0.3, 0])  # in one voxel for each sample
ZEROS, EACH = torch.zeros(ROWS, dtype=torch.int32), torch.arange(ROWS)


def tensor(features):
    return ME.SparseTensor(features, SITES)


def cancelling(combine):
    """Its first partial sum is too large for float16."""

    def step(features):
        x = tensor(features)
        return combine(x, x, x * torch.tensor(-1)).F

    return step


def sliced(features):
    field = ME.TensorField(features, CROWD)
    return field.sparse().slice(field).F


def broadcast(layer):
    def step(features):
        x = tensor(features)
        return layer((x * torch.tensor(2.0**-16)).detach(), ME.MinkowskiGlobalMaxPooling()(x)).F

    return step


def unpooled(features):
    pooled = ME.MinkowskiAvgPooling(48, 48, dimension=2)(tensor(features))
    return ME.MinkowskiPoolingTranspose(48, 48, dimension=2)(pooled).F


def sinusoidal(features):
    layer = ME.MinkowskiSinusoidal(2, 2).to(features.dtype)
    layer.load_state_dict({"kernel": torch.eye(2) / 8, "bias": torch.full((1, 2), 0.5), "coef": torch.ones(1, 2)})
    return layer(tensor(features)).F


STEPS = {
    "duplicates": lambda f: ME.SparseTensor(f, CROWD, quantization_mode=Mode.UNWEIGHTED_AVERAGE).F,
    "slice": sliced,
    "global average": lambda f: ME.MinkowskiGlobalAvgPooling()(tensor(f)).F,
    "global sum": lambda f: ME.MinkowskiGlobalSumPooling()(tensor(f / 4096)).F,
    "small window": lambda f: ME.MinkowskiAvgPooling(3, dimension=2)(tensor(f)).F,
    "large window": lambda f: ME.MinkowskiAvgPooling(51, 8, dimension=2)(tensor(f)).F,
    "large cell": unpooled,
    "instance norm": lambda f: ME.MinkowskiInstanceNorm(2).to(f.dtype)(tensor(f)).F,
    "interpolation": lambda f: tensor(f).features_at_coordinates(CROWD),
    "splat": lambda f: ME.TensorField(f / 4096, CROWD).splat().F,
    "spmm": lambda f: ME.spmm(ZEROS, EACH, torch.full((ROWS,), 2.0**-13, dtype=f.dtype), (1, ROWS), f),
    "spmm of one row": lambda f: ME.spmm(EACH, ZEROS, torch.ones(ROWS, dtype=f.dtype), (ROWS, ROWS), f),
    "spmm average": lambda f: ME.MinkowskiSPMMAverageFunction.apply(ZEROS, EACH, (1, ROWS), f),
    "direct maximum": lambda f: ME.MinkowskiDirectMaxPoolingFunction.apply(ZEROS, EACH, f, ROWS),
    "union": cancelling(ME.MinkowskiUnion()),
    "sum": cancelling(ME.sum),
    "mean": cancelling(ME.mean),
    "broadcast": broadcast(ME.MinkowskiBroadcast()),
    "broadcast sum": broadcast(ME.MinkowskiBroadcastAddition()),
    "broadcast product": broadcast(ME.MinkowskiBroadcastMultiplication()),
    "sinusoidal": sinusoidal,
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", STEPS)
def test_half_types_round_only_their_results(name, dtype):
    torch.manual_seed(0)
    features, results = (torch.rand(ROWS, 2) * 25000 + 35000).to(dtype), []
    for each in (features.double().requires_grad_(), features.requires_grad_()):
        out = STEPS[name](each)
        grad = (torch.linspace(1, 3, len(out)) ** 2).to(dtype)[:, None].expand_as(out)
        results.append([out, *torch.autograd.grad(out, each, grad.to(out.dtype))])
    for expected, found in zip(*results, strict=True):
        assert found.dtype == dtype
        tolerance = 2 * torch.finfo(dtype).eps * expected.abs().max().item()
        torch.testing.assert_close(found.double(), expected, rtol=0, atol=tolerance)


def test_the_float32_average_of_a_large_sample():
    field = ME.TensorField(torch.full((300_000, 1), 1000.1), torch.zeros(300_000, 2))
    assert ME.MinkowskiGlobalAvgPooling()(field).F.item() == pytest.approx(1000.1, rel=1e-5)


def test_integer_features_stay_exact():
    features, points = torch.tensor([[2**40], [2**40 + 1]]), torch.tensor([[0, 0.25], [0, 0.5]])
    for mode, expected in [(Mode.UNWEIGHTED_SUM, 2**41 + 1), (Mode.MAX_POOL, 2**40 + 1)]:
        assert ME.SparseTensor(features, points, quantization_mode=mode).F.item() == expected
    assert ME.spmm(ZEROS[:2], EACH[:2], torch.tensor([-1, 1]), (1, 2), features).item() == 1


def test_fractions_of_integer_features_are_floats():
    field = ME.TensorField(torch.tensor([[200], [101]], dtype=torch.uint8), torch.tensor([[0, 0.25], [0, 0.5]]))
    assert field.sparse().F.tolist() == [[150.5]]
    assert field.sparse(quantization_mode=Mode.UNWEIGHTED_SUM).F.tolist() == [[301]]
    assert field.splat().F.tolist() == [[200.5], [100.5]]
    assert ME.MinkowskiInstanceNorm(1)(field).F.tolist() == [[1], [-1]]
    assert field.sparse(quantization_mode=Mode.MAX_POOL).interpolate(field).F.tolist() == [[150], [100]]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float64], ids=str)
def test_points_beyond_float32(dtype):
    points = torch.tensor([[0, 2**26 + 1], [0, 2**26 + 2]], dtype=dtype)
    field = ME.MinkowskiReLU()(ME.TensorField(torch.tensor([[4.0], [8]]), points))
    assert field.C.tolist() == field.sparse().C.tolist() == points.tolist()
    assert field.splat().interpolate(field).F.tolist() == [[4], [8]]
    assert field.sparse(4).features_at_coordinates(points).tolist() == [[4.5], [3]]


def test_a_point_on_a_border_near_the_origin_falls_as_in_float32():
    field = ME.TensorField(torch.ones(1, 1), torch.tensor([[0, 0.3 / 0.1]], dtype=torch.float64))
    assert (field.sparse().C.tolist(), ME.MinkowskiReLU()(field).C.dtype) == ([[0, 3]], torch.float32)


@pytest.mark.parametrize("size", [0.3, [0.3]])
@pytest.mark.parametrize(
    "points",
    [
        torch.tensor([[60000], [1001]], dtype=torch.float16),
        torch.tensor([[60160], [251]], dtype=torch.bfloat16),
        np.array([[60000], [1001]], np.float16),
        torch.tensor([[2**26 + 1], [2**26 + 3]]),
        torch.tensor([[4e7 + 0.05], [4e7 + 0.45]], dtype=torch.float64),
    ],
    ids=lambda points: str(points.dtype),
)
def test_quantising_far_points(points, size):
    expected = np.floor(np.array(points.tolist()) / 0.3)
    assert ME.utils.sparse_quantize(points, quantization_size=size).tolist() == expected.tolist()
