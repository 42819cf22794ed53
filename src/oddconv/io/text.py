"""Clouds as delimited text, the way scanners, spreadsheets and people write them.

The table starts at the first row of numbers. A row above it that names x, y and z is the
header, and the others are titles. From there on every row must fit the table: none is skipped in silence.
"""

import csv
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from oddconv.io.cloud import XYZ, default_fields, field_name
from oddconv.ops.checks import Array

_SEPARATORS = ";\t|, "
_NUMBER = re.compile(r"[-+]?(?:[.,]?\d[\d.,]*(?:e[-+]?\d+)?|nan|inf|infinity)", re.IGNORECASE)
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_MISSING = frozenset(["", "na", "n/a", "null", "none", "#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?"])
_COMMENT = re.compile(r"\s*(?://|#(?!N/A|[A-Z/0]+[!?]))")  # but not a spreadsheet's error value


def read_text(path: Path, decimal: str | None) -> dict[str, Array]:
    lines = path.read_text("utf-8-sig", errors="replace").replace("\N{MINUS SIGN}", "-").split("\n")
    start, separator = _table_start(lines)
    header = _header(lines[:start], separator)
    numbers = [
        number
        for number, line in enumerate(lines[start:], start + 1)
        if line.strip(_SEPARATORS + '"') and not _COMMENT.match(line)
    ]
    rows = list(_split([lines[number - 1] for number in numbers], separator))
    cells = _columns(rows, numbers, len(header))
    if not header:
        _check_title(lines[:start], separator, len(cells))
    names = header or default_fields(len(cells))
    decimal = decimal or _decimal_mark(cells, numbers)
    return {
        name or f"column{place}": _parse(column, numbers, name, decimal)
        for place, (name, column) in enumerate(zip(names, cells, strict=True), 1)
        if not header or field_name(name) in XYZ or (name and _is_numeric(column))
    }


def _split(lines: Sequence[str], separator: str) -> Iterator[list[str]]:
    if separator == " ":
        lines = [line.replace("\t", " ").strip() for line in lines]
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _table_start(lines: list[str]) -> tuple[int, str]:
    """The index of the first row of points, and its separator."""
    for index, line in enumerate(lines):
        if "\0" in line:
            raise ValueError("it is not UTF-8 text; save it as that")
        if _COMMENT.match(line):
            continue
        for separator in _SEPARATORS:
            cells = [cell.strip() for cell in next(_split([line], separator), [])]
            numeric = sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)
            filled = sum(cell.lower() not in _MISSING for cell in cells)
            if len(cells) >= 3 and numeric and (numeric == filled or _header(lines[:index][-20:], separator)):
                return index, separator
    raise ValueError("no row is made of three or more numbers; if rows hold words too, add a header naming x, y and z")


def _header(lines: list[str], separator: str) -> list[str]:
    """The last of the lines that names all three coordinates."""
    for line in reversed(lines):
        names = [name.strip() for name in next(_split([line.strip().lstrip("#/")], separator), [])]
        if {field_name(name) for name in names} >= set(XYZ):
            if repeated := [name for name in names if name and names.count(name) > 1]:
                raise ValueError(f"the header has two columns named {repeated[0]}; rename one")
            return [""] * (separator != " " and line.startswith(separator) and names[0] != "") + names
    return []


def _check_title(lines: list[str], separator: str, width: int) -> None:
    """Refuse to skip the last of the lines if it looks like a header that we cannot use, or like a damaged row."""
    filled = [(number, line) for number, line in enumerate(lines, 1) if line.strip(_SEPARATORS)]
    if not filled or _COMMENT.match(filled[-1][1]):
        return
    number, line = filled[-1]
    cells = [cell.strip() for cell in next(_split([line], separator)) if cell.strip()]
    telling = sum(bool(_NUMBER.fullmatch(cell)) or field_name(cell) in XYZ for cell in cells)
    if len(cells) == width and (separator != " " or telling >= 2):
        raise ValueError(
            f"line {number}, {line!r}, is neither a row of numbers nor a header that names x, y and z; "
            "mend it, or start it with # if the first three columns are x, y and z"
        )


def _columns(rows: list[list[str]], numbers: list[int], named: int) -> list[list[str]]:
    """The cells by column. Empty columns at either edge, which spreadsheets add, are left out."""
    width = named or len(rows[0])
    while not named and not any(row[width - 1].strip() for row in rows if len(row) >= width):
        width -= 1
    for number, row in zip(numbers, rows, strict=False):
        if len(row) != width and (len(row) < width or any(cell.strip() for cell in row[width:])):
            raise ValueError(
                f"line {number} has {len(row)} values where the table has {width} columns; mend or remove it"
            )
    if len(rows) != len(numbers):
        raise ValueError("a quotation mark is never closed")
    columns = [[row[place].strip() for row in rows] for place in range(width)]
    while not named and not any(columns[0]):
        del columns[0]
    if len(columns) < 3:
        raise ValueError(f"it has {len(columns)} columns, but points need x, y and z")
    return columns


def _is_numeric(column: list[str]) -> bool:
    first = next((cell for cell in column if cell.lower() not in _MISSING), "")
    return bool(_NUMBER.fullmatch(first))


def _decimal_mark(columns: list[list[str]], numbers: list[int]) -> str:
    """A comma, if some number can only be read so."""
    doubtful = None
    for column in filter(_is_numeric, columns):
        for number, cell in zip(numbers, column, strict=True):
            if "," not in cell:
                continue
            if "." in cell or cell.count(",") > 1:
                return "," if cell.rfind(",") > cell.rfind(".") >= 0 else "."
            if not _MAYBE_THOUSANDS.fullmatch(cell):
                return ","
            doubtful = doubtful or (number, cell)
    if doubtful:
        raise ValueError(
            f"in {doubtful[1]!r} on line {doubtful[0]}, the comma could mark decimals or thousands; "
            "give the decimal mark with --decimal , or --decimal ."
        )
    return "."


def _parse(column: list[str], numbers: list[int], name: str, decimal: str) -> Array:
    group = "," if decimal == "." else "."
    grouped = re.compile(rf"[-+]?[1-9]\d{{0,2}}(?:[{group}]\d{{3}})+(?:[{decimal}]\d*)?")
    values = np.empty(len(column))
    for row, cell in enumerate(column):
        try:
            if group in cell and not grouped.fullmatch(cell):
                raise ValueError
            values[row] = float(cell.replace(group, "").replace(decimal, "."))
        except ValueError:
            if cell.lower() not in _MISSING:
                raise ValueError(
                    f"line {numbers[row]} has {cell!r} for {name}, which is no number with the decimal mark {decimal!r}"
                ) from None
            values[row] = np.nan
    return values
