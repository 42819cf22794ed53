"""Batch normalisation and its gradient; `ops.batch_norm` has the formula.

Rows go block by block, so that the steps of a formula meet in cache. Each per-channel vector is repeated to a
block's shape: NumPy then runs one long vector loop a block, where broadcasting would run a short one a row.
The per-channel operands have the dtype in which to compute.
"""

from collections.abc import Iterator

import numpy as np

from oddconv.base.checks import Array
from oddconv.kernels.cpu.runtime.buffers import empty
from oddconv.kernels.plain.elementwise import masked
from oddconv.kernels.plain.function import serves
from oddconv.ops.batch_norm import BatchNormProblem

_BLOCK = 16384  # elements


class _Blocks:
    def __init__(self, p: BatchNormProblem, dtype: np.dtype) -> None:
        self._rows = p.rows
        self._dtype = dtype
        self._shape = (max(min(_BLOCK // max(p.channels, 1), p.rows), 1), p.channels)

    def tile(self, vector: Array | float = 0) -> Array:
        """A block with `vector` in every row."""
        return np.full(self._shape, vector, self._dtype)

    def over(self, arrays: list[Array], tiles: list[Array]) -> Iterator[list[Array]]:
        """For each block, its rows of every array, then as many rows of every tile."""
        for start in range(0, self._rows, self._shape[0]):
            stop = min(start + self._shape[0], self._rows)
            yield [array[start:stop] for array in arrays] + [tile[: stop - start] for tile in tiles]


def _moments(blocks: _Blocks, features: Array) -> tuple[Array, Array]:
    """The mean and the biased variance in float64. The second pass corrects the first one's rounding."""
    total = blocks.tile()
    for x, partial in blocks.over([features], [total]):
        partial += x
    guess = blocks.tile(total.sum(0, np.float64) / len(features))
    first, second = blocks.tile(), blocks.tile()
    for x, centre, linear, square, deviation in blocks.over([features], [guess, first, second, total]):
        np.subtract(x, centre, out=deviation)
        linear += deviation
        deviation *= deviation
        square += deviation
    error, spread = (partial.sum(0, np.float64) / len(features) for partial in (first, second))
    return guess[0] + error, np.maximum(spread - error**2, 0)


def _statistics(p: BatchNormProblem, features: Array, mean: Array, variance: Array) -> tuple[Array, Array, Array]:
    """The mean and the variance to normalise by, and the inverse of the standard deviation."""
    if not p.stored_statistics and p.rows:
        mean, variance = (moment.astype(mean.dtype) for moment in _moments(_Blocks(p, mean.dtype), features))
    return mean, variance, 1 / np.sqrt(variance + p.epsilon)


def _normalised(p: BatchNormProblem, features: Array, mean: Array, gain: Array, bias: Array) -> tuple[Array, Array]:
    """The result in the dtype of the computation, and the ReLU's mask."""
    blocks = _Blocks(p, mean.dtype)
    out = empty(features.shape, mean.dtype)
    mask = empty(features.shape, bool) if p.relu else mean[:0].copy()
    tiles = [blocks.tile(vector) for vector in (mean, gain, bias, 0)]
    for x, y, positive, centre, factor, shift, zero in blocks.over([features, out, mask], tiles):
        np.subtract(x, centre, out=y)
        y *= factor
        y += shift
        if p.relu:
            np.greater(y, zero, out=positive)
            np.maximum(y, zero, out=y)
    return out, mask


@serves("batch_norm_coo")
def batch_norm(
    p: BatchNormProblem, features: Array, scale: Array, bias: Array, mean: Array, variance: Array
) -> tuple[Array, ...]:
    """The six outputs, in the signature's order."""
    used_mean, used_variance, inverse = _statistics(p, features, mean, variance)
    y, mask = _normalised(p, features, used_mean, scale * inverse, bias)
    mean_out, variance_out = (
        stored.copy() if used is stored else p.momentum * stored + (1 - p.momentum) * used
        for stored, used in ((mean, used_mean), (variance, used_variance))
    )
    return y.astype(p.dtype, copy=False), mean_out, variance_out, used_mean.copy(), inverse, mask


@serves("batch_norm_coo_grad")
def batch_norm_grad(
    p: BatchNormProblem,
    grad: Array,
    features: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    wrt: frozenset[str],
) -> dict[str, Array]:
    """The gradients of `x`, `scale` and `bias`."""
    blocks = _Blocks(p, mean.dtype)
    mean, _, inverse = _statistics(p, features, mean, variance)
    gain = scale * inverse
    if p.relu:
        grad = masked(grad, _normalised(p, features, mean, gain, bias)[1])
    means = blocks.tile(mean)
    sums = blocks.tile()
    products = blocks.tile()
    scratch = blocks.tile()
    for g, x, centre, total, product, deviation in blocks.over([grad, features], [means, sums, products, scratch]):
        total += g
        np.subtract(x, centre, out=deviation)
        deviation *= g
        product += deviation
    grads = {"bias": sums.sum(0, np.float64), "scale": products.sum(0, np.float64) * inverse}
    if "x" in wrt and (p.stored_statistics or not p.rows):
        grads["x"] = grad * gain
    elif "x" in wrt:  # every row also moved the batch's mean and variance
        grads["x"] = empty(features.shape, mean.dtype)
        tiles = [means, *map(blocks.tile, (grads["scale"] * inverse / -p.rows, grads["bias"] / p.rows, gain))]
        for g, x, out, centre, slope, level, factor in blocks.over([grad, features, grads["x"]], tiles):
            np.subtract(x, centre, out=out)
            out *= slope
            out += g
            out -= level
            out *= factor
    return {name: grads[name] for name in wrt}
