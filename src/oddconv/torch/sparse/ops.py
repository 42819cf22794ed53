"""Output sizes, and the functions on pairs from which clients build layers of their own. Autograd follows them."""

from collections.abc import Sequence

from torch import Tensor

from oddconv.ops.sites import Geometry, submanifold
from oddconv.ops.table import Rulebook
from oddconv.torch.sparse import pairs
from oddconv.torch.sparse.core import SparseConvTensor
from oddconv.torch.sparse.layer import by_tap
from oddconv.torch.sparse.options import Activation, activated
from oddconv.torch.sparse.options import ConvAlgo as ConvAlgo
from oddconv.torch.sparse.records import LayerRecord
from oddconv.torch.sparse.timer import CUDAKernelTimer
from oddconv.torch.sparse_core import custom_ops, every_row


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


def get_indice_pairs(
    indices: Tensor,
    batch_size: int,
    spatial_shape: Sequence[int],
    algo: ConvAlgo,
    ksize: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    out_padding: Sequence[int],
    subm: bool = False,
    transpose: bool = False,
    num_out_act_bound: int = -1,
) -> tuple[Tensor, Tensor, Tensor]:
    """A layer's `out_indices`, `indice_pairs` and `indice_pair_num`."""
    if num_out_act_bound != -1:
        raise ValueError(f"num_out_act_bound must be -1, since no output site is dropped, got {num_out_act_bound}")
    if subm:
        geometry = submanifold(ksize, dilation)
    else:
        window = tuple(ksize), tuple(stride), tuple(padding), tuple(dilation), tuple(out_padding)
        geometry = Geometry("transposed" if transpose else "strided", *window)
    sites = SparseConvTensor(indices[:, :0], indices, spatial_shape, batch_size)._current_sites()
    record = LayerRecord(geometry, sites, sites.follow(geometry)[1])
    return record.out_indices, *record.native_pairs()


def indice_conv(
    features: Tensor,
    filters: Tensor,
    indice_pairs: Tensor,
    indice_pair_num: Tensor,
    num_activate_out: int,
    inverse: bool = False,
    subm: bool = False,
    algo: ConvAlgo = ConvAlgo.Native,
    timer: CUDAKernelTimer | None = None,
    bias: Tensor | None = None,
    act_alpha: float = 0.0,
    act_beta: float = 0.0,
    act_type: Activation = Activation.None_,
) -> Tensor:
    """The output features for `filters` [out, *kernel, in]."""
    directed = indice_pairs.flip(0) if inverse else indice_pairs
    table, repeats = pairs.table_of(directed, indice_pair_num, features.shape[0], num_activate_out, subm)
    operands = {"features": features, "weight": by_tap(filters), "table": Rulebook(table), "bias": bias}
    return activated(every_row.call(custom_ops.sparse_conv, operands, {}, repeats), act_type, act_alpha)


def indice_maxpool(features: Tensor, indice_pairs: Tensor, indice_pair_num: Tensor, num_activate_out: int) -> Tensor:
    table, repeats = pairs.table_of(indice_pairs, indice_pair_num, features.shape[0], num_activate_out, subm=False)
    operands = {"features": features, "table": Rulebook(table)}
    return every_row.call(custom_ops.sparse_pool, operands, {"mode": "max"}, repeats)


def maximum_value_int_(ten: Tensor, value: int) -> None:
    ten.clamp_(min=value)
