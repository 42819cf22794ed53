"""The planner against Python's own arithmetic, and each kind of step."""

import operator
import random

import numpy as np
import pytest

from oddconv.base import sizes
from oddconv.base.sizes import LARGEST, Variable, assuming, choose, equal, least, most, volume
from oddconv.dispatch.options import Team
from oddconv.kernels.cpu.runtime.executor import Executor
from oddconv.kernels.cpu.runtime.plan import Plan, Write

ALONE = Team(1, False, None)
BINARY = [
    *(getattr(operator, name) for name in ("add", "sub", "mul", "and_", "or_", "lt", "le", "gt", "ge")),
    lambda a, b: a // (abs_of(b) + 1),
    lambda a, b: a % -(abs_of(b) + 1),
    lambda a, b: a << (b & 3),
    lambda a, b: a >> (b & 3),
    lambda a, b: -a + b.bit_length(),
    lambda a, b: choose(a & 1, b, a),
    lambda a, b: volume((abs_of(a), abs_of(b))),
    least,
    most,
    equal,
]


def abs_of(size):
    return most(size, -size)


def reporting(plan, values):
    out = plan.output("out", (len(values),), "int64")
    plan.steps += [Write(out.start + 8 * i, value) for i, value in enumerate(values)]
    return Executor(plan)


def formulas(seed, a, b):
    rng = random.Random(seed)
    values = [a, b, 0, 1, -3, 7]
    for _ in range(40):
        values.append(least(most(rng.choice(BINARY)(rng.choice(values), rng.choice(values)), -(10**6)), 10**6))
    return values


@pytest.mark.parametrize("seed", range(20))
def test_formulas_give_what_python_does(seed):
    plan = Plan()
    run = reporting(plan, formulas(seed, plan.argument("a"), plan.argument("b")))
    for a, b in [(0, 0), (5, -2), (-17, 4), (1000, 999)]:
        assert run(ALONE, a=a, b=b)["out"].tolist() == formulas(seed, a, b)


@pytest.mark.parametrize("formula", [operator.add, operator.mul, operator.lshift, lambda a, b: a // (b - a)])
def test_an_overflow_or_a_division_by_zero_is_an_error(formula):
    plan = Plan()
    run = reporting(plan, [formula(plan.argument("a"), plan.argument("b"))])
    with pytest.raises(ValueError, match="too large"):
        run(ALONE, a=2**62, b=2**62)


def test_a_volume_stops_at_the_largest_integer():
    plan = Plan()
    run = reporting(plan, [volume([plan.argument("a")] * 3)])
    assert [run(ALONE, a=a)["out"].item() for a in (5, 2**30)] == [125, LARGEST]


def test_a_skipped_branch_leaves_no_stale_formula():
    plan = Plan()
    n = plan.argument("n")
    carried = Variable("carried")
    plan.require(carried + 1 < 5, "never")
    with plan.when(n > 2):
        plan.let(carried, n * n)
        plan.require(n * n < 50, "{} squared is {}", n, n * n)
    run = reporting(plan, [n * n, carried + 1])
    assert run(ALONE, n=2)["out"].tolist() == [4, 1]
    assert run(ALONE, n=3)["out"].tolist() == [9, 10]
    with pytest.raises(ValueError, match=r"^8 squared is 64$"):
        run(ALONE, n=8)


def test_an_output_may_have_a_size_that_was_read():
    plan = Plan()
    n = plan.argument("n")
    plan.temporary((n,), "float32")
    plan.output("out", (plan.read(plan.integers([1, n // 1000]), 1), plan.read(plan.constant(np.int32([3])))), "int32")
    run = Executor(plan)
    assert [run(ALONE, n=n)["out"].shape for n in (0, 2000, 10**6)] == [(0, 3), (2, 3), (1000, 3)]
    with pytest.raises(ValueError, match="too large"):
        run(ALONE, n=-1)


def test_a_size_answers_no_question_unless_the_answer_is_noted():
    rows = Variable("rows")
    with pytest.raises(TypeError, match="known only when the kernel runs"):
        min(rows, 3)
    with assuming() as faults:
        assert not rows < 1
    assert faults == [rows < 1]


def test_products_are_equal_in_any_order():
    a, b = Variable("a"), Variable("b")
    assert isinstance(a * b, sizes.Formula)
    assert 2 * (a * b) * 3 == (b * 6) * a != a * a * 6


@pytest.mark.parametrize(("outer", "inner"), [(0, 3), (3, 0), (1, 1), (4, 5)])
def test_loops_nest_and_see_their_counters(outer, inner):
    plan = Plan()
    total = Variable("total")
    with plan.repeat(plan.argument("outer")) as i, plan.repeat(plan.argument("inner") + i) as j:
        plan.let(total, total + 10 * i + j)
    found = reporting(plan, [total])(ALONE, outer=outer, inner=inner)["out"]
    assert found == [sum(10 * i + j for i in range(outer) for j in range(inner + i))]
