"""Arithmetic on validated problems. Importing this package lists the kernels; each loads on first use."""

from oddconv.dispatch.registry import defer
from oddconv.kernels import keys

_CPU_MODULES: dict[keys.Key, list[str]] = {
    keys.DEFORM: ["deform_forward", "deform_depthwise", "deform_bundled"],
    keys.DEFORM_GRAD: ["deform_backward", "deform_bundled"],
    keys.AGGREGATE: ["deform_depthwise"],
    keys.AGGREGATE_GRAD: ["deform_backward"],
    keys.TRANSPOSED: ["transposed_channels_last", "transposed_planar"],
    keys.TRANSPOSED_GRAD: ["transposed_channels_last"],
    keys.RULEBOOK: ["rulebook"],
    keys.SPARSE_CONV: ["sparse_forward"],
    keys.SPARSE_CONV_GRAD: ["sparse_backward"],
    keys.SPARSE_POOL: ["sparse_pool"],
    keys.SPARSE_POOL_GRAD: ["sparse_pool"],
}

for _key, _modules in _CPU_MODULES.items():
    defer(_key.op, "cpu", f"{__name__}.reference", *(f"{__name__}.cpu.{name}" for name in _modules))
    defer(_key.op, "gpu", f"{__name__}.gpu")
