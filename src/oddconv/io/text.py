"""Clouds as delimited text, the way scanners, spreadsheets and people write them.

Every line from the first row on is a point, a blank or a comment: none is skipped in silence. The file is streamed.
"""

import contextlib
import itertools
import math
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from oddconv.io.cloud import (
    Cloud,
    check_upright,
    cloud_in_place,
    coordinate_places,
    default_fields,
    field_name,
    field_places,
)
from oddconv.io.layout import MARKERS, Layout, find_layout, is_comment, split, stated_count
from oddconv.io.numbers import DecimalMark, is_missing, is_number, parse_number
from oddconv.ops.checks import Array

_MEASURES = ("intensity", "red", "green", "blue")  # like coordinates, these are never labels
_DIGITS_ALIKE = str.maketrans("0123456789", "1" * 10)
_MAX_PATTERNS = 4096
_SUMMARIES = ("total", "total:", "totals", "grand total", "sum", "mean", "average")


def read_text(path: Path, decimal: str | None) -> Cloud:
    layout = find_layout(_lines(path))
    table = None if decimal == "," else _plain_table(path, layout)
    if table is None:
        table, names = _spelt_table(path, layout, decimal)
    else:
        names = layout.names or default_fields(layout.width)
        _check_count(layout.promised, len(table))
    if not layout.names:
        check_upright(*table.shape)
        _refuse_numbered_columns(table)
    named = [place for place, name in enumerate(names) if name]
    fields = field_places([names[place] for place in named])
    return cloud_in_place(table, {field: named[place] for field, place in fields.items()})


def _lines(path: Path, start: int = 0) -> Iterator[str]:
    with path.open(encoding="utf-8-sig", errors="replace") as stream:
        yield from itertools.islice(stream, start, None)


def _plain_table(path: Path, layout: Layout) -> Array | None:
    """The table, if each of its cells is a number as programs print them."""
    delimiter = None if layout.separator == " " else layout.separator
    with contextlib.suppress(ValueError):
        table = np.loadtxt(_lines(path, layout.start), delimiter=delimiter, comments=None, ndmin=2)
        if table.shape[1] == layout.width:
            return table
    return None


def _check_count(promised: int | None, found: int) -> None:
    if promised not in (None, found):
        raise ValueError(f"it states {promised:,} points, but holds {found:,}; mend or remove the line with the count")


def _refuse_numbered_columns(table: Array) -> None:
    """pandas heads unnamed columns 0, 1, 2, and puts a column of row numbers before them unless told not to."""
    first, rest = table[0], table[1:100]
    indexed = np.isnan(first[0]) and np.array_equal(first[1:], np.arange(len(first) - 1))
    if indexed or (np.array_equal(first, np.arange(len(first))) and rest.size and (rest != rest.round()).mean() > 0.5):
        raise ValueError(
            "its first row could be a point or the columns' numbers; add or put a header naming x, y and z"
        )


def _rows(path: Path, layout: Layout) -> Iterator[tuple[int, list[str]]]:
    """Each row's line number and cells. Where a line states the count, later ones may too, as between scans."""
    coordinates, promised, found = coordinate_places(layout.names) or range(3), layout.promised, 0
    for number, line in enumerate(_lines(path, layout.start), layout.start + 1):
        cells = split(line, layout.separator)
        if not any(cells):
            if len(cells) < layout.width:
                continue
        elif promised is not None and (count := stated_count(cells)) is not None:
            promised += count
            continue
        elif cells[0].startswith(MARKERS):
            if is_comment(cells, layout.width, coordinates):
                continue
            if 0 in coordinates:  # a point that was commented out has no position
                cells[0] = "nan"
        found += 1
        yield number, cells
    _check_count(promised, found)


class _Survey:
    """What a pass over the rows finds, before any is parsed."""

    def __init__(self, path: Path, layout: Layout) -> None:
        self.rows = 0
        self.decimal = DecimalMark()
        self.numeric: set[int] = set()  # the columns that hold a number
        self.words: dict[int, tuple[int, str]] = {}  # for a column that holds words, the first and its line
        self.filled: set[int] = set()  # the columns that hold something else
        self.lengths: dict[int, int] = {}  # for each length of a row, the first line that has it
        seen: set[str] = set()
        for number, cells in _rows(path, layout):
            self.rows += 1
            # A row that differs from an earlier one only in its digits tells nothing new. In 0,125 the zero does.
            pattern = "\n".join(cells).replace("0,", "o,").replace("0.", "o.").translate(_DIGITS_ALIKE)
            if pattern in seen:
                continue
            if len(seen) < _MAX_PATTERNS:
                seen.add(pattern)
            self.lengths.setdefault(len(cells), number)
            if any(cells[layout.width :]):
                raise _ragged(number, len(cells), layout.width)
            if cells[0].lower() in _SUMMARIES:
                raise ValueError(f"line {number} starts with {cells[0]!r}, like a summary; remove or rename it")
            for place, cell in enumerate(cells):
                if is_number(cell):
                    self.numeric.add(place)
                    if place not in self.words:
                        self.decimal.see(cell, number)
                elif cell and place not in self.words:
                    if is_missing(cell):
                        self.filled.add(place)
                    else:
                        self.words[place] = number, cell


def _ragged(number: int, length: int, width: int) -> ValueError:
    return ValueError(f"line {number} has {length} values where the table has {width} columns; mend or remove it")


def _spelt_table(path: Path, layout: Layout, decimal: str | None) -> tuple[Array, list[str]]:
    """The numeric columns and their names, for rows with labels, gaps, comments or numbers in a local spelling."""
    survey = _Survey(path, layout)
    columns = _named_columns(layout.names, survey) if layout.names else _unnamed_columns(survey)
    width = len(layout.names) or max(columns) + 1
    for length, number in survey.lengths.items():
        if length < width:
            raise _ragged(number, length, width)
    mark = decimal or survey.decimal.decide()

    def values() -> Iterator[float]:
        for number, cells in _rows(path, layout):
            for place, name in columns.items():
                try:
                    yield parse_number(cells[place], mark)
                except ValueError as error:
                    raise ValueError(f"line {number} has {cells[place]!r} for {name}, {error}") from None

    shape = survey.rows, len(columns)
    return np.fromiter(values(), np.float64, math.prod(shape)).reshape(shape), list(columns.values())


def _named_columns(names: Sequence[str], survey: _Survey) -> dict[int, str]:
    """Columns of labels are left out."""
    columns, coordinates = {}, coordinate_places(names)
    for place, name in enumerate(names):
        numeric = bool(name) and place in survey.numeric
        if place in coordinates or (numeric and (place not in survey.words or field_name(name) in _MEASURES)):
            columns[place] = name
        elif numeric:
            number, word = survey.words[place]
            warnings.warn(f"the column {name} is left out, since line {number} has {word!r} in it", stacklevel=1)
    return columns


def _unnamed_columns(survey: _Survey) -> dict[int, str]:
    """Empty columns at either edge, which spreadsheets add, are left out."""
    used = survey.numeric | survey.filled | survey.words.keys()
    places = range(min(used), max(used) + 1)
    if len(places) < 3:
        raise ValueError(f"it has {len(places)} columns, but points need x, y and z")
    if empty := [place for place in places[:3] if place not in used]:
        raise ValueError(f"its column {empty[0] + 1} is empty; remove it, or add a header naming x, y and z")
    return dict(zip(places, default_fields(len(places)), strict=True))
