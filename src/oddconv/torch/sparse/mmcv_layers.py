"""mmcv's rules for sparse layers, where they are not those of spconv 2. Checkpoints depend on each of them."""

import math

from torch.compiler import is_compiling

from oddconv.ops.sites import Geometry
from oddconv.torch.engine import private
from oddconv.torch.sparse.conv import run_layer
from oddconv.torch.sparse.core import SparseConvTensor
from oddconv.torch.sparse.geometry import LayerSettings, Windowed, settings_of
from oddconv.torch.sparse.layer import Convolving, check_input
from oddconv.torch.sparse.pool import pool
from oddconv.torch.sparse.records import LayerRecord
from oddconv.torch.sparse_core import export


def convolution(module: Convolving, x: SparseConvTensor) -> SparseConvTensor:
    """Run a layer whose weight is [*kernel, in, out].

    A key that `x` knows names the pairs to use, whatever the layer's own window. A new key is noted in the dict of `x`
    itself, so that layers on other branches find it too.
    """
    layer = settings_of(module)
    check_input(layer, x, module.in_channels)
    filters = module.weight.flatten(0, -3)
    record = x.find_indice_pair(layer.key)
    if len(filters) == 1:  # whatever its stride
        out = run_layer(layer, x, filters[0], module.bias)
    elif not isinstance(record, LayerRecord):
        _check_dilation(layer)
        out = run_layer(layer, x, filters, module.bias)
        x.indice_dict.update(out.indice_dict)
    elif layer.geometry.kind == "inverse":
        if math.prod(record.geometry.kernel_size) == len(filters):
            layer = layer._replace(geometry=layer.geometry._replace(kernel_size=record.geometry.kernel_size))
        out = run_layer(layer, x, filters, module.bias)
    else:
        _check_shared(layer, record, x)
        taps = math.prod(record.geometry.kernel_size)
        first = LayerSettings(layer.title, record.geometry, key=None, most_voxels=None)
        out = run_layer(first, x._on(record.sites, x.features, x.indice_dict), filters[:taps], module.bias)
        out.spatial_shape = _out_size(layer.geometry, x.spatial_shape)
    out.indice_dict = x.indice_dict
    return out


def max_pool(module: Windowed, x: SparseConvTensor) -> SparseConvTensor:
    """mmcv's maxima start from zero."""
    layer = settings_of(module)
    _check_dilation(layer)
    out = pool(layer, x, "max")
    return out.replace_feature(out.features.relu())


def _out_size(geometry: Geometry, size: list[int]) -> list[int]:
    return list(size) if geometry.kind == "submanifold" else geometry.out_size(size)


def _check_dilation(layer: LayerSettings) -> None:
    window = layer.geometry
    axes = zip(window.kernel_size, window.dilation, strict=True)
    if window.kind == "submanifold" and any(size > 1 and dilation > 1 for size, dilation in axes):
        raise ValueError(
            f"{layer.title} of mmcv has dilation {window.dilation}. mmcv puts such a window off its centre, and lets "
            "the data choose which tap is skipped; for a centred window, use oddconv.torch.sparse's layer"
        )


def _check_shared(layer: LayerSettings, record: LayerRecord, x: SparseConvTensor) -> None:
    """Refuse the pairs with which mmcv would fail, or read the wrong memory."""
    own = layer.geometry
    first = record.geometry
    rows = x.features.shape[0]
    first_rows = record.sites.sites.array.shape[0]
    problem = None
    if math.prod(own.kernel_size) < math.prod(first.kernel_size):
        problem = f"has the kernel {first.kernel_size}, with more taps than {own.kernel_size}"
    elif own.kind == "submanifold" and first.kind != "submanifold":
        problem = "is no submanifold layer"
    elif not is_compiling() and rows != first_rows:
        problem = f"had {first_rows} sites, not {rows}"
    if problem is not None:
        raise ValueError(
            f"{layer.title} of mmcv uses the pairs of the first layer with indice_key {layer.key!r}, but that one "
            f"{problem}; give this layer another key"
        )
    if is_compiling() and not export.active():
        private.expect(rows == first_rows)
