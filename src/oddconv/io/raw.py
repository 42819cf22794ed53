"""Headerless `.bin` clouds, as KITTI and nuScenes store them. Neither the type nor the row length is in the file.

Both are guessed only where the values leave one reading.
"""

from pathlib import Path

import numpy as np

from oddconv.base.checks import Array

_SAMPLE = 2**15  # values
_LONGEST_GUESS = 16  # values in a row
_LONGEST_RIVAL = 47  # from 48 on, a repeat may be that of 16 beams, with rows of three values
_LONGEST_LAG = 1024
_OTHER_TYPE = (
    "its values make no sense as little-endian float32; give their type with --dtype (dtype=), "
    "or save rows of mixed types as .npy"
)


def read_raw(path: Path, columns: int | None, dtype: np.dtype[np.generic] | None) -> Array:
    """The rows, of little-endian float32 unless `dtype` says otherwise."""
    stored = np.dtype("<f4") if dtype is None else dtype
    size = path.stat().st_size
    if size % (stored.itemsize * (columns or 1)):
        unit = f"rows of {columns} {stored} values; check --columns and" if columns else f"{stored} values; check"
        raise ValueError(f"its {size:,} bytes are not a whole number of {unit} --dtype")
    values = np.fromfile(path, stored)
    if dtype is None and not _could_be_float32(values[:_SAMPLE]):
        raise ValueError(_OTHER_TYPE)
    rows = values.reshape(-1, columns or _column_count(values, nuscenes=path.name.lower().endswith(".pcd.bin")))
    if dtype is None and sum(map(_is_scattered, rows[:_SAMPLE:8, :3].T)) >= 2:
        raise ValueError(_OTHER_TYPE)
    return rows


def _is_scattered(coordinate: Array) -> bool:
    """Whether most values differ by orders of magnitude, as pairs of float16 do when they are read as one float32."""
    sizes = np.sort(np.abs(coordinate[np.isfinite(coordinate) & (coordinate != 0)]))
    return len(sizes) >= 20 and bool(sizes[-len(sizes) // 10] / 1e4 > sizes[len(sizes) // 10])


def _could_be_float32(values: Array) -> bool:
    """Whether values read as float32 look like measurements.

    The bytes of other types come out tiny or huge, and round float64 numbers give a zero in every other place.
    """
    sizes = np.abs(values[np.isfinite(values)])
    absurd = (sizes > 1e10) | ((sizes > 0) & (sizes < 1e-25))
    return bool(absurd.sum() <= len(sizes) / 1000 and values[::2].any() >= values.any())


def _column_count(values: Array, nuscenes: bool) -> int:
    """Guess the row length: the shortest lag at which the values' autocorrelation peaks. Raise if it is ambiguous."""
    sample = values[:_SAMPLE]
    alike = _likeness(sample)
    noise = 5 / len(sample) ** 0.5
    best = np.flatnonzero(alike[: _LONGEST_RIVAL + 1] >= alike[: _LONGEST_RIVAL + 1].max() - noise).tolist()
    if nuscenes and 5 in best and len(values) % 5 == 0:
        return 5
    count: int = best[0]
    rivals = [part for part in range(3, count) if count % part == 0 and alike[part] > alike[count] / 4]
    if not 3 <= count <= _LONGEST_GUESS or rivals or alike[count] < max(1.5 * noise, alike.max() / 2):
        fitting = " or ".join(str(n) for n in range(3, _LONGEST_GUESS + 1) if len(values) % n == 0)
        choices = f"could be rows of {fitting}" if fitting else "fit no usual row length"
        raise ValueError(f"its {len(values):,} values {choices}; say how many a point has with --columns (columns=)")
    if len(values) % count:
        raise ValueError(
            f"it looks like rows of {count} values with the last cut short; "
            "if its rows have another length, give that with --columns (columns=)"
        )
    return count


def _likeness(values: Array) -> Array:
    """The autocorrelation of `values` at each lag, with 0 at the lag 0.

    It is that of the values' ranks and of their magnitudes' ranks, so that no outlier or unit dominates.
    """
    total = np.zeros(_LONGEST_LAG)
    for series in (values, np.abs(values)):
        _, inverse, counts = np.unique(series, return_inverse=True, return_counts=True)
        ranks = (counts.cumsum() - counts / 2)[inverse]
        standard = (ranks - ranks.mean()) / max(ranks.std(), 1e-9)
        length = _SAMPLE + 2 * _LONGEST_LAG  # padded, so that no step wraps round
        total += np.fft.irfft(np.abs(np.fft.rfft(standard, length)) ** 2, length)[:_LONGEST_LAG]
    total[0] = 0
    return total / (2 * len(values))
