"""Reading the vertices of a PLY file. List properties are skipped, and later elements are never read."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from oddconv.base.checks import Array
from oddconv.io import records

_BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
_C_NAMES = {"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4", "float": "f4"}
_SIZED_NAMES = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
_TYPES = _C_NAMES | {name: name for name in (*_SIZED_NAMES, "float16", "float32", "float64", "double")}


class _Property(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    length: np.dtype[Any] | None  # for a list, the type of its length


class _Element(NamedTuple):
    name: str
    rows: int
    properties: list[_Property]

    @property
    def scalars(self) -> list[_Property]:
        return [item for item in self.properties if item.length is None]


def read_ply(path: Path, decimal: str | None) -> dict[str, Array]:
    """The scalar properties of a PLY file's vertices, by name."""
    lines, offset = records.read_header(path, "end_header")
    encoding = next((" ".join(words[1:2]).lower() for words in lines if words[0] == "format"), "")
    if encoding not in _BYTE_ORDERS:
        raise ValueError(f"its format is {encoding!r}, not one of {', '.join(_BYTE_ORDERS)}")
    *before, vertex = _up_to_vertices(lines, _BYTE_ORDERS[encoding])
    before = [element for element in before if element.properties]
    records.check_distinct(item.name for item in vertex.scalars if item.name != "_")
    if not vertex.rows or not vertex.scalars:
        return {item.name: np.empty(0, item.dtype) for item in vertex.scalars}
    if encoding == "ascii":
        skipped = sum(element.rows for element in before)
        body_lines = records.text_lines(path, offset, records.decimal_mark(path, offset, decimal))
        columns = _ascii(itertools.islice(body_lines, skipped, skipped + vertex.rows), vertex)
    else:
        body = memoryview(path.read_bytes())[offset:]
        for element in before:
            body = body[_binary(body, element)[1] :]
        columns = _binary(body, vertex)[0]
    return {item.name: values for item, values in zip(vertex.scalars, columns, strict=True) if item.name != "_"}


def _up_to_vertices(lines: Sequence[list[str]], order: str) -> list[_Element]:
    """The header's elements, up to and including the vertices. Any line but an element or a property is ignored."""
    elements: list[_Element] = []
    for key, *words in lines:
        if key in ("element", "end_header") and elements and elements[-1].name in ("vertex", "vertices"):
            return elements
        if key == "element" and len(words) >= 2:
            elements.append(_Element(words[0].lower(), records.whole_number(words[1], words[0]), []))
        elif key == "property" and elements and len(words) >= 4 and words[0].lower() == "list":
            elements[-1].properties.append(_Property(words[3], _dtype(words[2], order), _dtype(words[1], order)))
        elif key == "property" and elements and len(words) >= 2:
            elements[-1].properties.append(_Property("_".join(words[1:]), _dtype(words[0], order), None))
        elif key in ("element", "property"):
            raise ValueError(f"its header has the damaged line {' '.join([key, *words])!r}")
    raise ValueError("it has no vertex element")


def _dtype(name: str, order: str) -> np.dtype[Any]:
    if name.lower() not in _TYPES:
        raise ValueError(f"its header has the unknown type {name!r}")
    return np.dtype(order + np.dtype(_TYPES[name.lower()]).str[1:])


def _ascii(lines: Iterator[str], vertex: _Element) -> list[Array]:
    scalars = vertex.scalars
    if len(scalars) < len(vertex.properties):
        lines = (_without_lists(line, vertex) for line in lines)
    table = records.text_table(lines, vertex.rows)
    if table.shape[1] != len(scalars):
        raise ValueError(f"its header gives a vertex {len(scalars)} values, but the first has {table.shape[1]}")
    return [records.as_declared(values, item.dtype) for item, values in zip(scalars, table.T, strict=True)]


def _without_lists(line: str, element: _Element) -> str:
    words = line.split()
    place = 0
    for item in element.properties:
        if item.length is None:
            place += 1
        elif place < len(words):
            del words[place : place + 1 + int(words[place])]
    return " ".join(words)


def _binary(body: memoryview, element: _Element) -> tuple[list[Array], int]:
    """The scalar columns of the element that starts the body, and its size in bytes."""
    parts = []
    start = 0
    left = element.rows
    run = left  # rows that are tried at once: usually all have lists of the same lengths
    while left:
        layout, lengths = _row_layout(body[start:], element)
        available = min(run, left, (len(body) - start) // layout.itemsize)
        if not available:
            held = element.rows - left
            raise ValueError(f"its header promises {element.rows:,} of {element.name}, but it holds {held:,}")
        rows = np.frombuffer(body, layout, available, start)
        for field in lengths:
            if len(other := np.flatnonzero(rows[field] != rows[field][0])):
                rows = rows[: other[0]]
        parts.append([rows[f"f{place}"] for place, item in enumerate(element.properties) if item.length is None])
        start = start + rows.nbytes
        left = left - len(rows)
        run = 2 * len(rows)
    return [np.concatenate(pieces) for pieces in zip(*parts, strict=True)], start


def _row_layout(body: memoryview, element: _Element) -> tuple[np.dtype[Any], list[str]]:
    """The layout of the row that starts the body, and those of its fields that hold the length of a list."""
    offsets = []
    formats = []
    size = 0
    for item in element.properties:
        stored = item.dtype if item.length is None else item.length
        offsets.append(size)
        formats.append(stored)
        size += stored.itemsize
        if item.length is not None and size <= len(body):
            length = int(np.frombuffer(body, stored, 1, offsets[-1])[0])
            if not 0 <= length <= len(body):
                raise ValueError(f"it is damaged or cut short: a list of {element.name} has the length {length:,}")
            size += length * item.dtype.itemsize
    names = [f"f{place}" for place in range(len(formats))]
    lengths = [name for name, item in zip(names, element.properties, strict=True) if item.length is not None]
    return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": size}), lengths
