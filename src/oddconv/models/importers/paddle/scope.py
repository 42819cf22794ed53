"""The variables of a block, while its ops are being converted."""

from collections import ChainMap
from collections.abc import Callable
from typing import TypeAlias

import onnx_ir as ir

from oddconv.models.importers.paddle.program import PaddleOp, PaddleProgram, VarType
from oddconv.models.importers.paddle.ranks import OpenRank
from oddconv.models.importers.paddle.values import Item, TypedBuilder, declare

Convert: TypeAlias = Callable[["BlockScope", list[PaddleOp]], None]


class BlockScope:
    """The variables of one block. What a nested block writes stays in its own scope."""

    def __init__(
        self, program: PaddleProgram, b: TypedBuilder, convert: Convert, outer: "BlockScope | None" = None
    ) -> None:
        self.program = program
        self.b = b
        self._convert = convert
        # An error stands for a variable that cannot be read.
        self.variables: ChainMap[str, Item | ValueError] = outer.variables.new_child() if outer else ChainMap()
        self.problems: list[str] = outer.problems if outer else []
        self.open_ranks: list[OpenRank] = outer.open_ranks if outer else []

    def nested(self, b: TypedBuilder) -> "BlockScope":
        return BlockScope(self.program, b, self._convert, self)

    def declared(self, name: str) -> VarType:
        return self.program.types.get(name, VarType())

    def has(self, name: str) -> bool:
        """Whether a variable exists. A legacy tensor array does, empty, before anything is written to it."""
        return name in self.variables or (self.program.format == "legacy" and self.declared(name).kind == "array")

    def read(self, name: str) -> Item:
        if name not in self.variables and self.has(name) and (dtype := self.declared(name).dtype) is not None:
            return self.b.empty_array(dtype)
        item = self.variables.get(name, ValueError(f"variable {name!r} is read before anything writes it"))
        if isinstance(item, ValueError):
            raise item
        return item

    def write(self, name: str, item: Item) -> None:
        if isinstance(item, ir.Value) and self.declared(name).kind == "dense":
            declare(item, self.declared(name).dims)
        self.variables[name] = item

    def run(self, ops: list[PaddleOp]) -> None:
        self._convert(self, ops)
