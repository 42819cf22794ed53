"""The top of a text cloud: where its rows start, how they are split, and what the columns are called.

A line above the rows that names x, y and z is the header. Without one, the other lines must be plainly titles.
"""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from oddconv.io.cloud import UNIT, coordinate_places
from oddconv.io.numbers import is_missing, is_number
from oddconv.io.records import check_distinct

MARKERS = ("#", "//", "%")  # of a comment
_SEPARATORS = ";\t|, "
_MAX_PREAMBLE = 1000  # lines
_UNITS = re.compile(rf"\s*[\[(][^\])]*[\])]|\s+(?:in\s+)?{UNIT}(?!\S)")
_UNIT_CELL = re.compile(rf"[\[(]?{UNIT}[\])]?|[-=]{{3,}}", re.IGNORECASE)
_AXIS_WORD = re.compile(
    r"(?:p|pos|coord)?[xyz]|east(?:ing)?|north(?:ing)?|elev(?:ation)?|height|depth|alt(?:itude)?|lat(?:itude)?"
    r"|lo?ng?|longitude|azimuth|rechts(?:wert)?|hoch(?:wert)?|ost|nord|norte"
)
_PROSE = re.compile(
    r"\b(?:\d+|v\d+|the|this|is|are|of|by|for|from|with|in|on|at|to|and|my|cloud|points|scan(?:ne[dr])?|survey|site"
    r"|project|report|file|data|export(?:ed)?|generated|created|comment|version|lidar)\b|\w[:=]"
)


class Layout(NamedTuple):
    start: int  # the lines above the rows
    separator: str
    names: list[str]  # empty without a header
    width: int  # of the header, or else of the first row of numbers
    promised: int | None  # the number of points, where a line states it


def split(line: str, separator: str) -> list[str]:
    line = line.replace("\N{MINUS SIGN}", "-")
    if '"' not in line:
        return line.split() if separator == " " else [cell.strip() for cell in line.split(separator)]
    line = line.replace("\t", " ").strip() if separator == " " else line
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def is_comment(cells: Sequence[str], width: int, coordinates: Sequence[int]) -> bool:
    """A line that starts like a comment is still a row if it fits the table."""
    if not cells[0].startswith(MARKERS) or is_missing(cells[0]):
        return False
    if len(cells) < width or any(cells[width:]):
        return True
    values = [cells[place] if place else cells[0].lstrip("#/% ") or "#" for place in coordinates]
    return not any(values) or not all(map(_is_value, values))


def stated_count(cells: Sequence[str]) -> int | None:
    return int(cells[0]) if len(cells) == 1 and cells[0].isdecimal() else None


def find_layout(lines: Iterable[str]) -> Layout:
    above: list[str] = []
    headers: list[int] = []
    for line in lines:
        if "\0" in line:
            raise ValueError("it is not UTF-8 text; save it as that")
        if layout := _under_header(above, headers, line) if headers else _without_header(above, line):
            return layout
        if any(map(coordinate_places, _readings(line, " "))):
            headers.append(len(above))
        above.append(line)
        if len(above) > _MAX_PREAMBLE and not headers:
            break
    raise ValueError("no row is made of three or more numbers; if rows hold words too, add a header naming x, y and z")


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
    """The ways to cut a line into names, the likeliest first. A header may not be split as its rows are."""
    whole = re.sub(r"^ *[#/%]+", "", line.rstrip("\n"))
    for text in dict.fromkeys((whole, whole.rpartition(":")[2])):  # as in "columns: x y z"
        for mark in dict.fromkeys(separator + _SEPARATORS):
            yield split(_UNITS.sub("", text) if mark == " " else text, mark)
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
                elif all(_is_value(cells[place]) for place in places) and any(is_number(cells[p]) for p in places):
                    check_distinct(name.lower() if len(name) == 1 else name for name in names if name)
                    return _below(above, index, Layout(0, separator, names[:width], width, None))
    if numeric and unfit:
        raise ValueError(
            f"line {len(above) + 1} has {len(split(line, numeric))} values, but the header on line {unfit[0] + 1} "
            f"names {unfit[1]} columns; give each column one name"
        )
    return None


def _below(above: Sequence[str], header: int, layout: Layout) -> Layout:
    """The rows start under the header, after any line of units, any rule and any count."""
    start, promised = header + 1, None
    for index, line in enumerate(above[start:], start):
        cells = split(line, layout.separator)
        if (count := stated_count(cells)) is not None:
            start, promised = index + 1, count
        elif sum(bool(_UNIT_CELL.fullmatch(cell)) for cell in cells) >= min(3, max(len(cells), 1)):
            start = index + 1
        elif line.strip():
            break
    return layout._replace(start=start, promised=promised)


def _without_header(above: Sequence[str], line: str) -> Layout | None:
    separator = _numeric_separator(line)
    if separator is None:
        return None
    cells = split(line, separator)
    filled = sum(map(bool, cells))
    start, promised = len(above), None
    for index in reversed(range(len(above))):  # rows without a number are rows too
        earlier = split(above[index], separator)
        if len(earlier) >= 3 and all(map(is_missing, earlier)):
            start = index
        elif any(earlier) and earlier[0].startswith(MARKERS):
            start = start if is_comment(earlier, len(cells), range(3)) else index
        elif any(earlier):
            break
    for number, title in enumerate(above, 1):
        earlier = split(title, separator)
        if number <= start and stated_count(earlier) is not None:
            promised = stated_count(earlier)
        elif (number <= start or is_comment(earlier or [""], len(cells), range(3))) and not _is_title(
            title, separator, filled
        ):
            raise ValueError(
                f"line {number}, {title.strip()[:80]!r}, is neither a row of numbers nor a header that names "
                "x, y and z; mend or remove it"
            )
    return Layout(start, separator, [], len(cells), promised)


def _is_title(line: str, separator: str, width: int) -> bool:
    """Whether a line can be neither a header that we do not understand, nor a damaged row."""
    text, comment = line.lower(), line.lstrip().startswith(MARKERS)
    if sum(bool(_AXIS_WORD.fullmatch(word)) for word in re.findall(r"[^\W\d_]+(?![\w]*\s*[:=]\s*-?\d)", text)) >= 2:
        return False
    cells = [cell for cell in split(line, separator) if cell]
    if not comment:
        numbers = sum(map(is_number, cells))
        if (numbers >= 2 and 2 * numbers >= len(cells)) or (separator != " " and len(cells) == width):
            return False
    counts = [sum(map(bool, names)) for names in _readings(line, separator)]
    needed = 2 if width in counts and not comment else 1  # one such word could be a column's name
    return len(_PROSE.findall(text)) >= needed or not any(count >= 3 and abs(count - width) <= 1 for count in counts)
