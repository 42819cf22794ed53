"""cumm, spconv's support library: the tensor that a voxel generator takes, and the enum of activations.

It is served whether or not the real one is installed. It does no arithmetic, so no number differs.
"""

from oddconv.compat.module import Made, Module

_ACTIVATION = "oddconv.torch.sparse.options:Activation"

MODULES = {
    "cumm": Module(Made.ALWAYS),
    "cumm.tensorview": Module(Made.ALWAYS, [f"{__name__}.tensorview"]),
    "cumm.tensorview.gemm": Module(Made.ALWAYS, [_ACTIVATION]),
    "cumm.core_cc": Module(Made.ALWAYS),
    "cumm.core_cc.tensorview_bind": Module(Made.ALWAYS, [_ACTIVATION]),
}
