"""PCD, the Point Cloud Library's format, of any version."""

import itertools
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from oddconv.base.checks import Array
from oddconv.base.memory import check_fits
from oddconv.io import records
from oddconv.io.cloud import spread
from oddconv.io.files import optional

_PADDING = "_"
_TYPES = {f"{kind}{size}" for kind in "iuf" for size in (1, 2, 4, 8)} - {"f1"}
_SIZES = struct.Struct("<II")  # of a compressed body, and of what it holds


class _Field(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    width: int  # values for each point

    @property
    def is_colour(self) -> bool:
        """Four packed bytes, whatever type the header claims."""
        return self.name.lower() in ("rgb", "rgba") and (self.dtype.itemsize, self.width) == (4, 1)


def read_pcd(path: Path, decimal: str | None) -> dict[str, Array]:
    """The columns of a PCD file by name. A packed colour becomes red, green and blue."""
    lines, offset = records.read_header(path, "DATA")
    header = {key: words for key, *words in lines}
    fields = _fields(header)
    count = _point_count(header)
    encoding = " ".join(header["data"][:1]).lower()
    if encoding not in ("ascii", "binary", "binary_compressed"):
        raise ValueError(f"its DATA is {encoding!r}, not ascii, binary or binary_compressed")
    if encoding == "ascii":
        arrays = _ascii(path, offset, fields, count, records.decimal_mark(path, offset, decimal))
    else:
        body = memoryview(path.read_bytes())[offset:]
        arrays = _compressed(body, fields, count) if count and encoding != "binary" else _binary(body, fields, count)
    columns: dict[str, Array] = {}
    for field in _unpadded(fields):
        values = arrays[field]
        if field.is_colour:
            columns |= _channels(values[:, 0] if encoding == "ascii" else values[:, 0].view("<u4"))
        else:
            columns |= spread(field.name, values)
    return columns


def _fields(header: dict[str, list[str]]) -> list[_Field]:
    """The fields that the header declares. As in PCL, each is one float32 unless it says otherwise."""
    names = header.get("fields") or header.get("columns")
    if not names:
        raise ValueError("its header has no FIELDS line")
    records.check_distinct(name for name in names if name != _PADDING)
    lines = {
        key: header.get(key, [usual] * len(names)) for key, usual in (("size", "4"), ("type", "F"), ("count", "1"))
    }
    for key, words in lines.items():
        if len(words) != len(names):
            raise ValueError(f"its header has {len(names)} FIELDS, but {len(words)} values for {key.upper()}")
    fields = []
    for name, size, kind, width in zip(names, lines["size"], lines["type"], lines["count"], strict=True):
        code = kind.lower().replace("b", "u") + size  # B is a boolean
        if code not in _TYPES:
            raise ValueError(f"its field {name} has the TYPE {kind} and the SIZE {size}, which is no number")
        fields.append(_Field(name, np.dtype(f"<{code}"), records.whole_number(width, "COUNT")))
    return [field for field in fields if field.width]


def _point_count(header: dict[str, list[str]]) -> int:
    keys = [key for key in ("points", "width", "height") if key in header]
    sizes = {key: records.whole_number(" ".join(header[key][:1]), key.upper()) for key in keys}
    if "points" not in sizes and "width" not in sizes:
        raise ValueError("its header has neither POINTS nor WIDTH")
    return sizes["points"] if "points" in sizes else sizes["width"] * sizes.get("height", 1)


def _unpadded(fields: Sequence[_Field]) -> list[_Field]:
    return [field for field in fields if field.name != _PADDING]


def _binary(body: memoryview, fields: Sequence[_Field], count: int) -> dict[_Field, Array]:
    layout = np.dtype([(f"f{place}", field.dtype, (field.width,)) for place, field in enumerate(fields)])
    table = records.binary_records(body, layout, count)
    return {field: table[f"f{place}"] for place, field in enumerate(fields)}


def _compressed(body: memoryview, fields: Sequence[_Field], count: int) -> dict[_Field, Array]:
    """Decode a `binary_compressed` body, which is stored field by field. PCL omits padding fields; others keep them."""
    lzf = optional("lzf", "clouds", "reading compressed PCD")
    stored, size = _SIZES.unpack_from(body)
    fitting = [f for f in (fields, _unpadded(fields)) if size == count * sum(g.dtype.itemsize * g.width for g in f)]
    if not fitting:
        raise ValueError(f"its {size:,} bytes of data are not the {count:,} points that its header promises")
    check_fits("the cloud", (size,), 1)
    packed = bytes(body[_SIZES.size :][:stored])
    content = lzf.decompress(packed, size) if len(packed) == stored else None
    if content is None or len(content) != size:
        raise ValueError("its compressed points are damaged or cut short")
    arrays = {}
    start = 0
    for field in fitting[0]:
        arrays[field] = np.frombuffer(content, field.dtype, count * field.width, start).reshape(count, field.width)
        start += arrays[field].nbytes
    return arrays


def _ascii(path: Path, offset: int, fields: Sequence[_Field], count: int, decimal: str | None) -> dict[_Field, Array]:
    """Parse an `ascii` body. A packed colour is returned as the integer that its four bytes make."""
    first = next(records.text_lines(path, offset, decimal), "").split()
    if len(first) != sum(field.width for field in fields):  # some writers print the padding, and others do not
        fields = _unpadded(fields)
    *starts, width = itertools.accumulate((field.width for field in fields), initial=0)
    if first and len(first) != width:
        raise ValueError(f"its header gives a point {width} values, but the first has {len(first)}")
    # A float colour is printed as that number, or as the float with its bits, which only the spelling tells apart.
    as_bits = False

    def colour(word: str) -> float:
        nonlocal as_bits
        as_bits = as_bits or not (word.lstrip("+-").isdecimal() or "nan" in word.lower())
        return float(word)

    floats = [start for field, start in zip(fields, starts, strict=True) if field.is_colour and field.dtype.kind == "f"]
    table = records.text_table(records.text_lines(path, offset, decimal), count, dict.fromkeys(floats, colour))
    arrays = {}
    for field, start in zip(fields, starts, strict=True):
        values = table.reshape(count, width)[:, start : start + field.width]
        if start in floats and as_bits:
            with np.errstate(over="ignore"):
                values = np.where(np.isnan(values), np.nan, values.astype(np.float32).view(np.uint32))
        arrays[field] = values if field.is_colour else records.as_declared(values, field.dtype)
    return arrays


def _channels(packed: Array) -> dict[str, Array]:
    """Unpack 0xRRGGBB colours into red, green and blue. A colour that was printed as NaN stays NaN."""
    with np.errstate(invalid="ignore"):
        shifts = {"red": 16, "green": 8, "blue": 0}
        return {name: (packed // 2**shift % 256).astype(np.float32) for name, shift in shifts.items()}
