"""What an operator's definition says about a call."""

import pytest

from oddconv.base.drawing import Draw
from oddconv.kernels.cases import Case
from oddconv.ops.operator import definitions

COUNTING = {name: op for name, op in definitions().items() if any(operand.rows for operand in op.operands)}


@pytest.mark.parametrize("name", sorted(COUNTING))
def test_row_counts_are_those_of_the_validated_problem(name):
    operator = COUNTING[name]
    draw = Draw(seed=0)
    for _ in range(12):
        case = Case.of(operator, operator.sample(draw), draw)
        counts = operator.row_counts({name: x.shape for name, x in case.operands.items() if x is not None})
        fields = {operand.rows for operand in operator.operands if operand.rows}
        assert {field: counts.get(field, 0) for field in fields} == {f: getattr(case.problem, f) for f in fields}
