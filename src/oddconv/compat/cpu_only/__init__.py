"""`python -m oddconv.compat --cpu`: a script's hard-coded CUDA calls stay on the CPU."""

import os
import pkgutil

from oddconv import imports
from oddconv.compat.changes import Changes
from oddconv.compat.workers import call_in_workers


def keep_on_cpu() -> None:
    """Hide the GPUs and patch PyTorch once it is imported, for the life of this process and in its workers."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    call_in_workers(keep_on_cpu, Changes())
    imports.when_imported("torch", lambda torch: pkgutil.resolve_name(f"{__name__}.patches:patch_torch")())
