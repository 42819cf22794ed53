"""Convolution and pooling: worked examples on a line, and PyTorch's dense layers."""

import pytest
import torch
from torch.nn import functional

import oddconv
from oddconv.torch import minkowski as ME
from oddconv.torch import sparse
from tests.minkowski.nets import Detector, UNet, cloud, line, values
from tests.pytorch.nets import assert_same, gradients

X = {-3: 1, -1: 2, 0: 3, 1: 4, 4: 5}


def weighted(kind, *window, **options):
    """Its taps weigh 1, 10, 100 and so on."""
    layer = kind(1, 1, *window, dimension=1, **options)
    layer.kernel.data = 10.0 ** torch.arange(layer.kernel.numel()).view(layer.kernel.shape)
    return layer


def pooled():
    """-4: 1, -2: 2, 0: 7, 4: 5, in a manager that also holds X."""
    return ME.MinkowskiSumPooling(2, 2, dimension=1)(line(X))


CONVOLUTION, TRANSPOSED = ME.MinkowskiConvolution, ME.MinkowskiConvolutionTranspose


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (weighted(CONVOLUTION, 3), {-3: 10, -1: 320, 0: 432, 1: 43, 4: 50}),
        (weighted(CONVOLUTION, 3, 1, 2), {-3: 210, -1: 421, 0: 30, 1: 42, 4: 50}),
        (weighted(CONVOLUTION, 2), {-3: 1, -1: 32, 0: 43, 1: 4, 4: 5}),
        (weighted(CONVOLUTION, 2, 2), {-4: 10, -2: 20, 0: 43, 4: 5}),
        (weighted(CONVOLUTION, 3, 2), {-4: 100, -2: 201, 0: 432, 4: 50}),
        (weighted(CONVOLUTION, 3, 2, expand_coordinates=True), {-4: 100, -2: 201, 0: 432, 2: 4, 4: 50}),
        (weighted(CONVOLUTION, 3, 3), {-3: 10, 0: 432, 3: 500}),
        (weighted(CONVOLUTION, 3, 3, expand_coordinates=True), {-3: 10, 0: 432, 3: 500}),
        (weighted(CONVOLUTION, 1, 2), {-4: 0, -2: 0, 0: 3, 4: 5}),
        (weighted(TRANSPOSED, 3), {-3: 10, -1: 23, 0: 234, 1: 340, 4: 50}),
        (ME.MinkowskiAvgPooling(3, 2, dimension=1), {-4: 1, -2: 1.5, 0: 3, 4: 5}),
        (ME.MinkowskiSumPooling(3, 3, dimension=1), {-3: 3, 0: 7, 3: 5}),
        (ME.MinkowskiMaxPooling(1, 2, dimension=1), {-4: 0, -2: 0, 0: 3, 4: 5}),
    ],
    ids=str,
)
def test_on_a_line(layer, expected):
    assert values(layer(line(X))) == expected


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (weighted(TRANSPOSED, 2, 2), {-3: 10, -1: 20, 0: 7, 1: 70, 4: 5}),
        (weighted(TRANSPOSED, 3, 2), {-3: 102, -1: 207, 0: 70, 1: 700, 4: 50}),
        (
            weighted(ME.MinkowskiGenerativeConvolutionTranspose, 2, 2),
            {-4: 1, -3: 10, -2: 2, -1: 20, 0: 7, 1: 70, 4: 5, 5: 50},
        ),
        (ME.MinkowskiPoolingTranspose(3, 2, dimension=1), {-3: 3, -1: 9, 0: 7, 1: 7, 4: 5}),
        (ME.MinkowskiPoolingTranspose(2, 2, dimension=1), {-3: 1, -1: 2, 0: 7, 1: 7, 4: 5}),
    ],
    ids=str,
)
def test_back_from_a_coarser_line(layer, expected):
    out = layer(pooled())
    assert (values(out), out.tensor_stride) == (expected, [1])


def test_sites_between_the_multiples_of_the_tensor_stride():
    x = line({0: 1, 1: 2, 3: 4, 5: 8}, tensor_stride=2)
    assert values(weighted(CONVOLUTION, 3)(x)) == {0: 10, 1: 420, 3: 842, 5: 84}
    assert values(ME.MinkowskiSumPooling(2, 2, dimension=1)(x)) == {0: 7, 4: 8}


