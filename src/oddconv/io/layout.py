"""The top of a text cloud: where its rows start, how they are split, and what the columns are called.

A line above the rows that names x, y and z is the header. Without one, a line there is skipped only if
it can be neither another kind of header nor a damaged row.
"""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from oddconv.io.names import LENGTH_UNIT, coordinate_places, default_fields
from oddconv.io.numbers import is_missing, is_number
from oddconv.io.records import check_distinct

MARKERS = ("#", "//", "%")  # of a comment
_SEPARATORS = ";\t|, "
_MAX_PREAMBLE = 1000  # lines
# A column's name among others that spaces separate, with any bracket or unit after it.
_NAME = re.compile(rf"(?:[^\s\[(]+|[\[(])(?:\s*[\[(][^\])]*[\])]|\s+(?:in\s+)?{LENGTH_UNIT}(?!\S)|\S)*")
_UNIT_CELL = re.compile(rf"[\[(]?{LENGTH_UNIT}[\])]?|[-=]{{3,}}", re.IGNORECASE)
_LABEL = re.compile(r"^[^:]*:(?=[^:]*$)")  # as in "columns: x y z"
_GRID_SIZE = re.compile(r"\W*(?:n?cols|cellsize)\W+[\d.,]+\W*", re.IGNORECASE)  # in ESRI's and GRASS's grids
_AXIS_WORD = re.compile(
    r"(?:p|pos|coord)?[xyz]|east(?:ing)?|north(?:ing)?|elev(?:ation)?|height|depth|alt(?:itude)?|lat(?:itude)?"
    r"|lo?ng?|longitude|azimuth|rechts(?:wert)?|hoch(?:wert)?|ost|nord|norte"
)
# Words of a sentence, which name no column. "Of" does, as in "number of returns".
_PROSE = re.compile(r"the|this|is|are|by|for|from|with|and|my|exported|generated|created|scanned")
NAME_THE_COLUMNS = "add a header that names x, y and z, or name the columns with --fields (fields=)"


class Layout(NamedTuple):
    """How a text file's table is laid out."""

    start: int  # the lines above the rows
    separator: str
    names: list[str]  # empty if neither a header nor the user gives any
    width: int  # of the header, or else of the first row of numbers
    promised: int | None  # the number of points, where a line states it


def split(line: str, separator: str) -> list[str]:
    """Split a line into stripped cells, honouring quotes. The separator " " means any run of whitespace."""
    line = line.replace("\N{MINUS SIGN}", "-")
    if '"' not in line:
        return line.split() if separator == " " else [cell.strip() for cell in line.split(separator)]
    line = line.replace("\t", " ").strip() if separator == " " else line
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def is_comment(cells: Sequence[str], width: int, coordinates: Sequence[int]) -> bool:
    """Whether a line is a comment: it starts with a marker, and does not otherwise fit the table as a row."""
    if not cells[0].startswith(MARKERS) or is_missing(cells[0]):
        return False
    if len(cells) < width or any(cells[width:]):
        return True
    values = [cells[place] if place else cells[0].lstrip("#/% ") or "#" for place in coordinates]
    return not any(values) or not all(map(_is_value, values))


def stated_count(cells: Sequence[str]) -> int | None:
    """The point count on a line that holds one integer and nothing else, as in `.pts` files. Otherwise None."""
    return int(cells[0]) if len(cells) == 1 and cells[0].isdecimal() else None


def find_layout(lines: Iterable[str], fields: Sequence[str] | None) -> Layout:
    """Read lines up to the first row of points, and return the layout. `fields`, if given, replaces any header."""
    above: list[str] = []
    headers: list[int] = []
    for line in lines:
        if _GRID_SIZE.fullmatch(line):
            raise ValueError(
                f"line {len(above) + 1}, {line.strip()!r}, marks a grid of heights; "
                "turn it into points first, as with gdal_translate -of XYZ"
            )
        if fields:
            layout = _with_fields(above, line, fields)
        else:
            layout = _under_header(above, headers, line) if headers else _without_header(above, line)
        if layout:
            return layout
        if not fields and any(map(coordinate_places, _readings(line, " "))):
            headers.append(len(above))
        above.append(line)
        if len(above) > _MAX_PREAMBLE and not headers:
            break
    raise ValueError(f"read as UTF-8, no row is made of three or more numbers; if rows hold words, {NAME_THE_COLUMNS}")


def _has_position(cells: Sequence[str], places: Sequence[int]) -> bool:
    return all(_is_value(cells[place]) for place in places) and any(is_number(cells[place]) for place in places)


def _is_value(cell: str) -> bool:
    return is_number(cell) or is_missing(cell)


def _numeric_separator(line: str) -> str | None:
    """The separator that makes a line three or more values, of which some are numbers."""
    for separator in _SEPARATORS:
        cells = split(line, separator)
        if len(cells) >= 3 and all(map(_is_value, cells)) and any(map(is_number, cells)):
            return separator
    return None


