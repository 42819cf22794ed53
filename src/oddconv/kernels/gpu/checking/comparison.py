"""A Triton kernel's result beside the fallback's.

The fallback runs on copies in the host's memory, in float64, so that neither the card nor a setting for TF32 or
autocast can spoil both sides.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from oddconv.dispatch.binding import Call, Operands, run_once
from oddconv.dispatch.kernel import Kernel
from oddconv.kernels.gpu.precision import dense_allows_tf32, sparse_allows_tf32
from oddconv.ops.indices import Indices, bare
from oddconv.ops.operator import changed
from oddconv.ops.table import Rulebook

# Of a result's largest value: four roundings in the half types and TF32, and in float32 enough for long sums.
_TOLERANCES = {"float16": 2**-8, "bfloat16": 2**-5, "tf32": 2**-8, "float32": 1e-4}
_FEW_VALUES = 16


class Comparison(NamedTuple):
    difference: str | None  # None if the two agree
    conclusive: bool  # False if the operands could have hidden a fault: the result is constant, or not finite


def compare(result: object, fallback: Kernel, call: Call, operands: Operands, drawn: bool) -> Comparison:
    """Hold the `result` of a call against the fallback's. `drawn` says that all operands are of about unit size."""
    problem = call.problem
    wide = changed(problem, dtype="float64") if problem.dtype in _TOLERANCES else problem
    arguments: dict[str, object] = {name: _on_host(x) for name, x in operands.items()}
    if call.wrt is not None:
        arguments["wrt"] = call.wrt
    operands_are_finite = all(map(_is_finite, arguments.values()))
    actual = call.operator.by_name(result)
    conclusive = True
    answers = call.operator.by_name(run_once(fallback, wide, arguments))
    for name in answers if call.wrt is None else sorted(call.wrt):
        answer = answers[name]
        label = name if call.wrt is None else f"the gradient of {name}"
        if isinstance(answer, Rulebook) and actual[name].structure != answer.structure:
            return Comparison(f"{label} has {actual[name].structure} for {answer.structure}", True)
        mine = bare(actual[name]).cpu()
        expected = bare(answer)
        if mine.shape != expected.shape:
            return Comparison(f"{label} has shape {tuple(mine.shape)} for {tuple(expected.shape)}", True)
        if expected.numel() == 0:
            continue
        allowed = 0.0
        if expected.is_floating_point():
            largest = float(expected.abs().max())
            if not largest < torch.finfo(mine.dtype).max / 2 or not operands_are_finite:
                conclusive = False
                continue
            if expected.numel() < _FEW_VALUES:  # all of so few sums may happen to cancel
                if not drawn:
                    continue
                largest = max(largest, math.sqrt(problem.work / expected.numel()))
            allowed = _tolerance(problem.dtype) * max(largest, torch.finfo(mine.dtype).tiny)
        error = float((mine.double() - expected.double()).abs().max())
        if not error <= allowed:
            return Comparison(f"{label} is off by {error:.3g}, where rounding explains {allowed:.3g}", True)
        conclusive &= drawn or len(expected.unique()) >= _FEW_VALUES
    return Comparison(None, conclusive)


def _tolerance(dtype: str) -> float:
    may_use_tf32 = dtype == "float32" and (dense_allows_tf32() or sparse_allows_tf32())
    return _TOLERANCES["tf32" if may_use_tf32 else dtype]


def _on_host(operand: Tensor | Indices) -> Tensor | Indices:
    """Index arrays get a new holder, so that nothing that a Triton kernel derived from them is used."""
    if isinstance(operand, Indices):
        holder = Rulebook if isinstance(operand, Rulebook) else Indices
        return holder(operand.array.cpu())
    copy = operand.detach().cpu()
    return copy.double() if copy.is_floating_point() else copy


def _is_finite(operand: object) -> bool:
    return not isinstance(operand, Tensor) or bool(operand.isfinite().all())
