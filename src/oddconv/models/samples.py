"""Made-up inputs for a model, for when the user gives none."""

import math
from typing import TYPE_CHECKING

import numpy as np

from oddconv.base.checks import Array
from oddconv.base.memory import check_fits

if TYPE_CHECKING:
    from oddconv.models.model import Model, TensorInfo

_SIDE = 64  # for a free axis other than the batch
_SITES = 4096


def sparse_inputs(model: "Model") -> tuple["TensorInfo", "TensorInfo"] | None:
    """The inputs for features [n, C] and for indices [n, 4] or [4, n], if the model has one of each."""
    tables = [(info, info.dtype.kind) for info in model.inputs if info.dtype and len(info.shape or ()) == 2]
    features = [info for info, kind in tables if kind == "f"]
    indices = [info for info, kind in tables if kind == "i" and 4 in (info.shape or ())]
    return (features[0], indices[0]) if len(features) == len(indices) == 1 else None


def sample_inputs(model: "Model") -> dict[str, Array]:
    """Random floats, ones for integers, and distinct sites in a corner of a sparse model's grid."""
    rng = np.random.default_rng(0)
    arrays = {}
    rows = 1
    if (pair := sparse_inputs(model)) and pair[0].shape and pair[1].shape:
        sites = _sites(rng, model.grid, pair[0].shape[0]).astype(pair[1].dtype)
        arrays[pair[1].name] = sites if pair[1].shape[1] == 4 else sites.T
        rows = len(sites)
    for info in model.inputs:
        if info.name in arrays:
            continue
        if info.dtype is None or info.shape is None:
            raise ValueError(f"the input {info} has no declared shape to make a sample from")
        free = (rows, *[_SIDE] * len(info.shape))
        shape = [n if isinstance(n, int) else free[axis] for axis, n in enumerate(info.shape)]
        check_fits(f"the input {info.name!r}", shape, 8)
        arrays[info.name] = (rng.random(shape) if info.dtype.kind == "f" else np.ones(shape)).astype(info.dtype)
    return arrays


def _sites(rng: np.random.Generator, extent: tuple[int, ...] | None, declared: object) -> Array:
    """Random sorted sites [n, 4] that fill about a quarter of a corner of the grid. `declared` may fix n."""
    wanted = declared if isinstance(declared, int) else _SITES
    grid = [min(n, math.ceil((4 * wanted) ** (1 / 3))) for n in extent[1:]] if extent else [_SIDE] * 3
    count = wanted if isinstance(declared, int) else min(wanted, -(-math.prod(grid) // 4))
    cells = np.sort(rng.choice(math.prod(grid), count, replace=False))
    return np.stack(np.unravel_index(cells, (1, *grid)), 1)