def _readings(line: str, separator: str) -> Iterator[list[str]]:
    """Yield the ways to split a header into names, likeliest first. Its separator may differ from the rows'."""
    whole = re.sub(r"^ *[#/%]+", "", line.rstrip("\n"))
    for text in dict.fromkeys((whole, _LABEL.sub("", whole))):
        for mark in dict.fromkeys(separator + _SEPARATORS):
            yield _NAME.findall(text) if mark == " " and '"' not in text else split(text, mark)
        yield re.split(r"\s{2,}|\t", text.strip())


def _under_header(above: Sequence[str], headers: Sequence[int], line: str) -> Layout | None:
    """The layout, if this line is a row of points under the nearest header that fits it."""
    numeric = _numeric_separator(line)
    unfit = None
    for index in reversed(headers):
        for separator in numeric or _SEPARATORS:
            cells = split(line, separator)
            for names in _readings(above[index], separator):
                places = coordinate_places(names)
                if not places:
                    continue
                width = max(place for place, name in enumerate(names, 1) if name)
                if len(cells) < width or any(cells[len(names) :]):
                    unfit = unfit or (index, width)
                elif _has_position(cells, places):
                    check_distinct(name.lower() if len(name) == 1 else name for name in names if name)
                    return _below(above, index, Layout(0, separator, names[:width], width, None))
    if numeric and unfit:
        raise ValueError(
            f"line {len(above) + 1} has {len(split(line, numeric))} values, but the header on line {unfit[0] + 1} "
            f"names {unfit[1]} columns; give each column one name, there or with --fields (fields=)"
        )
    return None


def _below(above: Sequence[str], header: int, layout: Layout) -> Layout:
    """Set where the rows start: under the header, after any line of units, of dashes, or with the point count."""
    start = header + 1
    promised = None
    for index, line in enumerate(above[start:], start):
        cells = split(line, layout.separator)
        if (count := stated_count(cells)) is not None:
            start = index + 1
            promised = count
        elif sum(bool(_UNIT_CELL.fullmatch(cell)) for cell in cells) >= min(3, max(len(cells), 1)):
            start = index + 1
        elif line.strip():
            break
    return layout._replace(start=start, promised=promised)


def _with_fields(above: Sequence[str], line: str, fields: Sequence[str]) -> Layout | None:
    """The layout, if this line is a row that starts with these fields."""
    for separator in _numeric_separator(line) or _SEPARATORS:
        cells = split(line, separator)
        if len(cells) >= len(fields) and _has_position(cells, coordinate_places(fields)):
            return _from_first_row(above, separator, cells, default_fields(len(cells), fields))
    if (separator := _numeric_separator(line) or "") and len(split(line, separator)) < len(fields):
        raise ValueError(f"--fields (fields=) names {len(fields)} columns, but line {len(above) + 1} has fewer")
    return None


def _without_header(above: Sequence[str], line: str) -> Layout | None:
    separator = _numeric_separator(line)
    return None if separator is None else _from_first_row(above, separator, split(line, separator), [])


def _from_first_row(above: Sequence[str], separator: str, cells: Sequence[str], names: list[str]) -> Layout:
    """The layout of a table whose first row with a number has these cells."""
    coordinates = coordinate_places(names) or [0, 1, 2]
    start = len(above)
    promised = None
    for index in reversed(range(len(above))):  # rows without a position are rows too
        earlier = split(above[index], separator)
        if len(earlier) > max(coordinates) and all(is_missing(earlier[place]) for place in coordinates):
            if not names and not all(map(is_missing, earlier)):
                break
            start = index
        elif any(earlier) and earlier[0].startswith(MARKERS):
            start = start if is_comment(earlier, len(cells), coordinates) else index
        elif any(earlier):
            break
    for number, line in enumerate(above, 1):
        earlier = split(line, separator)
        if number <= start and stated_count(earlier) is not None:
            promised = stated_count(earlier)
        elif number <= start or is_comment(earlier or [""], len(cells), coordinates):
            quoted = f"line {number}, {line.strip()[:80]!r},"
            if _could_be_row(earlier):
                raise ValueError(f"{quoted} is not like the rows below it; mend or remove it")
            if not names and _could_be_header(line, sum(map(bool, cells))):
                raise ValueError(f"{quoted} could be a title, a header or a row; remove it, {NAME_THE_COLUMNS}")
    return Layout(start, separator, names, len(cells), promised)


def _could_be_row(cells: Sequence[str]) -> bool:
    """Whether a line that is no comment has two numbers, side by side or as half of its cells."""
    numeric = [is_number(cell) for cell in cells if cell]
    dense = any(map(all, itertools.pairwise(numeric))) or sum(numeric) >= max(2, len(numeric) / 2)
    return dense and not cells[0].startswith(MARKERS)


def _could_be_header(line: str, width: int) -> bool:
    """Whether a line names two axes, or has about a name for each column and is no sentence."""
    text = line.lower().lstrip("#/% \t")
    if sum(bool(_AXIS_WORD.fullmatch(word)) for word in re.findall(r"[^\W\d_]+(?![\w]*\s*[:=]\s*-?\d)", text)) >= 2:
        return True
    enough = max(3, width - 1)
    if any(sum(map(bool, split(text, mark))) >= enough for mark in _SEPARATORS if mark != " "):
        return True
    words = re.sub(r"^[^:]*: (?=[^:]*$)", "", text).split()
    return len(words) >= enough and not any(map(_PROSE.fullmatch, words))
