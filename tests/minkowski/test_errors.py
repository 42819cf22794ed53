"""Bad input gets an error that says what to do."""

import pytest
import torch

from oddconv.torch import minkowski as ME
from tests.minkowski.nets import line

Mode = ME.SparseTensorQuantizationMode
ONES, TWICE = torch.ones(2, 1), torch.zeros(2, 2, dtype=torch.int32)
LIMIT = 2**31 - 1


def convolution(*window, kind=ME.MinkowskiConvolution, channels=1, dimension=1):
    return kind(channels, 1, *window, dimension=dimension)


def sibling(x):
    return line({0: 1, 2: 2}, coordinate_manager=x.coordinate_manager)


def pruned_slice(x):
    field = ME.TensorField(x.F, x.C)
    return ME.MinkowskiPruning()(field.sparse(), torch.tensor([True, False])).slice(field)


REFUSALS = {
    "share a coordinate manager": [
        lambda x: x + line({0: 1}),
        lambda x: ME.cat(x, line({0: 1, 2: 2})),
        lambda x: ME.MinkowskiUnion()(x, line({0: 1})),
        lambda x: convolution(3)(x, line({0: 1})),
        lambda x: ME.MinkowskiBroadcast()(x, ME.MinkowskiGlobalPooling()(line({0: 1}))),
    ],
    "same coordinate map key": [lambda x: ME.cat(x, sibling(x)), lambda x: x.__iadd__(sibling(x))],
    "has no sites at tensor stride": [
        lambda x: convolution(3)(x, ME.CoordinateMapKey([4], "")),
        lambda x: ME.SparseTensor(ONES, coordinate_map_key=sibling(x)._key, coordinate_manager=ME.CoordinateManager(1)),
    ],
    "does not divide": [
        lambda x: convolution(2, 2, kind=ME.MinkowskiConvolutionTranspose)(x),
        lambda x: ME.MinkowskiPoolingTranspose(3, 3, dimension=1)(line({0: 1}, tensor_stride=2)),
    ],
    "too far apart": [lambda x: ME.SparseTensor(ONES, torch.tensor([[0] * 4, [0, LIMIT, LIMIT, LIMIT]]))],
    "does not fit int32": [
        lambda x: convolution(3, kind=ME.MinkowskiGenerativeConvolutionTranspose)(line({LIMIT: 1})),
        lambda x: convolution(3, 3)(line({-LIMIT - 1: 1})),
    ],
    "finite and fit int32": [
        lambda x: ME.SparseTensor(ONES, TWICE.long() + LIMIT + 1),
        lambda x: ME.TensorField(ONES, TWICE + torch.nan),
        lambda x: x.features_at_coordinates(TWICE + torch.inf),
        lambda x: ME.utils.sparse_quantize(ONES, quantization_size=1e-12),
    ],
    "2 rows, but there are 1": [
        lambda x: ME.SparseTensor(ONES, TWICE[:1]),
        lambda x: setattr(line({0: 1}), "_F", ONES),
    ],
    "1 to 4 axes": [lambda x: ME.SparseTensor(ONES, TWICE.repeat(1, 3))],
    "1, 2, 3 or 4": [lambda x: convolution(3, dimension=None), lambda x: convolution(3, dimension=6)],
    "has dimension 2": [lambda x: convolution(3, dimension=2)(x)],
    "the coordinate manager has 1": [lambda x: ME.SparseTensor(ONES, TWICE.repeat(1, 2), 1, None, x._manager)],
    "give either coordinates": [
        lambda x: ME.SparseTensor(ONES),
        lambda x: ME.SparseTensor(ONES, TWICE, 1, x.coordinate_map_key, x.coordinate_manager),
    ],
    "contradicts": [lambda x: ME.SparseTensor(ONES, None, 4, x.coordinate_map_key, x.coordinate_manager)],
    "kernel_size must be at least 1": [lambda x: convolution()],
    "in_channels=3": [lambda x: convolution(3, channels=3)(x), lambda x: convolution(1, channels=3)(x)],
    "odd kernel_size": [lambda x: ME.KernelGenerator(2, region_type=ME.RegionType.HYPER_CROSS, dimension=1)],
    "HYPER_CUBE or a HYPER_CROSS": [
        lambda x: ME.KernelGenerator(3, region_type=ME.RegionType(2), region_offsets=TWICE, dimension=2),
        lambda x: ME.KernelGenerator(3, axis_types=[ME.RegionType.HYPER_CUBE], dimension=1),
    ],
    "needs distinct coordinates": [lambda x: ME.SparseTensor(ONES, TWICE, quantization_mode=Mode.NO_QUANTIZATION)],
    "quantization_mode must be": [lambda x: ME.TensorField(ONES, TWICE, quantization_mode=Mode.NO_QUANTIZATION)],
    "not UNWEIGHTED_SUM": [lambda x: x.slice(ME.TensorField(ONES, TWICE, quantization_mode=Mode.UNWEIGHTED_SUM))],
    "1 points of the field are in no site": [pruned_slice],
    "one value for each of the 2 rows": [lambda x: ME.MinkowskiPruning()(x, torch.tensor([True]))],
    "tensor of booleans": [lambda x: ME.MinkowskiPruning()(x, torch.ones(2))],
    "must be globally pooled": [lambda x: ME.MinkowskiBroadcastMultiplication()(x, x)],
    "takes no strided layer": [lambda x: convolution(3, 2)(ME.MinkowskiGlobalPooling()(x))],
    "takes no others": [lambda x: ME.MinkowskiGlobalPooling()(x, x)],
    "give a min_coordinate": [lambda x: line({-1: 1}).dense(), lambda x: x.dense(min_coordinate=torch.IntTensor([1]))],
    "enlarge the shape": [lambda x: x.dense(torch.Size([1, 1, 2]))],
    "give the shape": [lambda x: line({}).dense()],
    "negative batch index": [lambda x: ME.SparseTensor(ONES, TWICE - 1).decomposed_features],
    "takes a SparseTensor": [lambda x: convolution(3)(ONES), lambda x: ME.MinkowskiReLU()(ONES), lambda x: x + 1],
    "needs return_index": [lambda x: ME.utils.sparse_quantize(ONES, return_inverse=True)],
    "rows of features": [lambda x: ME.utils.sparse_collate([ONES, ONES[:1]], [ONES[:1], ONES])],
}


@pytest.mark.parametrize(("message", "call"), [(text, call) for text, calls in REFUSALS.items() for call in calls])
def test_refusals(message, call):
    with pytest.raises((ValueError, TypeError), match=message):
        call(line({0: 1, 2: 2}))


@pytest.mark.parametrize("name", ["F", "C", "tensor_stride"])
def test_what_cannot_be_assigned(name):
    with pytest.raises(AttributeError):
        setattr(line({0: 1}), name, ONES)
