"""A tree of bounding boxes over each sample's finite points, with a vector's lane for each child.

A *leaf* holds `WIDTH` points, and a *node* the boxes of `WIDTH` leaves or nodes. Child c of node i is number
i * WIDTH + c of the level below, so there are no pointers. A sample's nodes lie level after level, from the lowest.
Spare lanes are infinitely far away.

A box's distance is computed as a point's is, and rounding keeps order. So no point is nearer than its box.
"""

from typing import Any, NamedTuple

from llvmlite import ir

from oddconv.kernels.cpu.compiler.native import I32, Floats, Int32s, Int64s, Variant, intrinsic
from oddconv.kernels.cpu.compiler.translate import inline
from oddconv.kernels.cpu.point_tree.samples import Samples, first_run
from oddconv.kernels.cpu.simd.vector import emit_shuffle, load, splat, where

WIDTH = 16
SHIFT = 4  # its logarithm
LEVELS = 8  # of nodes, at most
NO_ROW = 2**31 - 1


class Tree(NamedTuple):
    samples: Samples
    sizes: Int64s  # [samples]: their finite points
    points: Floats  # [leaves, 3, WIDTH]
    rows: Int32s  # [leaves, WIDTH]
    boxes: Floats  # [nodes, 2, 3, WIDTH]: the low corners, then the high ones
    lowest_rows: Int32s  # [nodes, WIDTH]


def variant(dtype: str) -> Variant:
    return Variant(dtype, lanes=WIDTH)


def node_room(rows: int, samples: int) -> int:
    """The nodes that are set aside for so many rows in so many samples."""
    return rows // (WIDTH * (WIDTH - 1)) + (LEVELS + 1) * samples


@inline
def first_leaf(tree: Tree, sample: int) -> int:
    return first_run(tree.samples, sample, WIDTH)


@inline
def find_levels(tree: Tree, sample: int, firsts: Int64s) -> int:
    """Note the first node of each of a sample's levels, and where the last ends. Returns the root's level."""
    firsts[0] = tree.samples.starts[sample] // (WIDTH * (WIDTH - 1)) + (LEVELS + 1) * sample
    count = max(-(-tree.sizes[sample] // WIDTH), 1)
    level = -1
    while count > 1 or level < 0:
        count = -(-count // WIDTH)
        level += 1
        firsts[level + 1] = firsts[level] + count
    return level


@inline
def to_points(v: Variant, tree: Tree, leaf: int, centre: Floats) -> Any:
    """The squared distances from `centre` to a leaf's points."""
    points = tree.points + leaf * 3 * WIDTH
    x = load(v, points) - splat(v, centre[0])
    y = load(v, points + WIDTH) - splat(v, centre[1])
    z = load(v, points + 2 * WIDTH) - splat(v, centre[2])
    return x * x + y * y + z * z


@inline
def _gap(v: Variant, lows: Floats, position: Any) -> Any:
    below = load(v, lows) - position
    above = position - load(v, lows + 3 * WIDTH)
    gap = where(above < below, below, above)
    return where(splat(v, 0) < gap, gap, splat(v, 0))


@inline
def to_boxes(v: Variant, tree: Tree, node: int, centre: Floats) -> Any:
    """The squared distances from `centre` to a node's boxes."""
    lows = tree.boxes + node * 6 * WIDTH
    x = _gap(v, lows, splat(v, centre[0]))
    y = _gap(v, lows + WIDTH, splat(v, centre[1]))
    z = _gap(v, lows + 2 * WIDTH, splat(v, centre[2]))
    return x * x + y * y + z * z


@inline
def is_finite(point: Floats) -> bool:
    return bool(point[0] * 0 + point[1] * 0 + point[2] * 0 == 0)


def _extreme(sign: str) -> Any:
    def emit(builder: Any, value: Any) -> Any:
        compare = builder.icmp_signed if isinstance(value.type.element, ir.IntType) else builder.fcmp_ordered
        while (half := value.type.count // 2) > 0:
            low, high = (emit_shuffle(builder, value, value, range(i, i + half)) for i in (0, half))
            value = builder.select(compare(sign, low, high), low, high)
        return builder.extract_element(value, I32(0))

    return emit


@intrinsic
def least_of(a: Any) -> Any:
    """The least lane. None may be NaN."""
    return a.dtype, _extreme("<")


@intrinsic
def greatest_of(a: Any) -> Any:
    """The greatest lane. None may be NaN."""
    return a.dtype, _extreme(">")