@pytest.mark.parametrize(
    ("region", "size", "taps"),
    [
        ("HYPER_CUBE", [3, 2], [(-1, 0), (0, 0), (1, 0), (-1, 1), (0, 1), (1, 1)]),
        ("HYPER_CROSS", [5, 3], [(0, 0), (1, 0), (2, 0), (-2, 0), (-1, 0), (0, 1), (0, -1)]),
    ],
)
def test_the_order_of_taps(region, size, taps):
    generator = ME.KernelGenerator(size, region_type=ME.RegionType[region], dimension=2)
    layer = CONVOLUTION(len(taps), 1, kernel_generator=generator, dimension=2)
    layer.kernel.data = torch.eye(len(taps))[:, :, None]  # each tap reads a channel of its own
    x = ME.SparseTensor(torch.eye(len(taps)), torch.tensor([(0, *tap) for tap in taps]))
    assert layer(x).F[taps.index((0, 0))].item() == len(taps)


@pytest.mark.parametrize("channelwise", [False, True])
@pytest.mark.parametrize(("kernel", "stride", "dilation"), [((3, 5, 1), 1, 1), ((2, 3, 2), 2, 1), (3, (1, 2, 3), 2)])
def test_against_a_dense_convolution(kernel, stride, dilation, channelwise):
    features, coordinates = cloud(dtype=torch.float64)
    kind = ME.MinkowskiChannelwiseConvolution if channelwise else CONVOLUTION
    layer = kind(*[4, 5][: 2 - channelwise], kernel, stride, dilation, bias=True, dimension=3).double()
    window, corner = layer.kernel_generator, torch.full((3,), -18)
    x = ME.SparseTensor(features.requires_grad_(), coordinates)
    out = layer(x)

    weight = layer.kernel.reshape(*window.kernel_size[::-1], -1, layer.out_channels).permute(4, 3, 2, 1, 0)
    image = x.dense(torch.Size([2, 4, 36, 36, 36]), corner)[0]
    padding = [k // 2 * dilation * (k % 2) for k in window.kernel_size]
    dense = functional.conv3d(image, weight, layer.bias[0], stride, padding, dilation, 4 if channelwise else 1)
    cells = (out.C[:, 1:] - corner) // torch.tensor(out.tensor_stride)
    expected = dense[out.C[:, 0], :, cells[:, 0], cells[:, 1], cells[:, 2]]

    floored = coordinates - coordinates % torch.tensor([1, *out.tensor_stride])
    assert sorted(out.C.tolist()) == floored.unique(dim=0).tolist()
    leaves, grad = [features, *layer.parameters()], torch.randn_like(expected)
    actual = torch.autograd.grad(out.F, leaves, grad, retain_graph=True)
    assert_same([out.F, *actual], [expected, *torch.autograd.grad(expected, leaves, grad)], 1e-12)


def test_a_checkpoint_has_the_shapes_of_the_original():
    def shapes(layer):
        return {name: tuple(value.shape) for name, value in layer.state_dict().items()}

    assert shapes(TRANSPOSED(2, 5, 3, bias=True, dimension=2)) == {"kernel": (9, 2, 5), "bias": (1, 5)}
    assert shapes(CONVOLUTION(2, 5, 1, dimension=2)) == {"kernel": (2, 5)}
    assert shapes(CONVOLUTION(2, 5, 1, 2, dimension=2)) == {"kernel": (1, 2, 5)}
    assert shapes(ME.MinkowskiDepthwiseConvolution(2, 7, bias=True, dimension=2)) == {"kernel": (49, 2), "bias": (1, 2)}
    assert shapes(ME.MinkowskiInstanceNorm(2)) == {"weight": (1, 2), "bias": (1, 2)}
    assert shapes(ME.MinkowskiPReLU(2)) == {"module.weight": (2,)}
    assert shapes(ME.MinkowskiLinear(2, 5, False)) == {"linear.weight": (5, 2)}
    assert {"bn.weight", "bn.running_var"} < shapes(ME.MinkowskiSyncBatchNorm(2)).keys()


def test_strided_layers_share_their_sites_and_a_transposed_one_restores_the_order():
    x = line({5: 1, -2: 2, 0: 3})
    wide, narrow = weighted(CONVOLUTION, 3, 2)(x), ME.MinkowskiMaxPooling(2, 2, dimension=1)(x)
    assert wide.coordinate_map_key == narrow.coordinate_map_key == ME.CoordinateMapKey([2], "")
    pruned = ME.MinkowskiPruning()(narrow, torch.tensor([False, True, True]))
    assert list(values(weighted(TRANSPOSED, 2, 2)(pruned)).items()) == [(5, 10), (-2, 0), (0, 3)]


def test_a_transposed_layer_with_nothing_finer_makes_the_sites_that_the_next_one_finds():
    x = line({0: 1, 4: 2}, tensor_stride=2)
    first = weighted(TRANSPOSED, 2, 2)(x)
    assert values(first) == {0: 1, 1: 10, 4: 2, 5: 20}
    assert weighted(TRANSPOSED, 3, 2)(x).coordinate_map_key == first.coordinate_map_key
    assert len(weighted(ME.MinkowskiGenerativeConvolutionTranspose, 3, 2)(x)) == 6


def test_onto_given_sites():
    x, layer = line(X), weighted(CONVOLUTION, 3, 2)
    other = line({2: 0, 7: 0, -2: 0}, coordinate_manager=x.coordinate_manager)
    for targets in (other, other.coordinate_map_key, other.C):
        assert values(layer(x, targets)) == {2: 4, 7: 0, -2: 201}
    assert layer(x, other.C).tensor_stride == [2]
    with pytest.warns(UserWarning, match="keeps its input's sites"):
        assert values(weighted(CONVOLUTION, 1)(x, other)) == X


def test_rulebooks_are_built_once_for_each_manager():
    x, layers = line(X), [weighted(CONVOLUTION, 3), weighted(CONVOLUTION, 3), ME.MinkowskiMaxPooling(3, dimension=1)]
    layers += [weighted(CONVOLUTION, 2, 2), ME.MinkowskiAvgPooling(2, 2, dimension=1)]
    ops = [choice.key.op for choice in oddconv.explain(lambda: [layer(x) for layer in layers * 2])]
    assert (ops.count("neighbours_coo"), ops.count("cells_coo")) == (2, 1)


def test_channelwise_layers_of_both_interfaces_get_their_own_kernel():
    features, coordinates = cloud()
    calls = [
        (ME.MinkowskiChannelwiseConvolution(4, 3, dimension=3), ME.SparseTensor(features, coordinates)),
        (sparse.SubMConv3d(4, 4, 3, groups=4), sparse.SparseConvTensor(features, coordinates.abs(), [9] * 3, 2)),
    ]
    for layer, x in calls:
        choices = oddconv.explain(lambda: layer(x).features.sum().backward())  # noqa: B023
        assert [choice.kernel.name for choice in choices if "conv" in choice.key.op] == ["channelwise"] * 2


def test_the_gradients_of_every_other_kind_of_step():
    net, (features, coordinates) = Detector().double().eval(), cloud(20, dtype=torch.float64)
    assert torch.autograd.gradcheck(net, (features.requires_grad_(), coordinates), fast_mode=True)


@pytest.mark.parametrize("make", [UNet, Detector])
@pytest.mark.parametrize("training", [False, True])
def test_no_points(make, training):
    out, *grads = gradients(make().train(training), *cloud(0))
    assert len(out) == 0
    assert not any(grad.any() for grad in grads)


def test_a_shift_by_a_multiple_of_every_stride_changes_nothing():
    net, (features, coordinates) = UNet(), cloud()
    far = coordinates + torch.tensor([7, -(2**31) + 16, 2**31 - 16, 0], dtype=torch.int32)
    apart = coordinates + coordinates[:, :1] * torch.tensor([0, 2**19, -(2**19), 2**19], dtype=torch.int32)
    for moved in (far, apart):
        assert_same(net(features, moved), net(features, coordinates))


@pytest.mark.parametrize("make", [UNet, Detector])
def test_autocast(make):
    net, inputs = make().eval(), cloud()
    with torch.autocast("cpu", torch.bfloat16):
        out, *grads = gradients(net, *inputs)
        with torch.no_grad():
            fused = net(*inputs)
    assert out.dtype == fused.dtype == torch.bfloat16
    assert all(grad.dtype == torch.float32 and grad.isfinite().all() for grad in grads)
    assert_same([out, fused], [net(*inputs)] * 2, 4 * torch.finfo(torch.bfloat16).eps)
