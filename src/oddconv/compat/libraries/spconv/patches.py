"""The check on what clients assign to `spconv.constants`."""

import os
from types import ModuleType

from oddconv.compat.changes import Changes


class _Constants(ModuleType):
    """`spconv.constants`, which refuses the settings that our layers would not follow."""

    def __setattr__(self, name: str, value: object) -> None:
        allowed: dict[str, list[object]] = {
            "FILTER_HWIO": [False],
            "ALL_WEIGHT_IS_KRSC": [True],
            "SAVED_WEIGHT_LAYOUT": ["", "KRSC"],
            "SPCONV_DEBUG_WEIGHT": [False],
        }
        if name in allowed and value not in allowed[name]:
            raise ValueError(
                f"spconv's {name} must be {allowed[name][0]!r}, got {value!r}: oddconv's weights are always those of "
                "spconv 2.3's defaults; oddconv.torch.sparse.convert_state_dict converts a checkpoint in another layout"
            )
        super().__setattr__(name, value)


def guard_constants(constants: ModuleType, changes: Changes) -> None:
    """Check every later assignment, and now the layout that the environment asks for."""
    constants.__class__ = _Constants
    constants.SAVED_WEIGHT_LAYOUT = os.getenv("SPCONV_SAVED_WEIGHT_LAYOUT", "")  # type: ignore[attr-defined]
