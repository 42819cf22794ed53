"""The matrix product of two tiles, in the precision that `gpu.precision` chooses."""

import triton.language as tl

from oddconv.kernels.gpu.launching import Tile, device_function


@device_function
def _nearest_tf32(values: Tile) -> Tile:
    """float32 with the last 13 bits rounded off, ties away from zero, as by PTX's `cvt.rna.tf32.f32`.

    A NaN is replaced, since the carry could turn its bits into a zero, and the mask into an infinity.
    """
    bits = (values.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
    return tl.where(values == values, bits, 0x7FC00000).to(tl.float32, bitcast=True)


@device_function
def add_product(sums: Tile, left: Tile, right: Tile, PRECISION: tl.constexpr) -> Tile:
    """`sums + left @ right`. For TF32, `tl.dot` alone would cut the operands short, and so shrink every product."""
    if PRECISION == "tf32":
        left = _nearest_tf32(left)
        right = _nearest_tf32(right)
    return tl.dot(left, right, sums, input_precision=PRECISION)
