"""Telling whether a model is being traced or exported.

A function that takes the place of another library's then calls the original, so that the recorded file loads, and the
library's ONNX symbolics apply, as they did before `install`.
"""

import traceback

from torch.compiler import is_compiling

from oddconv.torch.engine import private


@private.constant
def _is_exporting() -> bool:
    """Whether an exporter is among our callers.

    `torch.compiler.is_exporting` is missing from older versions, and in some is true under `torch.compile` too.
    """
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(module.startswith(("torch.export", "torch.onnx")) for module in modules)


def is_recorded() -> bool:
    """Whether `torch.jit.trace`, `torch.export` or an ONNX exporter is running. `torch.compile` does not count."""
    return _is_exporting() if is_compiling() else private.tracing()
