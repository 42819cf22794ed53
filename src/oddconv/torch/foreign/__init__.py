"""Other libraries' functions and `forward` methods, on our kernels.

`accelerate` gives these methods to the layers of a built model, and `oddconv.compat` puts them into the libraries
themselves. None of those libraries is imported here.
"""

# The first release pickled mmcv's two functions under this path.
from oddconv.torch.foreign.mmcv import mmcv_deform_conv2d, mmcv_modulated_deform_conv2d

__all__ = ["mmcv_deform_conv2d", "mmcv_modulated_deform_conv2d"]
