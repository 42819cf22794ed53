"""The check of a call that has launched variants with no verdict."""

from collections.abc import Callable

import torch

from oddconv.dispatch.binding import Call, Operands, Run, Unbound
from oddconv.dispatch.kernel import Kernel
from oddconv.kernels.gpu.checking import variants
from oddconv.kernels.gpu.checking.comparison import compare
from oddconv.kernels.gpu.checking.samples import small_calls
from oddconv.kernels.gpu.checking.variants import NotCompiled, Variant
from oddconv.kernels.gpu.device import is_capturing
from oddconv.kernels.gpu.failures import WrongResult
from oddconv.ops.indices import Indices, bare
from oddconv.ops.operator import changed
from oddconv.ops.table import BUILDER_FACTS
from oddconv.version import __version__


def checked(result: object, call: Call, operands: Operands, reshape: Callable[[Call], Run], fallback: Kernel) -> object:
    """The `result` that Triton's kernels gave for `operands`, once they are found right. Raises `WrongResult` if not.

    `reshape` makes the kernels' function for another call. During graph capture nothing can be read from the device, so
    the result is then the fallback's and the check waits for a later call.
    """
    unchecked = variants.take_unchecked()
    names = [operand.name for operand in call.operator.operands]
    given = {name: operands[name] for name in names if operands.get(name) is not None}
    # One function serves any number of rows, so `call` has the counts of the first call that it served.
    counts = call.operator.row_counts({name: bare(x).shape for name, x in given.items()})
    call = call._replace(problem=changed(call.problem, **counts))
    try:
        if is_capturing(call.frame.target.device):
            forget_derived(operands)
            return call.frame.guarded(Unbound(fallback, call))(operands)
        difference = variants.blamed(unchecked) or _difference(unchecked, result, call, given, reshape, fallback)
        if difference is not None:
            variants.blame(unchecked, difference)
            raise _wrong_result(unchecked, difference, call)
    except BaseException:
        forget_derived(operands)
        raise
    return result


def forget_derived(operands: Operands) -> None:
    """Drop the tables that unchecked kernels may have left with the index arrays for later layers.

    They are made again on demand. What a rulebook's builder said of it stays: that call had a check of its own.
    """
    for operand in operands.values():
        if isinstance(operand, Indices):
            for name in operand.known.keys() - BUILDER_FACTS:
                del operand.known[name]


def _difference(
    unchecked: dict[str, Variant],
    result: object,
    call: Call,
    operands: Operands,
    reshape: Callable[[Call], Run],
    fallback: Kernel,
) -> str | None:
    """How the kernels differ from the fallback, if they do. Those that are found right are trusted from then on."""
    passed: set[str] = set()
    for sample in small_calls(call.problem, operands):
        small = Call.of(call.operator, sample.problem, sample.operands, call.wrt, call.frame)
        try:
            with variants.sampling() as launched:
                sampled = reshape(small)(sample.operands)
        except NotCompiled:
            continue
        except ValueError as error:  # the sample is valid, so a kernel has misread it
            return f"a sample was refused: {error}"
        comparison = compare(sampled, fallback, small, sample.operands, drawn=True)
        if comparison.difference is not None:
            return comparison.difference
        if comparison.conclusive:
            passed.update(launched)
    variants.trust(passed)
    if passed >= unchecked.keys():
        return None
    # A variant may follow from what earlier layers found out about their sites. Only the call itself reaches that.
    comparison = compare(result, fallback, call, operands, drawn=False)
    if comparison.difference is None and comparison.conclusive:
        variants.trust(unchecked)
    return comparison.difference


def _wrong_result(unchecked: dict[str, Variant], difference: str, call: Call) -> WrongResult:
    import triton

    runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    report = [
        f"oddconv {__version__}, Triton {triton.__version__}, PyTorch {torch.__version__}, {runtime}",
        f"{call.operator.name}: {call.problem.spec}",
        *(f"{variant.kernel}({variant.arguments})" for variant in unchecked.values()),
    ]
    kernels = sorted({variant.kernel for variant in unchecked.values()})
    card = next(iter(unchecked.values())).card
    return WrongResult(kernels, card, difference, report)
