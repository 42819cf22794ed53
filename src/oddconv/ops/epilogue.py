"""The epilogue: the bias, batch norm, residual and ReLU that a convolution may apply before it stores its sums.

    out = relu((sums + bias - mean) / sqrt(variance + eps) * scale + shift + residual)

Any of them may be left out. All but the residual have a value for each channel, so they amount to one scale and
one shift. A batch norm's statistics come as they are, since they can be written to between any two calls.
"""

from typing import Any, Protocol

from oddconv.base.checks import Array, Attribute, Shape
from oddconv.base.drawing import Draw
from oddconv.ops.operator import Operand, Problem, Role

BIAS = Operand("bias", Role.ADDEND, optional=True)
NORM = ("mean", "variance", "scale", "shift")


class FusedProblem(Problem, Protocol):
    """The problem of an operator that has an epilogue."""

    @property
    def out_shape(self) -> Shape: ...

    @property
    def relu(self) -> bool: ...

    @property
    def eps(self) -> float: ...


def fused(rows: str | None = None) -> tuple[Operand, ...]:
    """The epilogue's operands besides the bias. `rows` names the output's row count, if it has one."""
    norm = (Operand(name, Role.FUSED, optional=True) for name in NORM)
    return (*norm, Operand("residual", Role.FUSED, optional=True, rows=rows))


def finish(
    out: Any,
    relu: bool,
    eps: float,
    bias: Any = None,
    mean: Any = None,
    variance: Any = None,
    scale: Any = None,
    shift: Any = None,
    residual: Any = None,
) -> Any:
    """Apply the epilogue to an array or tensor whose channels are axis 1."""
    by_channel = (-1, *(1,) * (out.ndim - 2))
    if bias is not None:
        out = out + bias.reshape(by_channel)
    if mean is not None:
        out = out - mean.reshape(by_channel)
    if variance is not None:
        out = out / (variance.reshape(by_channel) + eps) ** 0.5
    if scale is not None:
        out = out * scale.reshape(by_channel)
    if shift is not None:
        out = out + shift.reshape(by_channel)
    if residual is not None:
        out = out + residual
    return out.clip(min=0) if relu else out


def sample_epilogue(draw: Draw, out_shape: Shape) -> tuple[dict[str, Array | None], dict[str, Attribute]]:
    """A random epilogue for a test, as its operands and its attributes."""
    channels = out_shape[1]
    operands = {"bias": draw.maybe(draw.floats(channels)), "residual": draw.maybe(draw.floats(*out_shape))}
    if draw.pick(False, False, True):
        operands |= {name: draw.maybe(draw.floats(channels)) for name in ("mean", "scale", "shift")}
        operands["variance"] = draw.maybe(draw.rng.uniform(0.5, 2, channels).astype(draw.dtype))
    return operands, {"relu": draw.pick(False, False, True), "eps": 0.125}
