"""Reads the `.json` that Paddle 3 writes, its PIR form."""

import json
from typing import Any

from oddconv.models.importers.paddle.hints import refuse_unknown
from oddconv.models.importers.paddle.program import DTYPES, PaddleOp, PaddleProgram, VarType, by_column, check_nesting

NEWEST_VERSION = 4
COPY = "copy"  # our own op: each of its outputs takes the matching input, all at once

# The ops that overwrite an operand, and which. Their result is that operand's variable.
_IN_PLACE = {
    **dict.fromkeys(("1.array_write_", "1.increment_", "1.index_put_", "1.set_value_", "1.set_value_with_tensor_"), 0),
    "1.assign_out_": 1,
}
# The ops that no converter sees, and their attributes. An input's shape and dtype repeat those of its value.
_STRUCTURAL = {
    "1.data": ("shape", "dtype"),
    "1.feed": ("col",),
    "1.fetch": ("col",),
    **dict.fromkeys(("1.if", "1.while", "2.yield"), ()),
}
_NOT_FINITE = {"NaN": float("nan"), "INF": float("inf"), "-INF": float("-inf")}


def read_program(data: bytes) -> PaddleProgram:
    """Parse the content of a PIR `.json` file."""
    try:
        document = json.loads(data)
    except RecursionError as error:
        raise ValueError("its JSON is nested too deeply") from error
    except ValueError as error:
        raise ValueError(f"its JSON is truncated or damaged ({error})") from error
    header = document.get("base_code") if isinstance(document, dict) else None
    if not isinstance(header, dict) or header.get("magic") != "pir":
        raise ValueError('it is JSON, but has no "base_code" with the magic "pir"')
    if header.get("version") not in range(NEWEST_VERSION + 1):
        raise ValueError(f"its PIR version is {header.get('version')!r}, and we read up to {NEWEST_VERSION}")
    try:
        return _Reader(header["version"]).read(document["program"])
    except (AttributeError, LookupError, TypeError) as error:
        raise ValueError(f"a part is missing or of the wrong type ({type(error).__name__}: {error})") from error


class _Reader:
    """Turns PIR's JSON into a `PaddleProgram`.

    In that JSON, "#" is an op's or a type's kind, "I", "O" and "A" are an op's inputs, outputs and attributes, "%" is a
    value's id, "TT" its type, and "D" the data of a type or an attribute.
    """

    def __init__(self, version: int) -> None:
        self._program = PaddleProgram("PIR", (3, max(version - 1, 0)))  # 3.0 writes version 1
        self._variables: dict[int, str] = {}  # by value id
        self._fetches: list[tuple[Any, str, str]] = []

    def read(self, program: Any) -> PaddleProgram:
        self._program.ops, _ = self._block(program["regions"][0]["blocks"][0], depth=0)
        self._program.fetches = by_column(self._fetches)
        return self._program

    def _block(self, block: Any, depth: int) -> tuple[list[PaddleOp], list[str]]:
        """The block's ops, and the variables that it yields."""
        check_nesting(depth)
        ops: list[PaddleOp] = []
        yielded: list[str] = []
        for entry in block["ops"]:
            kind = _text(entry["#"])
            if kind == "p":
                self._program.parameters.append((_text(entry["A"][3]), self._define(entry["O"])))
                continue
            operands = [[self._use(item["%"])] if item["%"] else [] for item in entry["I"]]
            attrs = {_text(attr["N"]): _attribute(attr["AT"]) for attr in entry["A"]}
            if kind in _STRUCTURAL:
                refuse_unknown(attrs, _STRUCTURAL[kind], of=kind[2:])
            if kind in ("1.data", "1.feed"):
                self._program.feeds.append((_text(attrs["name"]), self._define(entry["O"][0])))
            elif kind == "1.fetch":
                self._fetches.append((attrs["col"], _text(attrs["name"]), operands[0][0]))
            elif kind == "2.yield":
                yielded = [operand[0] for operand in operands]
            elif kind == "1.while":
                ops += self._while(entry, [operand[0] for operand in operands], depth)
            elif kind == "1.if":
                ops.append(self._if(entry, operands[0], depth))
            else:
                results = [self._define(item) for item in entry["O"]]
                if kind in _IN_PLACE:
                    results[0] = self._variables[entry["O"][0]["%"]] = operands[_IN_PLACE[kind]][0]
                ops.append(PaddleOp(kind, _numbered(operands), _numbered([[name] for name in results]), attrs))
        return ops, yielded

    def _while(self, entry: Any, operands: list[str], depth: int) -> list[PaddleOp]:
        """A `while` op in the legacy form. A result and its block argument become one variable, copied to each pass."""
        block = entry["regions"][0]["blocks"][0]
        results = [self._define(item) for item in entry["O"]]
        self._variables.update(zip((argument["#"] for argument in block["args"]), results, strict=False))
        state = [f"{operands[0]} as condition {len(self._variables)}", *results]
        body, yielded = self._block(block, depth + 1)
        body.append(_copy(yielded, state))
        return [_copy(operands, state), PaddleOp("while", {"Condition": state[:1]}, {"Out": state}, blocks=[body])]

    def _if(self, entry: Any, condition: list[str], depth: int) -> PaddleOp:
        """An `if` op, as a `conditional_block` with two blocks that each end by copying to its results."""
        branches = [self._block(block, depth + 1) for region in entry["regions"] for block in region["blocks"]]
        results = [self._define(item) for item in entry["O"]]
        blocks = [[*ops, _copy(yielded, results)] for ops, yielded in branches]
        return PaddleOp("conditional_block", {"Cond": condition}, {"Out": results}, blocks=blocks)

    def _define(self, result: Any) -> str:
        name = self._variables[result["%"]] = f"%{result['%']:d}"
        self._program.types[name] = _var_type(result["TT"])
        return name

    def _use(self, value_id: int) -> str:
        if value_id not in self._variables:
            raise ValueError(f"value %{value_id} is used before any op makes it")
        return self._variables[value_id]


def _copy(sources: list[str], targets: list[str]) -> PaddleOp:
    return PaddleOp(COPY, {"X": sources}, {"Out": targets})


def _numbered(slots: list[list[str]]) -> dict[str, list[str]]:
    return {str(position): names for position, names in enumerate(slots)}


def _var_type(declared: Any) -> VarType:
    tag = declared["#"]
    parts = declared.get("D")
    if tag == "0.t_dtensor":
        if not all(type(size) is int and abs(size) < 2**63 for size in parts[1]):
            raise TypeError(f"dims {parts[1]!r:.80}")
        return VarType("dense", DTYPES.get(parts[0]["#"]), tuple(parts[1]))
    if tag == "1.t_dense_tensor_array":
        return VarType("array", DTYPES.get(parts[0]["#"]))
    return VarType("list", None, (len(parts),)) if tag == "0.t_vec" else VarType()


def _attribute(tagged: Any, nested: bool = False) -> Any:
    if "VD" in tagged:
        return _NOT_FINITE[tagged["VD"]]
    if tagged["#"] == "0.a_array" and not nested:
        return [_attribute(item, nested=True) for item in tagged["D"]]
    return tagged["D"][1] if tagged["#"] == "1.a_scalar" else tagged.get("D")


def _text(value: Any) -> str:
    return str.encode(value, errors="replace").decode()  # JSON can spell half a surrogate pair
