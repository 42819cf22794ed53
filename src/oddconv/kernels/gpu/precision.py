"""Whether a float32 product may use TF32. Each operator follows the switch of the library that it stands in for."""

import sys
from collections.abc import Callable

import torch


def dense_allows_tf32() -> bool:
    """PyTorch's setting for matrix products, which torchvision's and mmcv's deformable layers obey."""
    # Once the newer setting of PyTorch 2.9 has been used, reading the older one raises.
    newer = getattr(torch.backends.cuda.matmul, "fp32_precision", None)
    return bool(torch.backends.cuda.matmul.allow_tf32 if newer is None else newer == "tf32")


def sparse_allows_tf32() -> bool:
    """spconv's constant if a program has imported spconv, be it the real one or ours. Otherwise PyTorch's setting."""
    constants = sys.modules.get("spconv.constants")
    return dense_allows_tf32() if constants is None else bool(getattr(constants, "SPCONV_ALLOW_TF32", False))


def input_precision(dtype: torch.dtype, allows_tf32: Callable[[], bool]) -> str:
    """The argument of `tl.dot`. Most of AMD's cards have no TF32, and Triton refuses it there."""
    return "tf32" if dtype == torch.float32 and allows_tf32() and not torch.version.hip else "ieee"
