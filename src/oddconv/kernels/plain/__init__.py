"""Kernels in plain NumPy, for the rows of the signature table that only move or map memory.

Each is a function of its problem and its operands, which come by name.
"""

import importlib

from oddconv.dispatch import registry
from oddconv.ops.signatures import TABLE


def _load(op: str, device: str) -> None:
    if device == "cpu" and any(row.kernel == op for row in TABLE):
        for name in ("views", "containers", "elementwise", "batch_norm"):
            importlib.import_module(f"{__name__}.{name}")


registry.loaders.append(_load)
