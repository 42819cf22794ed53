"""Arithmetic on validated problems. Importing this package lists the kernels; each loads on first use."""

from oddconv.dispatch.registry import defer
from oddconv.kernels import keys

_CPU_MODULES: dict[keys.Key, list[str]] = {
    keys.DEFORM: [],
    keys.DEFORM_GRAD: [],
    keys.AGGREGATE: [],
    keys.AGGREGATE_GRAD: [],
    keys.TRANSPOSED: [],
    keys.TRANSPOSED_GRAD: [],
    keys.RULEBOOK: [],
    keys.SPARSE_CONV: [],
    keys.SPARSE_CONV_GRAD: [],
    keys.SPARSE_POOL: [],
    keys.SPARSE_POOL_GRAD: [],
}

for _key, _modules in _CPU_MODULES.items():
    defer(_key.op, "cpu", f"{__name__}.reference", *(f"{__name__}.cpu.{name}" for name in _modules))
    defer(_key.op, "gpu", f"{__name__}.gpu")
