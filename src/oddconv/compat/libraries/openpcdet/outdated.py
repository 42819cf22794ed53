"""Mends for what OpenPCDet's Python asks of NumPy and PyTorch, and no version that oddconv accepts allows any more."""

from types import ModuleType

import numpy as np
from torch import Tensor, nn

from oddconv.compat.changes import Changes


def restore_aliases(module: ModuleType, changes: Changes) -> None:
    """Give one module a copy of NumPy's namespace with `int`, `float` and `bool`, as TransFusion's backbone needs."""
    if vars(module).get("np") is np:
        aliased = ModuleType(np.__name__)
        vars(aliased).update({"int": int, "float": float, "bool": bool} | vars(np))
        changes.set(module, "np", aliased)


def convert_masks(dsvt: ModuleType, changes: Changes) -> None:
    """Between its stages, DSVT gives attention a mask of integers."""
    block = getattr(dsvt, "Stage_ReductionAtt_Block", None)
    if block is None:
        return
    original = block.forward

    def forward(self: nn.Module, x: Tensor, key_padding_mask: Tensor) -> Tensor:
        out: Tensor = original(
            self, x, key_padding_mask if key_padding_mask.is_floating_point() else key_padding_mask.bool()
        )
        return out

    changes.set(block, "forward", forward)
