"""What a column's name means: which columns are the coordinates, and what we call the others."""

import itertools
import re
from collections.abc import Collection, Sequence

XYZ = ("x", "y", "z")
LENGTH_UNIT = r"(?:[mckuµ]?m|(?:us[ -]?)?(?:ft|feet)(?:us)?|inch(?:es)?|(?:milli|centi)?met(?:er|re)s?)"
# Only a unit may follow a name without changing its meaning: `X (m)` is x, but `X (sd)` is not.
_UNIT_SUFFIX = re.compile(
    rf"[ _/,]+(?:in )?{LENGTH_UNIT}$|\s*[\[(](?:in|(?:in )?{LENGTH_UNIT})[\])]$"
    r"|(?<=\w{2})\s*[\[(](?:[mnuµ]?s|db|%|raw|\d+(?:-|\.\.)\d+)[\])]$"
)
_COLOURS = {"r": "red", "g": "green", "b": "blue"}
_FEATURE_SYNONYMS = {  # these are plain enough to mean a field in a list of features too
    "easting": "x",
    "northing": "y",
    "elevation": "z",
    **dict.fromkeys(("i", "reflectance", "remission"), "intensity"),
    **_COLOURS,
}
_SYNONYMS = {
    **dict.fromkeys(("east", "e", "points:0", "points_0"), "x"),
    **dict.fromkeys(("north", "n", "points:1", "points_1"), "y"),
    **dict.fromkeys(("elev", "height", "altitude", "alt", "up", "h", "points:2", "points_2"), "z"),
    **_FEATURE_SYNONYMS,
}
_USUAL = {4: ["intensity"], 5: ["intensity", "ring"], 6: ["red", "green", "blue"]}  # in the data sets of each width


def plain_name(name: str) -> str:
    """A name without its case, prefix and unit: `//X` and `x (m)` are `x`, and `scalar_Intensity` is `intensity`."""
    return _UNIT_SUFFIX.sub("", name.strip().lstrip("/#% ").lower().removeprefix("scalar_"))


def _candidates(names: Sequence[str], field: str) -> list[int]:
    """The indices of the columns that best match `field`.

    An exact name wins, then one that differs in case or unit, then a synonym, then a one-letter synonym.
    """
    plain = [plain_name(name) for name in names]
    synonyms = dict(_SYNONYMS)
    if "j" in plain:  # i, j and k are a direction
        del synonyms["i"]
    if not _COLOURS.keys() <= set(plain):  # r alone may be a range, a ring or a reflectance
        synonyms = {name: meaning for name, meaning in synonyms.items() if name not in _COLOURS}
    words = [synonyms.get(name) if len(name) > 1 else None for name in plain]
    for spelt in (names, plain, words, [synonyms.get(name) for name in plain]):
        if places := [place for place, name in enumerate(spelt) if name == field]:
            return places
    return []


def coordinate_places(names: Sequence[str]) -> list[int]:
    """The indices of x, y and z among column names, or an empty list unless all are there. A tie goes to the first."""
    found = [_candidates(names, axis) for axis in XYZ]
    return [places[0] for places in found] if all(found) else []


def field_places(names: Sequence[str]) -> dict[str, int]:
    """Each column's index, by its normalised name. x, y and z come first, and the others keep their order."""
    if not coordinate_places(names):
        raise ValueError(f"it needs numeric fields named x, y and z, but has {', '.join(names) or 'none'}")
    claimed = {}
    for field in (*XYZ, "intensity", *_COLOURS.values()):
        places = _candidates(names, field)
        if len(places) == 1:
            claimed[places[0]] = field
        elif field in XYZ:
            rivals = " and ".join(names[place] for place in places)
            raise ValueError(f"{rivals} could each be {field}; rename one, or name a text file's columns with --fields")
    fields = {field: place for place, field in claimed.items() if field in XYZ}
    for place, name in enumerate(names):
        if place not in claimed:
            taken = {"", *fields, *claimed.values()}
            numbered = (f"column{number}" for number in itertools.count(place + 1))
            spellings = itertools.chain((plain_name(name), name), numbered)
            fields[next(spelt for spelt in spellings if spelt not in taken)] = place
        elif claimed[place] not in XYZ:
            fields[claimed[place]] = place
    return fields


def find_field(fields: Sequence[str], name: str) -> int | None:
    """The index of the field that a user means by `name`, allowing for case, units and synonyms."""
    plain = plain_name(name)
    spellings = name, plain, _FEATURE_SYNONYMS.get(plain)
    return next((fields.index(spelt) for spelt in spellings if spelt in fields), None)


def kept_places(names: Sequence[str], numeric: Collection[int]) -> list[int]:
    """The indices of the columns that become fields, given those of the `numeric` ones.

    A label is left out only where that moves no feature: before the last coordinate, or after the last number.
    """
    start = max(coordinate_places(names), default=len(names))
    end = max(numeric, default=0)
    return [place for place in range(len(names)) if place in numeric or start < place < end]


def default_fields(columns: int, given: Sequence[str] | None = None) -> list[str]:
    """Names for columns that have none: those `given` for the first ones, or else the usual ones."""
    names = list(given or [*XYZ, *_USUAL.get(columns, [])])
    if len(names) > columns:
        raise ValueError(f"--fields (fields=) names {len(names)} columns, but a row has {columns}")
    return names + [f"column{number}" for number in range(len(names) + 1, columns + 1)]
