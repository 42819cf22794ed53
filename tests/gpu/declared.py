"""The Triton kernels that exist."""

import importlib
import pkgutil

from oddconv.kernels import gpu


def declared():
    """Every kernel, by name."""
    from oddconv.kernels.gpu.launching import TritonKernel

    modules = [importlib.import_module(found.name) for found in pkgutil.walk_packages(gpu.__path__, f"{gpu.__name__}.")]
    return {item.name: item for module in modules for item in vars(module).values() if isinstance(item, TritonKernel)}
