"""What the backward kernels of sparse convolution share: a step for each gradient that is wanted.

grad [out_rows, M] -> a dict of gradients: features [rows, C], weight [taps, C / groups, M] and bias [M].
"""

from abc import abstractmethod
from collections.abc import Callable
from typing import TypeAlias

from oddconv.base.checks import Array
from oddconv.dispatch.binding import Bound, Call, Operands, Run
from oddconv.kernels.cpu.compiler.native import Variant
from oddconv.kernels.cpu.rulebook.pairs import NO_PAIRS, by_input, entries
from oddconv.kernels.cpu.runtime.program import Program
from oddconv.kernels.cpu.simd.packing import COPY_WORK
from oddconv.kernels.cpu.simd.sums import sum_channels
from oddconv.ops.rulebook import check_row_count
from oddconv.ops.sparse_conv import SparseConvProblem

Step: TypeAlias = Callable[[Operands, int], dict[str, Array]]  # from the operands and the features' row count


def reversed_table(call: Call[SparseConvProblem], operands: Operands, rows: int) -> dict[str, int | Array | None]:
    """What a program needs to follow the table backwards: mirrored if it is symmetric, and otherwise as pairs."""
    table = operands["table"]
    out_rows = operands["grad"].shape[0]
    mirrored = table.structure.symmetric and rows == out_rows
    pairs = NO_PAIRS if mirrored else by_input(table, rows, call)
    return {
        **pairs._asdict(),
        "mirrored": int(mirrored),
        "table": entries(table, call.frame),
        "rows": rows,
        "out_rows": out_rows,
    }


class Gradients(Bound[SparseConvProblem]):
    _v: Variant

    @abstractmethod
    def _features_grad(self, call: Call[SparseConvProblem]) -> Step: ...

    @abstractmethod
    def _weight_grad(self, call: Call[SparseConvProblem]) -> Step: ...

    def _bias_grad(self, call: Call[SparseConvProblem]) -> Step:
        program = Program(call, self._v)
        row_work = call.problem.out_channels * COPY_WORK
        grad = program.operand("grad", 2, unit_step=True, halves=True)
        sum_channels(program, grad, rows=program.late("rows"), work=program.late("work"))
        return lambda operands, _: program(operands, rows=(rows := operands["grad"].shape[0]), work=rows * row_work)

    def reshape(self, call: Call[SparseConvProblem]) -> Run:
        makers = {"features": self._features_grad, "weight": self._weight_grad, "bias": self._bias_grad}
        steps = [make(call) for name, make in makers.items() if name in call.wanted]

        def run(operands: Operands) -> dict[str, Array]:
            rows = check_row_count(operands["features"].shape[0])
            return {name: grad for step in steps for name, grad in step(operands, rows).items()}

        return run
