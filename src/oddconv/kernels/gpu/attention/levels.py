"""Checking the levels' sizes, which lie on the device. A model's layers share one tensor of them, and one wait."""

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from oddconv.ops.attention import level_table

_checked = WeakTensorKeyDictionary()


def check_once(shapes: Tensor, pixels: int) -> None:
    """A later write to the tensor goes unnoticed, so kernels still keep every pixel below `pixels`."""
    if _checked.get(shapes) != pixels:
        level_table(shapes.tolist(), pixels)
        _checked[shapes] = pixels
