"""Runs code written for spconv, MinkowskiEngine, mmcv or torchvision on our kernels, unchanged.

`install` imports none of them, nor PyTorch: each is served or patched when the client imports it. `libraries` says
what is served for each.
"""

import sys
import warnings

from oddconv.compat import libraries, pickled
from oddconv.compat.finder import Finder
from oddconv.compat.workers import call_in_workers

__all__ = ["install", "uninstall"]

_finder: Finder | None = None

sys.meta_path.append(Finder(pickled.MODULES))  # a pickle opens with or without `install`


def install() -> None:
    """Make imports of spconv, MinkowskiEngine, mmcv and torchvision give layers that run on oddconv.

    `spconv` and `MinkowskiEngine` become ours, and need not be installed. The deformable layers of mmcv and torchvision
    are patched. The compiled modules of mmcv, OpenPCDet, DCNv2 to DCNv4 and deformable attention are served where they
    are absent, and KITTI's rotated IoU always. It holds for this process, and for the workers that `multiprocessing`
    starts from it.

    Call it before importing the model. A second call does nothing.

    Warns:
        RuntimeWarning: If a name that it would have served is already imported.

    >>> import oddconv.compat
    >>> oddconv.compat.install()
    >>> import spconv.pytorch as spconv
    >>> spconv.SubMConv3d.__module__
    'oddconv.torch.sparse.conv'
    >>> oddconv.compat.uninstall()
    """
    global _finder
    if _finder is not None:
        return
    _finder = Finder(libraries.modules())
    call_in_workers(install, _finder.changes)
    if late := _finder.start():
        warnings.warn(
            f"oddconv.compat.install() came too late for what is already imported: {', '.join(late)}. Code that "
            "holds those keeps using the original library. Call install() first, or run the script with "
            "`python -m oddconv.compat`; oddconv.torch.accelerate converts a model that is already built",
            RuntimeWarning,
            stacklevel=2,
        )


def uninstall() -> None:
    """Undo `install`, so that imports find the real libraries again, with their own functions.

    Names that a client has imported from a served module in the meantime stay ours. Without `install` it does nothing.

    >>> import sys
    >>> import oddconv.compat
    >>> oddconv.compat.install()
    >>> import MinkowskiEngine as ME
    >>> oddconv.compat.uninstall()
    >>> sys.modules.get("MinkowskiEngine") is ME
    False
    """
    global _finder
    if _finder is not None:
        _finder.stop()
        _finder = None
