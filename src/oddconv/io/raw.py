"""Headerless `.bin` clouds, as KITTI and nuScenes store them: rows of little-endian float32."""

from pathlib import Path

import numpy as np

from oddconv.ops.checks import Array

_USUAL_COLUMNS = range(3, 9)
_SAMPLE_ROWS = 4096


def read_raw(path: Path, columns: int | None) -> Array:
    size = path.stat().st_size
    if size % (4 * (columns or 1)):
        unit = f"rows of {columns} float32 values; check --columns" if columns else "float32 values"
        raise ValueError(f"its {size:,} bytes are not a whole number of {unit}")
    values = np.fromfile(path, "<f4")
    columns = columns or _column_count(values, nuscenes=path.name.lower().endswith(".pcd.bin"))
    rows = values.reshape(-1, columns)
    positions = rows[:_SAMPLE_ROWS, :3]
    if (np.isfinite(positions) & (np.abs(positions) > 1e15)).mean() > 0.02:
        raise ValueError("its coordinates make no sense as little-endian float32; save other types as .npy")
    return rows


def _column_count(values: Array, nuscenes: bool) -> int:
    """The row length. The size alone often allows several, and then the values must clearly favour one."""
    fitting = [count for count in _USUAL_COLUMNS if len(values) % count == 0]
    if nuscenes and 5 in fitting:
        return 5
    ranks = _ranks(values[: _SAMPLE_ROWS * _USUAL_COLUMNS[-1]])
    # Cut at the right length, or at a multiple of it, each column holds one quantity. At another, some mix.
    order = {count: _column_contrast(ranks, count) for count in _USUAL_COLUMNS if len(ranks) >= 16 * count}
    best = max(order.values(), default=0.0)
    periods = [count for count, contrast in order.items() if contrast > 0.8 * best]
    if best > 0.02 + 30 / len(ranks) and all(count % periods[0] == 0 for count in periods):
        if periods[0] not in fitting:
            raise ValueError(
                f"it looks like rows of {periods[0]} float32 values with the last cut short; "
                "if its rows have another length, give that with --columns"
            )
        return periods[0]
    if len(fitting) == 1:
        return fitting[0]
    choices = f"could be rows of {' or '.join(map(str, fitting))}" if fitting else "fit no usual row length"
    raise ValueError(f"its {len(values):,} values {choices}; say how many a point has with --columns")


def _ranks(values: Array) -> Array:
    """[n, 2]: the rank of each value and of its magnitude, standardised, so that no outlier or unit dominates."""
    ranks = np.stack([np.searchsorted(np.sort(v), v) for v in (values, np.abs(values))], 1)
    return np.asarray((ranks - ranks.mean(0)) / np.maximum(ranks.std(0), 1e-9))


def _column_contrast(ranks: Array, columns: int) -> float:
    """The share of the variance that lies between columns."""
    rows = ranks[: len(ranks) // columns * columns].reshape(-1, columns, 2)
    return float(rows.mean(0).var(0).mean())
