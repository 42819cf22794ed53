"""MinkowskiEngine 0.5: the package, its submodules and its backend, whether or not the real one is installed.

The layers are those of `oddconv.torch.minkowski`, for one to four axes.

The numbers are the original's, but for the order of sums and a few of its faults. New sites are sorted, where it has
them in the order of a hash table. A strided or transposed layer lands on its own cloud's sites. Max pooling of an empty
window gives 0. `docs/migrating.md` has the whole list.
"""

from oddconv.compat.module import Made, Module

VERSION = "0.5.4"

_OURS = "oddconv.torch.minkowski"
_TENSORS = f"{_OURS}.tensors:SparseTensor,TensorField"
_OPTIONS = f"{_OURS}.options"
_KEY = f"{_OURS}.keys:CoordinateMapKey"
_MANAGER = f"{_OURS}.manager"
_FUNCTIONS = f"{_OURS}.layer_functions"

# The original puts its folder on the path, so each of these is both a submodule and a module of its own.
_FILES = {
    "MinkowskiBroadcast": (f"{_OURS}.pooling", _FUNCTIONS),
    "MinkowskiChannelwiseConvolution": (f"{_OURS}.convolution",),
    "MinkowskiCommon": (f"{_OURS}.regions", f"{_OURS}.layer"),
    "MinkowskiConvolution": (f"{_OURS}.convolution", _FUNCTIONS),
    "MinkowskiCoordinateManager": (_MANAGER, _OPTIONS),
    "MinkowskiFunctional": (f"{_OURS}.functional", _TENSORS),
    "MinkowskiInterpolation": (f"{_OURS}.combining", f"{_OURS}.direct"),
    "MinkowskiKernelGenerator": (f"{_OURS}.regions",),
    "MinkowskiNetwork": (f"{_OURS}.layer",),
    "MinkowskiNonlinearity": (f"{_OURS}.activations",),
    "MinkowskiNormalization": (f"{_OURS}.norm", _TENSORS, _FUNCTIONS),
    "MinkowskiOps": (
        f"{_OURS}.combining",
        f"{_OURS}.combining:_sum",
        f"{_OURS}.conversion",
        f"{_OURS}.activations:MinkowskiLinear",
    ),
    "MinkowskiPooling": (f"{_OURS}.pooling", f"{_OURS}.direct", _FUNCTIONS),
    "MinkowskiPruning": (f"{_OURS}.combining", _FUNCTIONS),
    "MinkowskiSparseTensor": (_TENSORS, _MANAGER, _OPTIONS),
    "MinkowskiTensor": (_MANAGER, _OPTIONS, f"{_OURS}.base:Tensor"),
    "MinkowskiTensorField": (_TENSORS, _MANAGER, _OPTIONS),
    "MinkowskiUnion": (f"{_OURS}.combining", _FUNCTIONS),
}
_PACKAGES = (
    "modules",
    "modules.resnet_block",
    "modules.senet_block",
    "utils",
    "utils.collation",
    "utils.init",
    "utils.quantization",
)

_SOURCES: dict[str, tuple[str, ...]] = {
    **{f"MinkowskiEngine.{name}": (f"{_OURS}.{name}",) for name in _PACKAGES},
    **{f"MinkowskiEngine.{name}": sources for name, sources in _FILES.items()},
    **_FILES,
    "MinkowskiEngine.sparse_matrix_functions": (f"{_OURS}.direct",),
    "MinkowskiEngineBackend": (),
    "MinkowskiEngineBackend._C": (
        _OPTIONS,
        _KEY,
        f"{_OURS}:is_cuda_available",
        f"{_OURS}.utils.quantization:quantize_np,quantize_th,quantize_label_np,quantize_label_th",
    ),
}

MODULES = {
    "MinkowskiEngine": Module(Made.ALWAYS, [_OURS], values={"__version__": VERSION}, warn_if_late=True),
    **{name: Module(Made.ALWAYS, sources) for name, sources in _SOURCES.items()},
}
