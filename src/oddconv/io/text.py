"""Clouds as delimited text, the way scanners, spreadsheets and people write them.

Every line from the first row on is a point, a blank or a comment: none is skipped in silence. The file is streamed.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from oddconv.base.checks import Array
from oddconv.io.cloud import Cloud, check_upright, cloud_in_place
from oddconv.io.layout import MARKERS, NAME_THE_COLUMNS, Layout, find_layout, is_comment, split, stated_count
from oddconv.io.names import XYZ, coordinate_places, default_fields, field_places, kept_places
from oddconv.io.numbers import DecimalMark, is_missing, is_number, parse_number

_MEASURES = (*XYZ, "intensity", "red", "green", "blue")  # these are never labels
_WIDEST_UNNAMED = 16
_DIGITS_ALIKE = str.maketrans("0123456789", "1" * 10)
_MAX_PATTERNS = 4096
_SUMMARIES = ("total", "total:", "totals", "grand total", "sum", "mean", "average")


def read_text(path: Path, decimal: str | None, fields: Sequence[str] | None) -> Cloud:
    """Read a delimited text file. NumPy parses a plain table, and a slower parser of ours takes any other."""
    layout = find_layout(_lines(path), fields)
    table = None if decimal == "," else _plain_table(path, layout)
    if table is None:
        table, names = _spelt_table(path, layout, decimal)
    else:
        names = layout.names or default_fields(layout.width)
        _check_count(layout.promised, len(table))
    if not layout.names:
        check_upright(*table.shape)
        if doubt := _other_reading(table, layout.separator):
            raise ValueError(f"{doubt}; {NAME_THE_COLUMNS}")
    places = kept_places(names, [place for place, name in enumerate(names) if name])  # as pandas' index has none
    found = field_places([names[place] for place in places])
    return cloud_in_place(table, {field: places[place] for field, place in found.items()})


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


def _other_reading(table: Array, separator: str) -> str | None:
    """The reason why a headerless table is ambiguous, or None if its first columns are surely x, y and z."""
    top = table[:1000]
    width = table.shape[1]
    whole = (top == top.round()) | np.isnan(top)
    # pandas heads unnamed columns 0, 1, 2, and puts a column of row numbers before them unless told not to.
    indexed = np.isnan(top[0, 0]) and np.array_equal(top[0, 1:], np.arange(width - 1))
    if indexed or (np.array_equal(top[0], np.arange(width)) and 2 * whole[1:].sum() < whole[1:].size):
        return "its first row could be a point or the columns' numbers"
    if width > _WIDEST_UNNAMED:
        return f"its {width} columns could be a point's fields or a grid of heights"
    numbered = len(top) > 1 and whole[:, 0].all() and len(np.unique(table[:, 0])) == len(table)
    if width > 3 and numbered and not whole[:, 1:4].all(0).any():
        return "its first column could be x or the points' numbers"
    if separator == "," and width >= 6 and width % 2 == 0 and whole.all() and (top[:, 1::2] >= 0).all():
        return "its commas could separate columns or mark decimals"
    return None


def _rows(path: Path, layout: Layout) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's line number and cells, skipping blanks, comments and lines that state a point count."""
    coordinates = coordinate_places(layout.names) or range(3)
    promised = layout.promised
    found = 0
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
    """A first pass over the rows, which finds the decimal mark, the row lengths and what each column holds."""

    def __init__(self, path: Path, layout: Layout) -> None:
        self.rows = 0
        self.decimal = DecimalMark()
        self.numeric: set[int] = set()  # the columns that hold a number
        self.words: set[int] = set()  # the columns that hold a word
        self.filled: set[int] = set()  # the columns that hold a word for a missing value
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
                    self.decimal.see(cell, number)
                elif cell:
                    (self.filled if is_missing(cell) else self.words).add(place)


def _ragged(number: int, length: int, width: int) -> ValueError:
    return ValueError(f"line {number} has {length} values where the table has {width} columns; mend or remove it")


def _spelt_table(path: Path, layout: Layout, decimal: str | None) -> tuple[Array, list[str]]:
    """The slow parser, for labels, gaps, comments and locale-specific numbers. Returns the table and column names."""
    survey = _Survey(path, layout)
    columns = _named_columns(layout.names, survey) if layout.names else _unnamed_columns(survey)
    width = len(layout.names) or max(columns) + 1
    for length, number in survey.lengths.items():
        if length < width:
            raise _ragged(number, length, width)
    mark = decimal or survey.decimal.decide()
    labels = survey.words - _measures(layout.names) if layout.names else set()

    def values() -> Iterator[float]:
        for number, cells in _rows(path, layout):
            for place, name in columns.items():
                try:
                    yield parse_number(cells[place], mark)
                except ValueError as error:
                    if place not in labels:
                        raise ValueError(f"line {number} has {cells[place]!r} for {name}, {error}") from None
                    yield math.nan

    shape = survey.rows, len(columns)
    return np.fromiter(values(), np.float64, math.prod(shape)).reshape(shape), list(columns.values())


def _measures(names: Sequence[str]) -> set[int]:
    """The indices of the columns that must be numeric, such as the coordinates and the colours."""
    return {place for field, place in field_places(names).items() if field in _MEASURES}


def _named_columns(names: Sequence[str], survey: _Survey) -> dict[int, str]:
    """The columns to keep, as names by index. One with words and no number is a label; an empty one is all NaN."""
    labels = survey.words - survey.numeric - _measures(names)
    return {place: names[place] for place in kept_places(names, set(range(len(names))) - labels)}


def _unnamed_columns(survey: _Survey) -> dict[int, str]:
    """The columns to keep, with the usual names. Empty ones at either edge, which spreadsheets add, are dropped."""
    used = survey.numeric | survey.filled | survey.words
    places = range(min(used), max(used) + 1)
    if len(places) < 3:
        raise ValueError(f"it has {len(places)} columns, but points need x, y and z")
    if empty := [place for place in places[:3] if place not in used]:
        raise ValueError(f"its column {empty[0] + 1} is empty; remove it, {NAME_THE_COLUMNS}")
    return dict(zip(places, default_fields(len(places)), strict=True))
