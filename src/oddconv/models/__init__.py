"""Models from files: importers, graph passes, the runner, and conversion to standard ONNX.

The names below load on first use, so that `oddconv.models.schema` imports neither onnx nor onnxruntime.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from oddconv.models.importers.dialects import register_dialect
    from oddconv.models.model import Model, TensorInfo, load

__all__ = ["Model", "TensorInfo", "load", "register_dialect"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "importers.dialects" if name == "register_dialect" else "model"
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
