"""What the native forms of the dense nodes share: their float inputs, and the residual and ReLU after a convolution."""

from collections.abc import Sequence

import onnx_ir as ir

from oddconv.base.checks import Attribute, Shape
from oddconv.base.sizes import Variable, assuming
from oddconv.base.window import Window
from oddconv.kernels.cpu.runtime.views import View
from oddconv.models.nodes.record import Given, Inferred
from oddconv.models.nodes.shared.native import NativeNode
from oddconv.models.onnx_tools import graphs


def check_dtypes(given: Given) -> None:
    """Raise unless all of these inputs have the first one's dtype, or are float32 beside float16."""
    first, main = next(iter(given.items()))
    allowed = (None, main.dtype, ir.DataType.FLOAT if main.dtype == ir.DataType.FLOAT16 else None)
    for name, value in given.items():
        if main.dtype is not None and value.dtype not in allowed:
            raise ValueError(f"its {name} is {value.dtype} but its {first} is {main.dtype}; cast one of them")


def data(n: NativeNode, name: str, value: ir.Value, shape: Sequence[int | None]) -> View:
    """`n.input` for an input that no kernel packs. Even a constant then has the sizes in `shape`, if those are free."""
    view = n.input(name, value, shape)
    address = Variable(name)
    n.plan.let(address, view.start)
    sizes = tuple(found if wanted is None else wanted for wanted, found in zip(shape, view.shape, strict=True))
    return View.dense(address, sizes, view.dtype)


def require_filled(n: NativeNode, size: Shape) -> None:
    """Record the check that the spatial axes of x, which have these sizes, are not empty."""
    for length in size:
        n.plan.require(length > 0, f"x must have no empty spatial axis, got the size {_braces(size)}", *size)


def output_size(n: NativeNode, w: Window, size: Shape) -> Shape:
    """The size of a convolution's result, with the check that the window fits."""
    with assuming():
        out = w.output_size(size)
    for length in out:
        message = f"kernel size {w.kernel} with dilation {w.dilation} does not fit an input of size {_braces(size)}"
        n.plan.require(length > 0, f"{message} with padding {w.pad_begin + w.pad_end}; add padding", *size)
    return out


def _braces(shape: Shape) -> str:
    return f"({', '.join(['{}'] * len(shape))})"


class Ending:
    """A convolution's residual and ReLU.

    The kernel adds a residual that the graph shows to have the result's shape. Any other may be broadcast, so it goes
    to a standard `Add`, which gives the same bits.

    Args:
        plain: What is inferred for the node without its residual.
    """

    def __init__(self, n: NativeNode, given: Given, relu: int, plain: Inferred) -> None:
        self._n = n
        self._relu = bool(relu)
        self._residual = given.get("residual")
        shape = plain[0][1]
        same = shape is not None and None not in shape and graphs.dims(self._residual) == shape
        self._fused = self._residual is None or same

    @property
    def attributes(self) -> dict[str, Attribute]:
        """The kernel's attributes."""
        return {"relu": self._relu and self._fused}

    def operands(self, shape: Shape) -> dict[str, View]:
        """The kernel's operands, for a result of this shape."""
        if self._residual is None or not self._fused:
            return {}
        return {"residual": data(self._n, "residual", self._residual, shape)}

    def finish(self, out: View) -> Sequence[ir.Value]:
        """Add the node, and the standard nodes for what its kernel did not do."""
        b = self._n.b
        (y,) = self._n.finish(out)
        if self._fused or y.dtype is None:
            return [y]
        total = b.Add(y, b.Cast(self._residual, to=int(y.dtype)))
        result = b.Relu(total) if self._relu else total
        result.dtype = y.dtype
        return [result]


def without_residual(given: Given) -> Given:
    return {name: value for name, value in given.items() if name != "residual"}
