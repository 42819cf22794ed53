"""Whether a float32 product may use TF32. Each operator follows the switch of the library that it stands in for."""

import functools
import sys
from collections.abc import Callable

import torch

_MATMUL = torch.backends.cuda.matmul
# Once the newer setting of PyTorch 2.9 has been used, reading the older one raises.
_SETTING = "fp32_precision" if hasattr(_MATMUL, "fp32_precision") else "allow_tf32"
# `getattr` raises and catches an error on its way to `__getattr__`, and every float32 layer reads this.
_read: Callable[[str], object]
_read = functools.partial(getattr, _MATMUL) if _SETTING in dir(_MATMUL) else _MATMUL.__getattr__


def dense_allows_tf32() -> bool:
    """PyTorch's setting for matrix products, which torchvision's and mmcv's deformable layers obey."""
    return _read(_SETTING) in ("tf32", True)


def sparse_allows_tf32() -> bool:
    """spconv's constant if a program has imported spconv, be it the real one or ours. Otherwise PyTorch's setting."""
    constants = sys.modules.get("spconv.constants")
    return dense_allows_tf32() if constants is None else bool(getattr(constants, "SPCONV_ALLOW_TF32", False))


def _card_has_tf32() -> bool:
    """NVIDIA's have it from compute capability 8.0. Most of AMD's have none, and Triton refuses it there."""
    if torch.version.hip:
        return False
    return not torch.cuda.is_available() or torch.cuda.get_device_capability() >= (8, 0)


def input_precision(dtype: torch.dtype, allows_tf32: Callable[[], bool]) -> str:
    """The `PRECISION` of `common.products.add_product`, on the current device."""
    return "tf32" if dtype == torch.float32 and allows_tf32() and _card_has_tf32() else "ieee"
