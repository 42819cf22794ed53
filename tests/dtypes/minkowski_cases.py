"""MinkowskiEngine's interface, on features near the top of float16's range."""

import torch

import oddconv.torch.minkowski as ME
from oddconv.torch.minkowski.activations import MinkowskiNonlinearityBase
from tests.dtypes.harness import case, each
from tests.dtypes.sparse_cases import sites

NAME = "oddconv.torch.minkowski"
_ARGUMENTS = {
    "MinkowskiThreshold": (1e4, 0),
    **{f"Minkowski{kind}": (1,) for kind in ("Softmax", "Softmin", "LogSoftmax")},
}
_ACTIVATIONS = [kind.__name__ for kind in MinkowskiNonlinearityBase.__subclasses__() if kind.__name__ in ME.__all__]


def tensor(n, low=3e4, high=6e4, side=4):
    return ME.SparseTensor(n.leaf(low, high, 2 * side**3 - 1, 4), sites(3, side))


def beside(n, x, low, high):
    features = n.leaf(low, high, *x.F.shape)
    return ME.SparseTensor(features, coordinate_map_key=x.coordinate_map_key, coordinate_manager=x.coordinate_manager)


def cancelling(n):
    """The first two add up to more than 65504."""
    x = tensor(n)
    return x, beside(n, x, 2e4, 3e4), beside(n, x, -4e4, -3e4)


@each(NAME, _ACTIVATIONS, roundings=4)
def _(n, name):
    return n.module(getattr(ME, name)(*_ARGUMENTS.get(name, ()))).eval()(tensor(n, -3e4, 3e4)).F.detach()


@each(NAME, [f"Minkowski{kind}" for kind in ("Convolution", "ConvolutionTranspose", "GenerativeConvolutionTranspose")])
def _(n, name):
    layer = getattr(ME, name)(4, 4, kernel_size=3, bias=True, dimension=3)
    return n.module(layer, 0.009)(tensor(n, 0, 3e4)).F


@each(NAME, "MinkowskiChannelwiseConvolution MinkowskiDepthwiseConvolution")
def _(n, name):
    return n.module(getattr(ME, name)(4, kernel_size=3, bias=True, dimension=3), 0.03)(tensor(n)).F


@case(NAME, "MinkowskiLinear MinkowskiSinusoidal", roundings=4)
def _(n):
    return n.module(ME.MinkowskiLinear(4, 4))(tensor(n)).F, n.module(ME.MinkowskiSinusoidal(4, 4))(tensor(n, 0, 1)).F


@each(NAME, "MinkowskiAvgPooling MinkowskiMaxPooling MinkowskiSumPooling")
def _(n, name):
    return getattr(ME, name)(2, 2, dimension=3)(tensor(n, 0, 8e3 if "Sum" in name else 6e4)).F


@case(NAME, "MinkowskiPoolingTranspose")
def _(n):
    return ME.MinkowskiPoolingTranspose(2, 2, dimension=3)(ME.MinkowskiMaxPooling(2, 2, dimension=3)(tensor(n))).F


@each(NAME, [f"MinkowskiGlobal{kind}Pooling" for kind in ("", "Avg", "Max", "Sum")])
def _(n, name):
    return getattr(ME, name)()(tensor(n, 0, 20 if "Sum" in name else 6e4, side=14)).F


@each(NAME, [f"MinkowskiBroadcast{kind}" for kind in ("", "Addition", "Concatenation", "Multiplication")], roundings=2)
def _(n, name):
    x = tensor(n, 0, 250, side=14)
    return getattr(ME, name)()(x, ME.MinkowskiGlobalMaxPooling()(beside(n, x, 0, 250))).F


@each(
    NAME,
    [f"Minkowski{kind}Norm" for kind in ("Batch", "SyncBatch", "Instance", "StableInstance")],
    roundings=4,
    cancels=True,
)
def _(n, name):
    return n.module(getattr(ME, name)(4), 100)(tensor(n, 0, 6e4)).F


@each(NAME, "sum mean cat")
def _(n, name):
    return getattr(ME, name)(*cancelling(n)).F


@case(NAME, "var", roundings=2)
def _(n):
    x = tensor(n, 1000, 1300)
    return ME.var(x, *[beside(n, x, 1000, 1300) for _ in range(8)]).F


@each(NAME, [f"MinkowskiStack{kind}" for kind in ("Cat", "Mean", "Sum", "Var")], roundings=2)
def _(n, name):
    branches = [ME.MinkowskiReLU(), ME.MinkowskiHardtanh(0, 200), ME.MinkowskiReLU()]
    return getattr(ME, name)(*branches)(tensor(n, 0, 500 if "Var" in name else 3e4)).F


