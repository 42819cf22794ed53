"""What changes in mmdetection, whose focal loss leaves mmcv's aside on a CPU."""

import functools
from types import ModuleType

from torch import Tensor, nn

from oddconv.compat.changes import Changes


def patch_focal_loss(module: ModuleType, changes: Changes) -> None:
    """Let `FocalLoss` take a negative label on a CPU. To mmcv's function, which it calls on a GPU, that is background.

    Its CPU code knows only one label for the background, the number of classes. FCAF3D uses -1.
    """
    original = module.FocalLoss.forward

    @functools.wraps(original)
    def forward(self: nn.Module, pred: Tensor, target: Tensor, *args: object, **kwargs: object) -> object:
        if not pred.is_cuda and not self.activated and pred.dim() != target.dim():
            target = target.masked_fill(target < 0, pred.shape[1])
        return original(self, pred, target, *args, **kwargs)

    changes.set(module.FocalLoss, "forward", forward)
