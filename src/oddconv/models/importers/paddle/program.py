"""The one form into which both of Paddle's file formats are read.

A program is a list of ops over named variables, which an op may overwrite. Legacy files are in that form
already. The PIR reader names each value after its id, and turns block arguments and results into copies.
"""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from onnx_ir import DataType

MAX_NESTING = 16  # blocks within blocks
MAX_RANK = 9  # Paddle's own limit

# Legacy code, PIR attribute value, PIR type tag.
_DTYPES = {
    DataType.BOOL: (0, "bool", "0.t_bool"),
    DataType.INT16: (1, "int16", "0.t_i16"),
    DataType.INT32: (2, "int32", "0.t_i32"),
    DataType.INT64: (3, "int64", "0.t_i64"),
    DataType.FLOAT16: (4, "float16", "0.t_f16"),
    DataType.FLOAT: (5, "float32", "0.t_f32"),
    DataType.DOUBLE: (6, "float64", "0.t_f64"),
    DataType.UINT8: (20, "uint8", "0.t_ui8"),
    DataType.INT8: (21, "int8", "0.t_i8"),
    DataType.BFLOAT16: (22, "bfloat16", "0.t_bf16"),
}
DTYPES = {spelling: dtype for dtype, spellings in _DTYPES.items() for spelling in spellings}

Dims = tuple[int, ...]  # -1 is unknown


@dataclass(frozen=True)
class VarType:
    """What a file declares about a variable. An array has its elements' dtype; a list's dims hold its length."""

    kind: Literal["dense", "array", "list", "other"] = "other"
    dtype: DataType | None = None
    dims: Dims = ()

    def __post_init__(self) -> None:
        if len(self.dims) > MAX_RANK:
            raise ValueError(f"a tensor declares {len(self.dims)} axes, and Paddle allows {MAX_RANK}")


@dataclass
class PaddleOp:
    """One op of a Paddle program. `inputs` and `outputs` map its slots to variable names.

    A PIR type keeps its dialect's prefix, and its slots are "0", "1" and so on.
    """

    type: str
    inputs: dict[str, list[str]]
    outputs: dict[str, list[str]]
    attrs: dict[str, Any] = field(default_factory=dict)
    blocks: list[list["PaddleOp"]] = field(default_factory=list)


@dataclass
class PaddleProgram:
    """A Paddle model's ops and variables, without its weights.

    `fetches` pairs each output's public name with its variable, and `feeds` does so for the inputs.
    """

    format: Literal["legacy", "PIR"]
    release: tuple[int, int]  # of the Paddle that wrote the file, since the rules of some ops have changed
    ops: list[PaddleOp] = field(default_factory=list)
    types: dict[str, VarType] = field(default_factory=dict)
    feeds: list[tuple[str, str]] = field(default_factory=list)
    fetches: list[tuple[str, str]] = field(default_factory=list)
    parameters: list[tuple[str, str]] = field(default_factory=list)  # likewise

    @functools.cached_property
    def read_variables(self) -> set[str]:
        """The variables that some op reads, or that are fetched."""
        read = {name for op in walk(self.ops) for names in op.inputs.values() for name in names}
        return read | {variable for _, variable in self.fetches}


def walk(ops: Iterable[PaddleOp]) -> Iterator[PaddleOp]:
    """Every op, those in nested blocks included."""
    for op in ops:
        yield op
        for block in op.blocks:
            yield from walk(block)


def check_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise ValueError(f"its blocks are nested more than {MAX_NESTING} deep")


def by_column(columns: list[tuple[Any, str, str]]) -> list[tuple[str, str]]:
    """Order (col, public name, variable) by `col`."""
    for col, name, _ in columns:
        if not isinstance(col, int):
            raise ValueError(f"the position of {name!r} among the inputs or outputs is {col!r}, not an integer")
    return [(name, variable) for _, name, variable in sorted(columns, key=lambda column: column[0])]
