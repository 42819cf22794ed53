"""Kernels in plain NumPy, for the rows of the signature table that only move or map memory.

Importing this package lists them. Each is a function of its problem and its operands, which come by name.
"""

from oddconv.dispatch.registry import defer
from oddconv.kernels import keys
from oddconv.ops.signatures import TABLE

_COMPILED = {key.op for key in vars(keys).values() if isinstance(key, keys.Key)}
_SPARSE_MODULES = ("containers", "elementwise", "batch_norm")

for _row in TABLE:
    if _row.kernel not in _COMPILED:
        _modules = ("views",) if _row.layout == "strided" else _SPARSE_MODULES
        defer(_row.kernel, "cpu", *(f"{__name__}.{name}" for name in _modules))
