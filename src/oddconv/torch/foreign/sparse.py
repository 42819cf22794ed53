"""`forward` methods for the sparse layers of spconv and mmcv, which take and return their own library's tensors."""

from collections.abc import Callable
from typing import Any

from oddconv.torch.sparse import conv, mmcv_layers, pool
from oddconv.torch.sparse.core import SparseConvTensor
from oddconv.torch.sparse.geometry import Windowed, settings_of
from oddconv.torch.sparse.layer import Convolving


def _adopted(x: Any) -> SparseConvTensor:
    """Another library's sparse tensor as one of ours, with the same features and rulebooks."""
    ours = SparseConvTensor(x.features, x.indices, x.spatial_shape, x.batch_size, indice_dict=x.indice_dict)
    ours._sites = getattr(x, "_sites", None)
    return ours


def _handed_back(ours: SparseConvTensor, like: Any) -> Any:
    """A result in the class of sparse tensor that the layer was given."""
    theirs = type(like)(ours.features, ours.indices, ours.spatial_shape, ours.batch_size, like.grid)
    theirs.indice_dict = ours.indice_dict
    theirs._sites = ours._sites
    return theirs


def spconv_forward(layer: Convolving, input: Any, add_input: Any = None) -> Any:
    """`forward` of spconv's `SparseConvolution`."""
    added = None if add_input is None else _adopted(add_input)
    return _handed_back(conv.spconv_forward(layer, _adopted(input), layer.weight, layer.bias, added), input)


def pool_forward(mode: str) -> Callable[[Windowed, Any], Any]:
    """Make the `forward` of spconv's `SparseMaxPool` or `SparseAvgPool`, for the mode `max` or `average`."""
    return lambda layer, input: _handed_back(pool.pool(settings_of(layer), _adopted(input), mode), input)


def mmcv_sparse_forward(layer: Convolving, input: Any) -> Any:
    """`forward` of mmcv's `SparseConvolution`."""
    return _handed_back(mmcv_layers.convolution(layer, _adopted(input)), input)


def mmcv_pool_forward(layer: Windowed, input: Any) -> Any:
    """`forward` of mmcv's `SparseMaxPool`."""
    return _handed_back(mmcv_layers.max_pool(layer, _adopted(input)), input)
