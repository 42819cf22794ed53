"""The gradients of sampling: for the image, the offsets and the mask.

The samples' gradients [tile, channels] go through `unblend`, which adds to the image's gradient [pixels, channels] and
leaves their dot products with each corner [corners, tile]. `position_grads` turns those into the gradients of the
offsets and the mask.
"""

from typing import NamedTuple

from oddconv.kernels.cpu.compiler.native import Floats, Variant, address, registers
from oddconv.kernels.cpu.compiler.translate import routine
from oddconv.kernels.cpu.deform.sampling import Sampler, Table, corner_row
from oddconv.kernels.cpu.simd.vector import fma, load, load_part, splat, store, store_part, total

_UNSIGNED = 2**32 - 1


class Planes(NamedTuple):
    """A run of channels in one image, and in a window of its gradient. `grad` may be null."""

    image: Floats
    grad: Floats
    grad_step: int
    low: int  # the window's pixels
    high: int
    waste: Floats  # the gradient of the corners outside the image goes here
    channels: int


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
    rows = registers(planes.image)
    targets = registers(samples)
    weights = registers(splat(v, 0))
    products = registers(splat(v, 0))
    for i in range(count):
        for corner in range(v.corners):
            pixel = t.pixel[corner * t.step + i]
            rows[corner] = corner_row(s, t, corner, i, planes.image)
            inside = (pixel - planes.low) & _UNSIGNED < planes.high - planes.low
            targets[corner] = planes.grad + (pixel - planes.low) * planes.grad_step if inside else planes.waste
            weights[corner], products[corner] = splat(v, t.weight[corner * t.step + i]), splat(v, 0)
        for j in range(0, planes.channels, v.lanes):
            left = planes.channels - j
            sample = splat(v, 0)
            grad = load_part(v, grads + (i * step + j), left)
            for corner in range(v.corners):
                value = load_part(v, rows[corner] + j, left)
                sample = fma(weights[corner], value, sample)
                products[corner] = fma(grad, value, products[corner])
            store(samples + (i * step + j), sample)
            if address(planes.grad):
                for corner in range(v.corners):
                    target = targets[corner] + j
                    store_part(v, target, fma(weights[corner], grad, load_part(v, target, left)), left)
        for corner in range(v.corners):
            dots[corner * t.step + i] = total(products[corner])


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