@case(NAME, "MinkowskiUnion")
def _(n):
    return ME.MinkowskiUnion()(*cancelling(n)).F


@case(NAME, "SparseTensor TensorField MinkowskiToSparseTensor")
def _(n):
    points = n.integers(2, 5000, 4)
    average = ME.SparseTensorQuantizationMode.UNWEIGHTED_AVERAGE
    field = ME.TensorField(n.leaf(3e4, 6e4, 5000, 2), points.float())
    merged = ME.SparseTensor(n.leaf(3e4, 6e4, 5000, 2), points, quantization_mode=average)
    return merged.F, ME.MinkowskiToSparseTensor()(field).F


@case(NAME, "MinkowskiInterpolation MinkowskiInterpolationFunction")
def _(n):
    x, y, points = tensor(n), tensor(n), n.uniform(0, [0, 3, 3, 3], 3000, 4)
    direct = ME.MinkowskiInterpolationFunction.apply(y.F, points, y.coordinate_map_key, y.coordinate_manager)
    return ME.MinkowskiInterpolation()(x, points), direct[0]


@case(NAME, "spmm MinkowskiSPMMFunction MinkowskiSPMMAverageFunction MinkowskiDirectMaxPoolingFunction", terms=3000)
def _(n):
    rows, columns, values = n.integers(3, 9000), n.integers(3, 9000), n.uniform(0, 3e-4, 9000)
    return [
        ME.spmm(rows, columns, values, (3, 3), n.leaf(3e4, 6e4, 3, 2)),
        ME.MinkowskiSPMMFunction.apply(rows, columns, values, (3, 3), n.leaf(3e4, 6e4, 3, 2)),
        ME.MinkowskiSPMMAverageFunction.apply(rows, columns, (3, 3), n.leaf(3e4, 6e4, 3, 2)),
        ME.MinkowskiDirectMaxPoolingFunction.apply(columns, rows, n.leaf(3e4, 6e4, 3, 2), 3),
    ]


@case(NAME, "to_sparse to_sparse_all MinkowskiToDenseTensor MinkowskiToFeature MinkowskiPruning")
def _(n):
    pruned = ME.MinkowskiPruning()(tensor(n), torch.arange(127) % 2 == 0)
    made = [convert(n.leaf(3e4, 6e4, 1, 4, 3, 3)).F for convert in (ME.to_sparse, ME.to_sparse_all)]
    return made, ME.MinkowskiToFeature()(pruned), ME.MinkowskiToDenseTensor()(tensor(n))


_LAYER_FUNCTIONS = {
    "Convolution": lambda n, x, window: (x.F, n.leaf(0, 0.009, 27, 4, 4), window, ME.ConvolutionMode.DEFAULT),
    "ConvolutionTranspose": lambda n, x, window: (x.F, n.leaf(0, 0.009, 27, 4, 4), window, ME.ConvolutionMode.DEFAULT),
    "LocalPooling": lambda n, x, window: (x.F, ME.PoolingMode.LOCAL_AVG_POOLING, window),
    "LocalPoolingTranspose": lambda n, x, window: (x.F / 32, ME.PoolingMode.LOCAL_SUM_POOLING, window),
    "GlobalPooling": lambda n, x, window: (x.F, ME.PoolingMode.GLOBAL_AVG_POOLING_KERNEL),
    "InstanceNorm": lambda n, x, window: (x.F,),
    "Pruning": lambda n, x, window: (x.F, torch.arange(len(x.F)) % 2 == 0),
}


@each(NAME, [f"Minkowski{kind}Function" for kind in _LAYER_FUNCTIONS], cancels=True)
def _(n, name):
    x, window = tensor(n), ME.KernelGenerator(3, dimension=3)
    arguments = _LAYER_FUNCTIONS[name.removeprefix("Minkowski").removesuffix("Function")](n, x, window)
    return getattr(ME, name).apply(*arguments, x.coordinate_map_key, None, x.coordinate_manager)


@case(NAME, "MinkowskiUnionFunction MinkowskiBroadcastFunction")
def _(n):
    terms = cancelling(n)
    x = terms[0]
    pooled = ME.MinkowskiGlobalMaxPooling()(beside(n, x, 0, 100))
    key, manager = x.coordinate_map_key, x.coordinate_manager
    addends = beside(n, x, 3e4, 6e4).F, pooled.F, ME.BroadcastMode.ELEMENTWISE_ADDITON
    return [
        ME.MinkowskiUnionFunction.apply([key] * 3, None, manager, *(term.F for term in terms)),
        ME.MinkowskiBroadcastFunction.apply(*addends, key, pooled.coordinate_map_key, manager),
    ]
