"""Casting data to the dtype of a model's input, and refusing casts that would lose needed precision."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from oddconv.base.checks import Array
from oddconv.io.names import XYZ

if TYPE_CHECKING:
    from oddconv.models import TensorInfo

_NEAR = 1e4  # float32 holds a millimetre up to here
_NEAR_IN_FLOAT16 = 256  # the reach of a vehicle's sensor, which such a model was trained to bear
_FAR = 1e5  # and hardly a centimetre from here on


def check_rounding(
    rows: Array, fields: Sequence[str], info: "TensorInfo", way_out: str, *, surely_points: bool = True
) -> None:
    """Refuse columns whose distance from zero would cost them their detail, as with survey coordinates and clocks.

    Args:
        rows: The values, [n, fields].
        fields: What each column is.
        info: The input that they are for.
        way_out: How to shift the coordinates, with `{}` for a point among them.
        surely_points: False for an array that may be anything. It is refused only if a shift would mend it.
    """
    if info.dtype is None or info.dtype.kind != "f" or np.can_cast(rows.dtype, info.dtype) or not len(rows):
        return
    for field, column in zip(fields, rows.T, strict=True):
        values = column[np.isfinite(column)].astype(np.float64)
        reach = 4 * np.ptp(values) if len(values) else 0  # within which a shift would gain two bits at most
        if surely_points and field in XYZ:
            reach = np.clip(reach, _NEAR_IN_FLOAT16 if info.dtype == np.float16 else _NEAR, _FAR)
        else:
            reach = max(reach, _NEAR)
        far = values[np.abs(values) > reach]
        with np.errstate(over="ignore"):
            rounded = far[far.astype(info.dtype) != far]
        if len(rounded):
            fault = f"the input {info.name!r} is {info.dtype}, which would round {rounded[0]} in {field}"
            if field not in XYZ:
                raise ValueError(f"{fault}; shift that field in the file, or leave it out with --features")
            middle = (np.nanmedian(rows[:, fields.index(axis)]) if axis in fields else 0 for axis in XYZ)
            raise ValueError(f"{fault}; {way_out.format(','.join(f'{value:.0f}' for value in middle))}")


def cast(array: Array, info: "TensorInfo") -> Array:
    """Cast an array to the input's dtype. Floats may be rounded; any other change of a value is an error."""
    if info.dtype is None or array.dtype == info.dtype or not {array.dtype.kind, info.dtype.kind} <= set("biuf"):
        return array
    with np.errstate(all="ignore"):
        result = array.astype(info.dtype)
    same = np.isfinite(result) == np.isfinite(array) if info.dtype.kind == "f" else result == array
    if not same.all():
        raise ValueError(f"the input {info.name!r} is {info.dtype}, which cannot hold the value {array[~same][0]}")
    return result
