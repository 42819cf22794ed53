"""spconv 2.3: all of `spconv`, `spconv.pytorch` and `spconv.utils`, whether or not the real one is installed.

The layers are those of `oddconv.torch.sparse`. int8, hash tables and the box functions are absent.

The numbers are spconv's, but for the order of sums and a few of its faults. Rows are sorted after a strided layer. Max
pooling keeps negative maxima, and the first of equal ones gets the gradient. Global average pooling covers every
channel. A dilated transposed layer has the grid of `nn.ConvTranspose3d`. `docs/migrating.md` has the whole list.
"""

from oddconv.compat.module import Made, Module

VERSION = "2.3.8"  # clients parse it, so it takes no suffix

_SPARSE = "oddconv.torch.sparse"
_SUPPORT = f"{__name__}.support"
_CONSTANTS = f"{__name__}.constants"
_ALGO = f"{_SPARSE}.options:ConvAlgo,AlgoHint"
# spconv's modules of layers import these, and clients take them from there too.
_COMMON = f"{_SPARSE}.options:ConvAlgo", f"{_SPARSE}.core:SparseConvTensor,SparseModule,IndiceData,expand_nd"

MODULES = {
    "spconv": Module(
        Made.ALWAYS,
        [_ALGO],
        values={"__version__": VERSION, "SPCONV_VERSION_NUMBERS": [int(part) for part in VERSION.split(".")]},
        warn_if_late=True,
    ),
    "spconv.constants": Module(Made.ALWAYS, [_CONSTANTS], patch=f"{__name__}.patches:guard_constants"),
    "spconv.core": Module(Made.ALWAYS, [_ALGO]),
    "spconv.cppconstants": Module(Made.ALWAYS, [f"{_SUPPORT}:CPU_ONLY_BUILD"]),
    "spconv.debug_utils": Module(Made.ALWAYS, [f"{_SUPPORT}:spconv_save_debug_data"]),
    "spconv.tools": Module(Made.ALWAYS, [f"{_SPARSE}.timer:CUDAKernelTimer"]),
    "spconv.utils": Module(Made.ALWAYS, [f"{__name__}.voxels", "contextlib:nullcontext", f"{_SUPPORT}:CPU_ONLY_BUILD"]),
    "spconv.pytorch": Module(Made.ALWAYS, [_SPARSE]),
    "spconv.pytorch.constants": Module(Made.ALWAYS, [f"{_SUPPORT}:PYTORCH_VERSION,TORCH_HAS_AMP,is_amp_enabled"]),
    "spconv.pytorch.conv": Module(Made.ALWAYS, [f"{_SPARSE}.conv", f"{_CONSTANTS}:FILTER_HWIO", *_COMMON]),
    "spconv.pytorch.identity": Module(Made.ALWAYS, [f"{_SPARSE}.modules:Identity"]),
    **{
        f"spconv.pytorch.{name}": Module(Made.ALWAYS, [f"{_SPARSE}.{name}", *_COMMON])
        for name in ("core", "functional", "modules", "ops", "pool", "spatial", "tables", "utils")
    },
}
