"""Loading, running and converting model files. Each part imports only those listed after it.

    conversion   `convert`, and with `comparison` the check of its result
    model        `load`, and the `Model` that it returns
    runner       Ordering a graph into steps, and running them
    lowering     Rewriting a whole graph in standard ONNX
    importers    ONNX files, vendors' dialects and Paddle models
    graph        Validation, shape inference and other passes
    nodes        A file for each `oddconv` node: its check, shapes, step and lowering
    onnx_tools   Querying, building and running any ONNX graph
    schema       The stored format of the `oddconv` nodes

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
