"""What `spconv.constants` starts with. Clients assign to the served module, where the GPU kernels look on each call."""

import os

SPCONV_ALLOW_TF32 = False
SPCONV_DEBUG_SAVE_PATH = os.getenv("SPCONV_DEBUG_SAVE_PATH", "")

# These would change what a weight means or starts as, so the served module refuses other values.
FILTER_HWIO = False
ALL_WEIGHT_IS_KRSC = True
SAVED_WEIGHT_LAYOUT = ""
SPCONV_DEBUG_WEIGHT = False

# These describe spconv's build or choose among its kernels, and have no effect.
PACKAGE_NAME = "spconv"
EDITABLE_INSTALLED = False
BOOST_ROOT = None
DISABLE_JIT = False
NDIM_DONT_CARE = 3
SPCONV_BWD_SPLITK = [1, 2, 4, 8, 16, 32, 64]
SPCONV_CPP_GEMM = True
SPCONV_CPP_INDICE_PAIRS = True
SPCONV_CPP_INDICE_PAIRS_IGEMM = False
SPCONV_DEBUG_CPP_ONLY = False
SPCONV_DEBUG_NVRTC_KERNELS = False
SPCONV_DIRECT_TABLE_HASH_SIZE_SCALE = 1.1
SPCONV_DO_SORT = True
SPCONV_FX_TRACE_MODE = False
SPCONV_INT8_DEBUG = False
SPCONV_USE_DIRECT_TABLE = True
