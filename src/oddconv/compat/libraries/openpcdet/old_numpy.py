"""NumPy's removed `np.int`, `np.float` and `np.bool`, for the files of OpenPCDet that still use them.

TransFusion and BEVFusion cannot be built without them, and no NumPy that oddconv accepts has them all.
"""

from types import ModuleType

import numpy as np

from oddconv.compat.changes import Changes


def restore_aliases(module: ModuleType, changes: Changes) -> None:
    """Give one module a copy of NumPy's namespace that has them. NumPy itself stays as it is."""
    if vars(module).get("np") is np:
        aliased = ModuleType(np.__name__)
        vars(aliased).update({"int": int, "float": float, "bool": bool} | vars(np))
        changes.set(module, "np", aliased)
