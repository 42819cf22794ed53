"""Mending the two places where mmdetection's or mmdetection3d's own Python stops a training step."""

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


def patch_h3d_head(module: ModuleType, changes: Changes) -> None:
    """Give H3DNet's head a copy of the ReLU's result that it adds to in place. Autograd needs the result itself."""
    original = module.H3DBboxHead.forward

    @functools.wraps(original)
    def forward(self: nn.Module, *args: object, **kwargs: object) -> object:
        with self.get_submodule("bbox_pred.0").register_forward_hook(lambda layer, inputs, out: out.clone()):
            return original(self, *args, **kwargs)

    changes.set(module.H3DBboxHead, "forward", forward)
