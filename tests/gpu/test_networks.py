"""Whole networks through the public layers, against the same networks on the CPU kernels."""

import copy

import pytest
import torch

import oddconv
from oddconv.torch import deform_conv2d, sparse
from tests.dense.deformable_cases import IMAGE, SAMPLES
from tests.gpu.reads import host_traffic
from tests.pytorch.nets import GRID, Repeating, UNet, assert_same, cloud, dense_net, gradients, repeated_cloud
from tests.support import slow_in_the_interpreter

# These test how layers fit together, and the interpreter is slow. `cases` has the problems of several tiles.
SITES, IMAGES = (60, (2, 4, 5, 6)) if torch.cuda.is_available() else (14, (1, 4, 3, 4))


def moved(device, net, *tensors):
    return copy.deepcopy(net).to(device), *(x.to(device) for x in tensors)


@pytest.mark.triton_check
@pytest.mark.parametrize("make", [lambda: (UNet(), *cloud(SITES)), lambda: (dense_net(), torch.randn(IMAGES))])
def test_a_training_step(make, family, on_device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    case = make()
    expected = gradients(*copy.deepcopy(case))
    net, *inputs = moved(on_device(), *case)
    assert_same(gradients(net, *inputs), expected)
    assert {choice.kernel.name for choice in oddconv.explain(net, *inputs)} == {family}


@pytest.mark.parametrize("mode", [torch.no_grad, pytest.param(torch.inference_mode, marks=pytest.mark.triton_check)])
def test_inference_with_norm_and_relu_in_the_epilogue(mode, family, on_device):
    case = UNet().eval(), *cloud(SITES)
    expected = case[0](*case[1:])
    net, *inputs = moved(on_device(), *case)
    with mode():
        assert_same(net(*inputs), expected)
        assert [choice.problem.relu for choice in oddconv.explain(net, *inputs) if "conv" in choice.key.op][:4] == [
            1
        ] * 4


@slow_in_the_interpreter
def test_autocast(family, on_device):
    case = UNet().eval(), *cloud(SITES)
    expected = case[0](*case[1:])
    net, *inputs = moved(device := on_device(), *case)
    with torch.autocast(device.type, torch.float16):
        out, *grads = gradients(net, *inputs)
    assert out.dtype == torch.float16
    assert all(grad.dtype == torch.float32 and grad.isfinite().all() for grad in grads)
    assert_same(out, expected, 4 * torch.finfo(torch.float16).eps)


def waits_of_a_step(net, inputs, monkeypatch):
    """The calls that would make the host wait for the device."""
    waits = []

    def counted(function):
        return lambda *args, **kwargs: (waits.append(function.__name__), function(*args, **kwargs))[1]

    for name in ("tolist", "item", "nonzero", "__bool__", "__int__"):
        monkeypatch.setattr(torch.Tensor, name, counted(getattr(torch.Tensor, name)))
    monkeypatch.setattr(torch, "unique", counted(torch.unique))
    gradients(net, *inputs)
    return waits


@slow_in_the_interpreter
def test_the_host_waits_once_for_each_new_set_of_sites(family, on_device, monkeypatch):
    net, *inputs = moved(on_device(), UNet(), *cloud(SITES))
    waits = waits_of_a_step(net, inputs, monkeypatch)
    assert len(waits) == 2, waits  # the input's sites, and the strided layer's


def test_only_the_callers_sites_are_sorted(on_device, monkeypatch):
    pytest.importorskip("triton")
    layers = (
        sparse.SubMConv3d(4, 4, (1, 1, 3)),
        sparse.SparseConv3d(4, 4, (1, 2, 1), 2),
        sparse.SubMConv3d(4, 4, (3, 1, 1)),
    )
    net, features, indices = moved(on_device(), sparse.SparseSequential(*layers), *cloud(SITES))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        net(sparse.SparseConvTensor(features, indices, GRID, 2)).features.sum().backward()
    calls = [event.name for event in profile.events() if event.cpu_parent and "oddconv" in event.cpu_parent.name]
    assert [name for name in calls if "sort" in name or "unique" in name] == ["aten::sort"]


@slow_in_the_interpreter
def test_duplicate_sites_and_pooling(family, on_device):
    features, indices = cloud(40)
    case = features.repeat(2, 1) * torch.linspace(1, 2, 80)[:, None], indices.repeat(2, 1)

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            pools = sparse.SparseMaxPool3d(2), sparse.SparseAvgPool3d(3, 1, 1), sparse.ToDense()
            self.layers = sparse.SparseSequential(sparse.SubMConv3d(4, 6, 3, groups=2), *pools)

        def forward(self, features, indices):
            return self.layers(sparse.SparseConvTensor(features, indices, GRID, 2))

    expected = gradients(net := Net(), *case)
    assert_same(gradients(*moved(on_device(), net, *case)), expected)


def test_every_row_of_a_site_counts_with_no_further_wait(on_device, monkeypatch):
    """The kernels are those of any other input, so the quicker family will do."""
    monkeypatch.setenv("ODDCONV_TRITON", "0")
    case = Repeating(), *repeated_cloud()
    expected = gradients(*case)
    net, features, indices = moved(on_device(), *case)
    assert_same(gradients(net, features, indices), expected)
    with torch.no_grad():
        assert_same(net(features, indices), expected[0])
    waits = []
    for sites in (indices, cloud()[1].to(indices.device)):
        with host_traffic() as traffic:
            gradients(net, features, sites)
        waits.append(len(traffic))
    assert waits[0] == waits[1]


@pytest.mark.parametrize("site", [(0, 0, 0, -1), (1, 0, 0, 0)])
def test_bad_coordinates_are_named(site, family, on_device):
    layer, *tensors = moved(on_device(), sparse.SubMConv3d(1, 1, 3), torch.ones(2, 1), torch.tensor([(0,) * 4, site]))
    with pytest.raises(ValueError, match="row 1"):
        layer(sparse.SparseConvTensor(*tensors, [4, 4, 4], 1))


def test_no_points(family, on_device):
    layer, features, indices = moved(on_device(), sparse.SparseConv3d(4, 5, 3, 2), *cloud(0))
    out = layer(sparse.SparseConvTensor(features.requires_grad_(), indices, GRID, 2)).features
    out.sum().backward()
    assert out.shape == (0, 5)
    assert not layer.weight.grad.any()


@pytest.mark.parametrize(("position", "value", "slope"), SAMPLES)
def test_samples_at_the_border(position, value, slope, family, on_device):
    image = torch.tensor(IMAGE, dtype=torch.float32, device=on_device())
    offset = image.new_zeros(1, 2, 3, 3)
    offset[0, :, 0, 0] = torch.tensor(position)
    out = deform_conv2d(image, offset.requires_grad_(), image.new_ones(1, 1, 1, 1))[0, 0, 0, 0]
    out.backward()
    assert (out.item(), tuple(offset.grad[0, :, 0, 0].tolist())) == (value, slope)


def test_voxels_are_those_of_the_cpu(on_device):
    points = torch.rand(500, 4, generator=torch.Generator().manual_seed(0)) * 5 - 0.5
    points[7, 1] = torch.nan
    settings = [0.5, 1, 2], [0, 0, 0, 4, 4, 4], 4, 40, 3
    expected = sparse.utils.PointToVoxel(*settings).generate_voxel_with_id(points)
    device = on_device()
    actual = sparse.utils.PointToVoxel(*settings, device).generate_voxel_with_id(points.to(device))
    torch.testing.assert_close([x.cpu() for x in actual], list(expected), rtol=0, atol=0)
