"""spconv's and NumPy's sparse interfaces. Sums on the way pass 65504, or have more terms than a half type counts."""

import importlib

import numpy as np
import torch

from oddconv import sparse
from oddconv.torch import sparse as spconv
from tests.dtypes.harness import NUMPY_FLOATS, case, each

SPCONV = "oddconv.torch.sparse"


def sites(rank, side=4):
    return torch.ones(2, *[side] * rank).nonzero().int()[1:]


def tensor(n, rank=3, side=4, low=3e4, high=6e4):
    indices = sites(rank, side)
    return spconv.SparseConvTensor(n.leaf(low, high, len(indices), 4), indices, [side] * rank, 2)


def of_every_rank(*names):
    return [f"{name}{rank}d" for name in names for rank in (1, 2, 3, 4)]


@each(SPCONV, of_every_rank("SubMConv", "SparseConv", "SparseConvTranspose"))
def _(n, name):
    rank = int(name[-2])
    kernel = [1, 3, 3, 3][-rank:]
    layer = getattr(spconv, name)(4, 4, kernel, stride=kernel if "Transpose" in name else 1)
    return n.module(layer, 0.25 / 3**rank)(tensor(n, rank, side=3, low=0, high=3e4)).features


@each(SPCONV, of_every_rank("SparseInverseConv"), roundings=2)
def _(n, name):
    rank = int(name[-2])
    pooled = getattr(spconv, f"SparseAvgPool{rank}d")(2, indice_key="down")(tensor(n, rank))
    return n.module(getattr(spconv, name)(4, 4, 2, indice_key="down"))(pooled).features


@each(SPCONV, of_every_rank("SparseAvgPool", "SparseMaxPool"))
def _(n, name):
    return getattr(spconv, name)(2)(tensor(n, int(name[-2]))).features


@case(SPCONV, "SparseGlobalAvgPool")
def _(n):
    """Equal terms all round one way, so a running sum of them drifts."""
    return spconv.SparseGlobalAvgPool()(tensor(n, side=42, low=1000.7, high=1000.7))


@each(SPCONV, "SparseGlobalMaxPool ToDense")
def _(n, name):
    return getattr(spconv, name)()(tensor(n))


@each(SPCONV, "SparseBatchNorm SparseSyncBatchNorm", roundings=4, cancels=True)
def _(n, name):
    norm = n.module(getattr(spconv, name)(4), 100)
    return norm(tensor(n, low=0, high=600)).features, norm.running_mean, norm.running_var


@case(SPCONV, "SparseSequential SparseReLU SparseConvTensor")
def _(n):
    """In inference, which fuses the three."""
    layers = spconv.SubMConv3d(4, 4, 3), torch.nn.BatchNorm1d(4), spconv.SparseReLU()
    with torch.no_grad():
        return n.module(spconv.SparseSequential(*layers), 0.009).eval()(tensor(n)).dense()


@each(SPCONV, "AddTable AddTableMisaligned JoinTable")
def _(n, name):
    return getattr(spconv, name)()([tensor(n), tensor(n, low=2e4, high=3e4), tensor(n, low=-4e4, high=-3e4)]).features


@case(f"{SPCONV}.functional", "sparse_add sparse_add_hash_based")
def _(n):
    return spconv.functional.sparse_add(*[tensor(n, 1, low=100, high=101) for _ in range(300)]).features


@each(f"{SPCONV}.functional", "indice_conv indice_subm_conv indice_inverse_conv indice_maxpool")
def _(n, name):
    x, ones = tensor(n), [1] * 3
    window = [3] * 3, ones, ones, ones, [0] * 3
    _, *pairs = spconv.ops.get_indice_pairs(x.indices, 2, [4] * 3, spconv.ConvAlgo.Native, *window, "subm" in name)
    if "inverse" in name:
        return spconv.functional.indice_inverse_conv(
            n.leaf(0, 6e4, 128, 4), n.leaf(0, 0.009, 4, 3, 3, 3, 4), *pairs, 127
        )
    filters = [] if "pool" in name else [n.leaf(0, 0.009, 4, 3, 3, 3, 4)]
    return getattr(spconv.functional, name)(x.features, *filters, *pairs, 127 if "subm" in name else 128)


