"""Deformable, sparse and depthwise transposed convolution, fast on any CPU or GPU."""

import importlib
from typing import TYPE_CHECKING, Any

from oddconv.dense.aggregate import deform_aggregate2d, deform_aggregate2d_grad
from oddconv.dense.attention import deform_attention, deform_attention_grad
from oddconv.dense.deform import (
    deform_conv1d,
    deform_conv1d_grad,
    deform_conv2d,
    deform_conv2d_grad,
    deform_conv3d,
    deform_conv3d_grad,
)
from oddconv.dense.transposed import depthwise_conv_transpose2d, depthwise_conv_transpose2d_grad
from oddconv.dense.views import as_strided, as_strided_grad, view_dtype, view_dtype_grad, view_shape, view_shape_grad
from oddconv.dispatch.explain import explain
from oddconv.dispatch.kernel import Declined, Kernel
from oddconv.dispatch.options import options
from oddconv.dispatch.registry import register_kernel, unregister_kernel
from oddconv.ops.signatures import signature
from oddconv.version import __version__ as __version__

if TYPE_CHECKING:
    from oddconv import boxes, points, sparse
    from oddconv.by_name import call
    from oddconv.models import load, register_dialect

__all__ = [
    "Declined",
    "Kernel",
    "as_strided",
    "as_strided_grad",
    "boxes",
    "call",
    "deform_aggregate2d",
    "deform_aggregate2d_grad",
    "deform_attention",
    "deform_attention_grad",
    "deform_conv1d",
    "deform_conv1d_grad",
    "deform_conv2d",
    "deform_conv2d_grad",
    "deform_conv3d",
    "deform_conv3d_grad",
    "depthwise_conv_transpose2d",
    "depthwise_conv_transpose2d_grad",
    "explain",
    "load",
    "options",
    "points",
    "register_dialect",
    "register_kernel",
    "signature",
    "sparse",
    "unregister_kernel",
    "view_dtype",
    "view_dtype_grad",
    "view_shape",
    "view_shape_grad",
]

_LAZY = {"call": "oddconv.by_name", "load": "oddconv.models", "register_dialect": "oddconv.models"}


def __getattr__(name: str) -> Any:
    if name in ("boxes", "points", "sparse"):
        return importlib.import_module(f"oddconv.{name}")
    if name not in _LAZY:
        raise AttributeError(f"module 'oddconv' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
