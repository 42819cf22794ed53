"""The functions that clients call on plain features, with a manager's maps. Autograd follows the ops inside them."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_compiling

from oddconv.torch.minkowski.keys import CoordinateMapKey
from oddconv.torch.minkowski.manager import CoordinateManager
from oddconv.torch.minkowski.reductions import gather_rows, like_fractions_of, reduce_rows, widened
from oddconv.torch.minkowski.tensors import SparseTensor


def _rows(name: str, rows: Tensor, limit: int, pairs: int) -> Tensor:
    """As int64. The original also takes floats."""
    if rows.dtype not in (torch.int32, torch.int64, torch.float32, torch.float64):
        raise TypeError(f"{name} must be int32 or int64, or whole numbers in float32 or float64, got {rows.dtype}")
    if rows.dtype == torch.float32 and limit > 2**24:
        raise TypeError(f"{name} in float32 cannot tell {limit} rows apart; give them as integers")
    if rows.shape != (pairs,):
        raise ValueError(f"{name} must have one entry for each of {pairs} pairs, got shape {tuple(rows.shape)}")
    if not is_compiling() and pairs:
        least, most = torch.stack(rows.aminmax()).tolist()
        if not 0 <= least <= most < limit:
            raise ValueError(f"{name} must be from 0 to {limit - 1}, but reach from {least} to {most}")
        if rows.is_floating_point() and rows.frac().any():
            raise ValueError(f"{name} must be whole numbers, got {rows[rows.frac() != 0][0].item()}")
    return rows.long()


def _entries(rows: Tensor, cols: Tensor, size: Sequence[int], mat: Tensor) -> tuple[Tensor, Tensor]:
    """For each entry of a sparse matrix, its row, and the row of `mat` that it multiplies, widened."""
    if len(size) != 2 or mat.dim() != 2 or mat.shape[0] != size[1]:
        raise ValueError(f"a sparse matrix of size {tuple(size)} cannot multiply mat of shape {tuple(mat.shape)}")
    pairs = rows.numel()
    return _rows("rows", rows, size[0], pairs), widened(mat).index_select(0, _rows("cols", cols, size[1], pairs))


def spmm(
    rows: Tensor,
    cols: Tensor,
    vals: Tensor,
    size: Sequence[int],
    mat: Tensor,
    is_sorted: bool = False,
    cuda_spmm_alg: int = 1,
) -> Tensor:
    """A COO matrix times `mat`, which alone gets a gradient. `is_sorted` and `cuda_spmm_alg` have no effect."""
    targets, factors = _entries(rows, cols, size, mat)
    if vals.shape not in (targets.shape, (*targets.shape, 1)):
        raise ValueError(f"vals must have one value for each of {len(targets)} pairs, got shape {tuple(vals.shape)}")
    sums = reduce_rows(factors * vals.detach().reshape(-1, 1), targets, size[0], "sum")
    return sums.to(torch.promote_types(mat.dtype, vals.dtype))


class MinkowskiSPMMFunction:
    @staticmethod
    def apply(
        rows: Tensor, cols: Tensor, vals: Tensor, size: Sequence[int], mat: Tensor, cuda_spmm_alg: int = 1
    ) -> Tensor:
        return spmm(rows, cols, vals, size, mat)


class MinkowskiSPMMAverageFunction:
    @staticmethod
    def apply(rows: Tensor, cols: Tensor, size: Sequence[int], mat: Tensor, cuda_spmm_alg: int = 1) -> Tensor:
        """For each row, the average of `mat` over its columns."""
        targets, factors = _entries(rows, cols, size, mat)
        return like_fractions_of(mat, reduce_rows(factors, targets, size[0], "average"))


class MinkowskiDirectMaxPoolingFunction:
    @staticmethod
    def apply(in_map: Tensor, out_map: Tensor, in_feat: Tensor, out_nrows: int, is_sorted: bool = False) -> Tensor:
        """For each output row, the maximum over the input rows that are paired with it, or zero."""
        if in_feat.dim() != 2:
            raise ValueError(f"in_feat must have shape (rows, channels), got {tuple(in_feat.shape)}")
        sources = _rows("in_map", in_map, in_feat.shape[0], in_map.numel())
        targets = _rows("out_map", out_map, out_nrows, in_map.numel())
        return reduce_rows(gather_rows(in_feat, sources), targets, out_nrows, "max")


class MinkowskiInterpolationFunction:
    @staticmethod
    def apply(
        input_features: Tensor,
        tfield: Tensor,
        in_coordinate_map_key: CoordinateMapKey,
        coordinate_manager: CoordinateManager,
    ) -> tuple[Tensor, ...]:
        """The features at the points, and then the site, the point and the weight of each corner that exists."""
        x = SparseTensor(
            input_features, coordinate_map_key=in_coordinate_map_key, coordinate_manager=coordinate_manager
        )
        corners = coordinate_manager._corners(in_coordinate_map_key, tfield)
        return corners.blend(x.features), *corners.listed()
