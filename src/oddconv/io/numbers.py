"""Parsing numbers in text files: decimal commas, thousands separators, and the spellings of NaN and missing values."""

import math
import re

_NOT_FINITE = r"(?:[qs]?nan[qs]?(?:\(\w*\))?|1[.,]#(?:[qs]nan|ind|inf)\d*)"  # as C libraries print them
_NAN_WORD = re.compile(rf"[-+]?{_NOT_FINITE}", re.IGNORECASE)
_NUMBER = re.compile(
    rf"[-+]?(?:[.,]?\d[\d.,'\xa0\u2019\u202f]*(?:e[-+]?\d+)?|inf|infinity|{_NOT_FINITE})", re.IGNORECASE
)
_MISSING = re.compile(r"|n\.?a\.?|n/a|<na>|null|none|nil|missing|\\n|-+|[.?*\u2013\u2014]|#n/?[av]|#[a-z/0]+[!?]", re.I)
_GROUPED = {
    decimal: re.compile(rf"[-+]?[1-9]\d{{0,2}}(?:[{group}'\xa0\u2019\u202f]\d{{3}})+(?:[{decimal}]\d*)?")
    for decimal, group in (".,", ",.")
}
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def is_missing(cell: str) -> bool:
    return _MISSING.fullmatch(cell) is not None


def respell_nan(line: str) -> str:
    """Replace the C libraries' spellings of NaN and infinity, such as `1.#QNAN`, with "nan" and "inf"."""
    return _NAN_WORD.sub(lambda found: "inf" if "inf" in found[0].lower() else "nan", line)


def parse_number(cell: str, decimal: str) -> float:
    """Parse a cell whose decimal mark is `decimal`. A missing value is NaN."""
    try:
        if ("," if decimal == "." else ".") not in cell and "_" not in cell:
            return float(cell.replace(",", "."))
    except ValueError:
        pass
    if _GROUPED[decimal].fullmatch(cell):
        return float(respell(cell, decimal))
    if _NAN_WORD.fullmatch(cell) or is_missing(cell):
        return math.nan
    raise ValueError(f"which is no number with the decimal mark {decimal!r}")


def respell(cell: str, decimal: str) -> str:
    """A number with a decimal point, and its thousands ungrouped."""
    if _GROUPED[decimal].fullmatch(cell):
        cell = re.sub(rf"[^-\d{decimal}]", "", cell)
    return cell.replace(decimal, ".")


class DecimalMark:
    """Detects a file's decimal mark: `see` each number, then `decide`. It is a comma only if some number needs that."""

    def __init__(self) -> None:
        self._settled = ""  # by a number with both marks, or with one of them twice
        self._comma = False
        self._doubtful: dict[str, tuple[str, int]] = {}  # for each mark, a number in which it could be either

    def see(self, cell: str, line: int) -> None:
        if "," not in cell:
            if "." not in self._doubtful and _MAYBE_THOUSANDS.fullmatch(cell):
                self._doubtful["."] = cell, line
        elif "." in cell or cell.count(",") > 1:
            self._settled = self._settled or ("," if cell.rfind(",") > cell.rfind(".") >= 0 else ".")
        elif self._comma or not _MAYBE_THOUSANDS.fullmatch(cell):
            self._comma = True
        else:
            self._doubtful.setdefault(",", (cell, line))

    def decide(self) -> str:
        """The decimal mark. Raises ValueError if a number such as 1,234 is left ambiguous."""
        if self._settled:
            return self._settled
        decimal, other, name = (",", ".", "point") if self._comma else (".", ",", "comma")
        if other in self._doubtful:
            cell, line = self._doubtful[other]
            raise ValueError(
                f"in {cell!r} on line {line}, the {name} could mark decimals or thousands; "
                "give the decimal mark with --decimal , or --decimal . (decimal=)"
            )
        return decimal
