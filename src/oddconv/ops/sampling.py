"""Reference for reading an image between its pixels, in any number of axes.

`image` is [N, G, c, *size] and `position` is [N, G, rank, P]: the c channels of a group share their
positions. Corners outside the image count as zero, and so does a position that is not finite. On an
integer, the slope is taken towards the next larger one.
"""

import itertools
from collections.abc import Iterator
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from oddconv.base.checks import Array, Shape

# "open" is mmcv's and Paddle's rule: a position of exactly -1 is outside too, so it has no slope.
# "edge" is OpenVINO's: zero outside [0, size), and inside it a corner past the end repeats the last.
Border: TypeAlias = Literal["zeros", "open", "edge"]


class _Corner(NamedTuple):
    pixel: Array  # [N, G, 1, P], flat
    value: Array  # [N, G, c, P]
    weight: Array  # [N, G, 1, P]
    slope: Array  # [N, G, rank, P], of the weight


def _corners(image: Array, position: Array, border: Border) -> Iterator[_Corner]:
    size = np.array(image.shape[3:])[:, None]
    flat = image.reshape(*image.shape[:3], size.prod())
    past_start = position > -1 if border == "open" else position >= (0 if border == "edge" else -1)
    near = (past_start & (position < size)).all(2, keepdims=True)
    position = np.where(near, position, 0)
    low = np.floor(position)
    for corner in itertools.product((0, 1), repeat=len(size)):
        high = np.array(corner)[:, None]
        index = low.astype(np.int64) + high
        if border == "edge":
            index = np.minimum(index, size - 1)
        inside = near & ((index >= 0) & (index < size)).all(2, keepdims=True)
        pixel = np.ravel_multi_index(tuple(np.moveaxis(index, 2, 0)), image.shape[3:], "clip")[:, :, None]
        factors = np.where(high, position - low, 1 - (position - low))
        others = [np.delete(factors, axis, 2).prod(2) for axis in range(len(size))]
        yield _Corner(
            pixel,
            np.where(inside, np.take_along_axis(flat, pixel, 3), 0),
            factors.prod(2, keepdims=True) * inside,
            np.stack(others, 2) * (2 * high - 1) * inside,
        )


def origins(out_size: Shape, stride: Shape) -> Array:
    """[rank, P]: `o * stride` for each output, in row-major order."""
    return np.asarray(np.indices(out_size).reshape(len(out_size), -1) * np.array(stride)[:, None])


def sample(image: Array, position: Array, border: Border) -> Array:
    """[N, G, c, P]: the multilinear blend of the corners around each position."""
    return np.asarray(sum(corner.weight * corner.value for corner in _corners(image, position, border)))


def sample_grad(grad: Array, image: Array, position: Array, border: Border) -> tuple[Array, Array]:
    """The gradients of `sample` for the image and for the positions."""
    image_grad = np.zeros(image.shape)
    position_grad = np.zeros(position.shape)
    flat = image_grad.reshape(*image.shape[:3], np.prod(image.shape[3:]))
    n, g, c, _ = np.ix_(*map(np.arange, grad.shape))
    for corner in _corners(image, position, border):
        np.add.at(flat, (n, g, c, corner.pixel), grad * corner.weight)
        position_grad += corner.slope * (grad * corner.value).sum(2, keepdims=True)
    return image_grad, position_grad
