"""What PLY and PCD share: a header of words, then a stated number of records, as text or as bytes."""

import itertools
import mmap
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from oddconv.base.checks import Array
from oddconv.io.numbers import DecimalMark, is_number, respell, respell_nan

_HALF_A_MILLIMETRE = 5e-4


def read_header(path: Path, last: str) -> tuple[list[list[str]], int]:
    """Read a text header, through the line that starts with `last`.

    Returns the words of each line, the first in lower case, and the byte offset of the body.
    """
    lines = []
    offset = 0
    with path.open(encoding="latin-1", newline="") as stream:  # a character for each byte
        for line in stream:
            offset += len(line)
            if words := line.encode("latin-1").decode("utf-8-sig", "replace").split():
                lines.append([words[0].lower(), *words[1:]])
                if words[0].lower() == last.lower():
                    return lines, offset
    raise ValueError(f"its header has no {last} line; it is cut short, or of another format")


def whole_number(word: str, what: str) -> int:
    if not word.isdecimal():
        raise ValueError(f"its header has {word!r} for {what}, which is no count")
    return int(word)


def decimal_mark(path: Path, offset: int, given: str | None) -> str | None:
    """The decimal mark of a text body, `given` or else detected. None if its numbers need no respelling."""
    with path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if given != "," and content.find(b",", offset) < 0:
            return None
        first = content[:offset].count(b"\n") + 1
    if given:
        return given
    mark = DecimalMark()
    with _body(path, offset) as lines:
        for number, line in enumerate(lines, first):
            for cell in filter(is_number, line.split()):
                mark.see(cell, number)
    return mark.decide()


def _body(path: Path, offset: int) -> TextIO:
    stream = path.open(encoding="latin-1")
    stream.seek(offset)
    return stream


def text_lines(path: Path, offset: int, decimal: str | None) -> Iterator[str]:
    """Yield the non-blank lines of a text body, with their numbers respelt so that NumPy can parse them."""
    with _body(path, offset) as lines:
        for line in lines:
            if line.strip(" \t\n\0"):
                plain = respell_nan(line) if "#" in line or "(" in line else line
                yield " ".join([respell(cell, decimal) for cell in plain.split()]) if decimal else plain


def text_table(
    lines: Iterable[str], count: int, converters: Mapping[int | str, Callable[[str], float]] | None = None
) -> Array:
    """Parse exactly `count` lines into a float64 table [count, columns]."""
    rows = iter(lines)
    first = next(rows, None)
    if first is None:
        check_count(0, count)
        return np.empty((0, 0))
    try:
        table = np.loadtxt(itertools.chain([first], rows), comments=None, converters=converters, ndmin=2, encoding=None)
    except ValueError as error:
        raise ValueError(f"its points are damaged or cut short: {str(error).partition('; use ')[0]}") from error
    check_count(len(table), count)
    return table


def as_declared(values: Array, dtype: np.dtype[Any]) -> Array:
    """Round a column parsed from text to its declared dtype's precision. It stays a float, so nothing wraps round.

    Survey coordinates are often declared as float32 but printed with more digits. If rounding would move any value by
    over half a millimetre, the column stays float64.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        declared = values.astype(np.result_type(np.float32, dtype), copy=False)
        return values if (np.abs(declared - values) > _HALF_A_MILLIMETRE).any() else declared


def binary_records(body: memoryview, layout: np.dtype[Any], count: int) -> Array:
    """The first `count` records. Whatever follows them is left alone."""
    check_count(min(count, len(body) // layout.itemsize), count)
    return np.frombuffer(body, layout, count)


def check_count(found: int, promised: int) -> None:
    if found != promised:
        raise ValueError(f"its header promises {promised:,} points, but it holds {found:,}")


def check_distinct(names: Iterable[str]) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise ValueError(f"the header has two columns named {name}; rename one")
        seen.add(name)
