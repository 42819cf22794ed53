"""The gradients of sampling: for the image, the offsets and the mask.

The samples' gradients [tile, channels] go through `unblend`, which adds to the image's gradient [pixels, channels] and
leaves their dot products with each corner [corners, tile]. `position_grads` turns those into the gradients of the
offsets and the mask.
"""

from typing import NamedTuple

from oddconv.kernels.cpu.compiler.native import Floats, Variant, address, registers
from oddconv.kernels.cpu.compiler.translate import inline, routine
from oddconv.kernels.cpu.deform.sampling import Sampler, Table, corner_row
from oddconv.kernels.cpu.simd.vector import fma, load, load_part, splat, store, store_part, total

_UNSIGNED = 2**32 - 1
_VECTORS = 2  # of a corner at a time, so that stores to one cache line follow each other


class Planes(NamedTuple):
    """A run of channels in one image, and in a window of its gradient. `grad` may be null."""

    image: Floats
    grad: Floats
    grad_step: int
    low: int  # the window's pixels
    high: int
    waste: Floats  # the gradient of the corners outside the image goes here
    channels: int


class _Corners(NamedTuple):
    """Registers for each corner of one sample."""

    rows: Floats
    targets: Floats
    weights: Floats
    products: Floats


@inline
def _visit(
    v: Variant, c: _Corners, grad: Floats, sample: Floats, first: int, vectors: int, left: int, scatters: int
) -> None:
    """`unblend` for a run of vectors from the channel `first` on, each of `left` channels or whole."""
    grads = registers(splat(v, 0))
    sums = registers(splat(v, 0))
    for u in range(vectors):
        grads[u] = load_part(v, grad + (first + u * v.lanes), left)
        sums[u] = splat(v, 0)
    for corner in range(v.corners):
        for u in range(vectors):
            value = load_part(v, c.rows[corner] + (first + u * v.lanes), left)
            sums[u] = fma(c.weights[corner], value, sums[u])
            c.products[corner] = fma(grads[u], value, c.products[corner])
    for u in range(vectors):
        store(sample + (first + u * v.lanes), sums[u])
    if scatters:
        for corner in range(v.corners):
            for u in range(vectors):
                target = c.targets[corner] + (first + u * v.lanes)
                store_part(v, target, fma(c.weights[corner], grads[u], load_part(v, target, left)), left)


@routine
def unblend(
    v: Variant,
    s: Sampler,
    t: Table,
    planes: Planes,
    count: int,
    grads: Floats,
    samples: Floats,
    step: int,
    dots: Floats,
) -> None:
    """Visit each output's corners once, given the rows of `grads`, its samples' gradients.

    That adds to the image's gradient, writes the rows of `samples` in whole vectors, and fills
    `dots` [corners, t.step] with the product of each corner and the sample's gradient.
    """
    c = _Corners(registers(planes.image), registers(samples), registers(splat(v, 0)), registers(splat(v, 0)))
    run = _VECTORS * v.lanes
    whole = planes.channels & -run
    for i in range(count):
        for corner in range(v.corners):
            pixel = t.pixel[corner * t.step + i]
            inside = (pixel - planes.low) & _UNSIGNED < planes.high - planes.low
            c.rows[corner] = corner_row(s, t, corner, i, planes.image)
            c.targets[corner] = planes.grad + (pixel - planes.low) * planes.grad_step if inside else planes.waste
            c.weights[corner] = splat(v, t.weight[corner * t.step + i])
            c.products[corner] = splat(v, 0)
        for j in range(0, whole, run):
            _visit(v, c, grads + i * step, samples + i * step, j, _VECTORS, v.lanes, address(planes.grad))
        for j in range(whole, planes.channels, v.lanes):
            _visit(v, c, grads + i * step, samples + i * step, j, 1, planes.channels - j, address(planes.grad))
        for corner in range(v.corners):
            dots[corner * t.step + i] = total(c.products[corner])


@routine
def position_grads(
    v: Variant, s: Sampler, t: Table, count: int, dots: Floats, offset: Floats, axis_step: int, mask: Floats
) -> None:
    """Turn the corners' products into the gradients of the offsets and the mask. Either may be null."""
    one = splat(v, 1)
    slopes = registers(splat(v, 0))
    for i in range(0, count, v.lanes):
        for along in range(v.rank + 1):  # interpolate on every axis but this one, where we take the slope
            for corner in range(v.corners):
                slopes[corner] = load(v, dots + (corner * t.step + i))
            for axis in range(v.rank - 1, -1, -1):
                fraction = load(v, t.fraction + (axis * t.step + i))
                for corner in range(1 << axis):
                    low, high = slopes[corner], slopes[corner + (1 << axis)]
                    slopes[corner] = high - low if axis == along else fma(low, one - fraction, high * fraction)
            if along < v.rank and address(offset):
                value = slopes[0] * load(v, t.mask + i) * splat(v, s.geometry.scale)
                store_part(v, offset + (along * axis_step + i), value, count - i)
            elif along == v.rank and address(mask):
                store_part(v, mask + i, slopes[0], count - i)