@case(f"{SPCONV}.utils", "PointToVoxel gather_features_by_pc_voxel_id", narrows=True)
def _(n):
    generator = spconv.utils.PointToVoxel([8] * 3, [0] * 3 + [2048] * 3, 4, 50, 200)
    results = generator.generate_voxel_with_id(n.uniform([1000] * 3 + [0], [1015] * 3 + [6e4], 900, 4), empty_mean=True)
    return results, spconv.utils.gather_features_by_pc_voxel_id(n.uniform(0, 6e4, 50, 2), results[3])


@each("spconv.utils", [f"Point2VoxelCPU{rank}d" for rank in (1, 2, 3, 4)], dtypes=NUMPY_FLOATS, narrows=True)
def _(n, name):
    rank = int(name[-2])
    generator = getattr(importlib.import_module("spconv.utils"), name)(
        [8] * rank, [0] * rank + [2048] * rank, 4, 50, 200
    )
    points = importlib.import_module("cumm.tensorview").from_numpy(n.uniform(1000, 1015, 900, 4).numpy())
    return [result.numpy() for result in generator.point_to_voxel_empty_mean(points)]


def coo(n, low=3e4, high=6e4):
    indices = sites(3).numpy().T
    return sparse.coo_tensor(indices, n.uniform(low, high, indices.shape[1], 4).numpy())


def with_gradients(n, name, *operands, largest=2**-11, smallest=0, **options):
    out = getattr(sparse, name)(*operands, **options)
    result = out[0] if isinstance(out, tuple) else out
    grad = n.uniform(smallest, largest, *getattr(result, "values", result).shape).numpy()
    return out, getattr(sparse, f"{name}_grad")(grad, *operands, **options)


def numpy_case(*names, **settings):
    return case("oddconv.sparse", " ".join(f"{name} {name}_grad" for name in names), NUMPY_FLOATS, **settings)


@numpy_case("conv", "conv3d", "conv_transpose", "inverse_conv")
def _(n):
    weight, bias = n.uniform(0, 0.009, 3, 3, 3, 4, 4).numpy(), n.uniform(0, 100, 4).numpy()
    pooled = sparse.max_pool(coo(n), 3, stride=1, key="down")
    return [
        with_gradients(n, "conv", coo(n), weight, bias),
        with_gradients(n, "conv3d", coo(n), weight),
        with_gradients(n, "conv_transpose", coo(n), weight, bias, stride=3),
        with_gradients(n, "inverse_conv", pooled, weight, bias, key="down"),
    ]


@numpy_case("avg_pool", "max_pool", "relu", "values", "to_dense")
def _(n):
    pools = [with_gradients(n, name, coo(n), 2) for name in ("avg_pool", "max_pool")]
    return pools, [with_gradients(n, name, coo(n, -6e4)) for name in ("relu", "values", "to_dense")]


@numpy_case("batch_norm")
def _(n):
    vectors = {name: n.uniform(1, 100, 4).numpy() for name in ("scale", "bias", "mean", "variance")}
    return with_gradients(n, "batch_norm", coo(n), smallest=-100, largest=100, **vectors)


@numpy_case("add")
def _(n):
    wide = np.full(4, -70_000, np.float64 if n.stored == torch.float64 else np.float32)
    return [with_gradients(n, "add", coo(n), y, largest=6e4) for y in (coo(n, -6e4, 0), wide)]


@numpy_case("coalesce", "to_csr", "to_coo", "from_dense", "coo_tensor", "csr_tensor")
def _(n):
    indices, values = n.integers(2, 2, 200_000).numpy(), n.uniform(0.9, 1.1, 200_000).numpy()
    crowded, large = sparse.coo_tensor(indices, values), n.uniform(0, 6e4, 2, 2).numpy()
    return [
        [with_gradients(n, name, crowded) for name in ("coalesce", "to_csr")],
        with_gradients(n, "to_coo", sparse.from_dense(large, layout="csr")),
        with_gradients(n, "from_dense", large),
        with_gradients(n, "coo_tensor", [[0, 1]], large),
        with_gradients(n, "csr_tensor", [0, 2], [0, 1], large[0], (1, 2)),
    ]


@numpy_case("voxelize")
def _(n):
    points = n.uniform([1000] * 3 + [0], [1015] * 3 + [6e4], 30_000, 4).numpy()
    return with_gradients(n, "voxelize", points, 8, largest=6e4, bounds=[0] * 3 + [2048] * 3)
