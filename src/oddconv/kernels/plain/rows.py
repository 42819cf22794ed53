"""Running the kernel behind a row of the signature table."""

from typing import Any

from oddconv.dispatch.binding import run_once
from oddconv.dispatch.explain import report
from oddconv.dispatch.registry import Key, choose
from oddconv.ops.operator import Problem
from oddconv.ops.signatures import Signature


def run_row(row: Signature, problem: Problem, /, **operands: object) -> Any:
    choice = choose(Key(row.kernel, "cpu", row.layout), problem)
    report(choice)
    return run_once(choice.kernel, problem, operands)
