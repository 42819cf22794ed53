"""LAS and LAZ, through laspy."""

import struct
from pathlib import Path
from typing import Any

import numpy as np

from oddconv.base.checks import Array
from oddconv.base.memory import check_fits
from oddconv.io.cloud import spread
from oddconv.io.files import optional
from oddconv.io.names import XYZ
from oddconv.io.records import check_count

_START = struct.Struct("<4s90xHII")  # signature, size of the header, offset of the points, number of records between
_RECORD_BYTES = 54
_LASZIP = struct.Struct("<H10xI")  # compressor, points in a chunk
_POINTWISE = 1
_ENDLESS_CHUNK = struct.pack("<I", 2**32 - 2)  # one more would mean chunks of varying size


def read_las(path: Path) -> dict[str, Array]:
    """The columns of a LAS or LAZ file by name, with x, y and z scaled to float64."""
    laspy = optional("laspy", "clouds", "reading LAS and LAZ")
    _check_start(path)
    with laspy.open(path, read_evlrs=False) as reader:
        header = reader.header
        count = reader.header.point_count
        if header.are_points_compressed:
            optional("lazrs", "clouds", "reading LAZ")
            if _join_into_one_chunk(header.vlrs):
                reader.laz_backend = laspy.LazBackend.Lazrs  # the parallel one needs a table of chunks
        check_fits("the cloud", (count, len(list(header.point_format.dimension_names))), 8)
        points = reader.read_points(count)
    check_count(len(points), count)
    others = [name for name in header.point_format.dimension_names if name not in ("X", "Y", "Z")]
    columns: dict[str, Array] = {}
    for name in (*XYZ, *others):  # x, y and z come scaled, as float64
        values = np.asarray(points[name])
        columns |= spread(name, values[:, None] if values.ndim == 1 else values)
    return columns


def _check_start(path: Path) -> None:
    """Check the header's record count before laspy does, which would take hours and all memory on a damaged one."""
    with path.open("rb") as stream:
        signature, size, offset, records = _START.unpack(stream.read(_START.size))
    if signature != b"LASF":
        raise ValueError("it does not start with LASF")
    if not size + records * _RECORD_BYTES <= offset <= path.stat().st_size:
        raise ValueError(f"it is damaged or cut short: it has no room for the {records:,} records of its header")


def _join_into_one_chunk(records: Any) -> bool:
    """Patch an early LASzip file, on whose missing chunk size lazrs panics, to be one chunk. True if it was patched."""
    record = records[records.index("LasZipVlr")]
    data = record.record_data
    if _LASZIP.unpack_from(data)[0] != _POINTWISE:
        return False
    record.record_data = data[: _LASZIP.size - 4] + _ENDLESS_CHUNK + data[_LASZIP.size :]
    return True
