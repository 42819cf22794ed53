"""What the operators become under `torch.onnx.export`. docs/onnx-nodes.md defines the `oddconv` nodes."""

import traceback
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from oddconv.base.checks import Shape, integers
from oddconv.base.window import Window
from oddconv.models import schema
from oddconv.ops.aggregate import AggregateProblem
from oddconv.ops.deform import DeformProblem
from oddconv.ops.transposed import TransposedProblem

_is_exporting = getattr(torch.compiler, "is_exporting", lambda: False)
_CAN_EXPORT = tuple(map(int, torch.__version__.split(".")[:2])) >= (2, 8)  # the first with torch.onnx.ops


def by_old_exporter() -> bool:
    """Whether `torch.onnx.export` with `dynamo=False` is tracing the caller."""
    return not torch.compiler.is_compiling() and torch.jit.is_tracing() and torch.onnx.is_in_onnx_export()  # type: ignore[attr-defined, no-untyped-call]


def active() -> bool:
    """Whether `torch.onnx.export` is tracing the caller."""
    if _is_exporting():
        return _CAN_EXPORT and torch.onnx.is_in_onnx_export()
    if by_old_exporter():
        check_version()
        raise ValueError(
            "oddconv does not serve the old ONNX exporter, which is dynamo=False and PyTorch 2.8's default; "
            "pass dynamo=True"
        )
    return False


def check_version() -> None:
    """Refuse the exporters of an older PyTorch. Some set no flag, so only the stack shows them."""
    if _CAN_EXPORT:
        return
    if any(frame.f_globals.get("__name__", "").startswith("torch.onnx.") for frame, _ in traceback.walk_stack(None)):
        raise ValueError(f"exporting oddconv's layers to ONNX needs PyTorch 2.8 or later, not {torch.__version__}")


def node(
    definition: schema.Definition[schema.Attributes],
    inputs: Sequence[Tensor | None],
    dtype: torch.dtype,
    shape: Sequence[int],
    **attrs: Any,
) -> Tensor:
    """An `oddconv` node with one output."""
    return torch.onnx.ops.symbolic(definition.symbol, inputs, attrs, dtype=dtype, shape=shape, version=definition.since)


def several(
    definition: schema.Definition[schema.Attributes],
    inputs: Sequence[Tensor | None],
    outputs: Sequence[tuple[torch.dtype, Sequence[int]]],
    **attrs: Any,
) -> Sequence[Tensor]:
    """An `oddconv` node with several outputs, each given as its dtype and shape."""
    dtypes = [dtype for dtype, _ in outputs]
    shapes = [shape for _, shape in outputs]
    return torch.onnx.ops.symbolic_multi_out(
        definition.symbol, inputs, attrs, dtypes=dtypes, shapes=shapes, version=definition.since
    )


def sizes(name: str, given: int | Sequence[int]) -> Shape:
    """Like `integers`, but a free size stays free."""
    listed: Sequence[Any] = given if isinstance(given, list | tuple) else [given]
    if not any(isinstance(item, torch.SymInt) for item in listed):
        return integers(name, given)
    integers(name, [item for item in listed if not isinstance(item, torch.SymInt)])  # which checks the others
    return tuple(listed)


def size_tensor(values: Sequence[int]) -> Tensor:
    """An int64 vector of sizes, any of which may be free."""
    if not any(isinstance(value, torch.SymInt) for value in values):
        return torch.tensor(values, dtype=torch.int64)
    return torch.stack([torch.scalar_tensor(value, dtype=torch.int64) for value in values])


def window_attributes(window: Window) -> dict[str, Any]:
    return {
        "kernel_shape": list(window.kernel),
        "strides": list(window.stride),
        "pads": [*window.pad_begin, *window.pad_end],
        "dilations": list(window.dilation),
    }


def alike(x: Tensor, *others: Tensor | None) -> list[Tensor | None]:
    """The operands of a node, which must all have the dtype of the first."""
    return [x, *(None if other is None else other.to(x.dtype) for other in others)]


def deform_conv(
    p: DeformProblem, x: Tensor, offset: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None
) -> Tensor:
    attrs = {**window_attributes(p.window), "group": int(p.groups), "offset_group": int(p.offset_groups)}
    dtype = torch.promote_types(x.dtype, offset.dtype)  # float32 offsets beside a half type are not rounded
    inputs = alike(x.to(dtype), weight, offset, bias, mask)
    return torch.onnx.ops.symbolic("DeformConv", inputs, attrs, dtype=dtype, shape=p.out_shape).to(x.dtype)


def conv_transpose(p: TransposedProblem, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    attrs = {**window_attributes(p.window), "group": int(p.channels), "output_padding": list(p.output_padding)}
    return torch.onnx.ops.symbolic("ConvTranspose", alike(x, weight, bias), attrs, dtype=x.dtype, shape=p.out_shape)


def deform_aggregate(p: AggregateProblem, x: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
    attrs = {"group": int(p.offset_groups), "offset_scale": p.offset_scale, "remove_center": int(p.remove_center)}
    dtype = torch.promote_types(x.dtype, offset.dtype)
    inputs = alike(x.to(dtype), offset, mask)
    return node(schema.DEFORM_AGGREGATE, inputs, dtype, p.out_shape, **window_attributes(p.window), **attrs).to(x.dtype)
