"""What clients use of `spconv.pytorch.ops`."""

from collections.abc import Sequence

from oddconv.ops.sites import Geometry
from oddconv.torch.sparse.options import ConvAlgo as ConvAlgo


def get_conv_output_size(
    input_size: Sequence[int],
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> list[int]:
    geometry = Geometry("strided", tuple(kernel_size), tuple(stride), tuple(padding), tuple(dilation), ())
    return geometry.out_size(input_size)


def get_deconv_output_size(
    input_size: Sequence[int],
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    output_padding: Sequence[int],
) -> list[int]:
    extra = tuple(output_padding)
    geometry = Geometry("transposed", tuple(kernel_size), tuple(stride), tuple(padding), tuple(dilation), extra)
    return geometry.out_size(input_size)
