"""A tensor's features, which may still be a convolution that waits for its epilogue.

Clients call a convolution, a batch norm and a ReLU one by one, with no container that could fuse them. So in inference
a convolution may put off its kernel. A batch norm and a `+=` join it, and a ReLU or any reader starts it.

Waiting never changes a result. It holds copies of whatever a client could write to meanwhile: the parameters, and any
features that have been handed out. Other features start the kernels that wait on them before they change.
"""

import contextlib
import weakref
from typing import NamedTuple

import torch
from torch import Tensor, nn

from oddconv.dispatch.binding import Operands
from oddconv.ops.epilogue import NORM
from oddconv.torch.engine import private
from oddconv.torch.sparse import custom_ops
from oddconv.torch.sparse.inference import may_fuse


def may_wait() -> bool:
    """A mode, such as the counter of operations, must see each call while it is in force."""
    return may_fuse() and not private.intercepted()


class Waiting(NamedTuple):
    """A call whose operands are validated, and cast as autocast asked."""

    source: "Features"
    operands: Operands  # all but the features and the residual
    in_inference_mode: bool
    eps: float = 0.0
    residual: "Features | None" = None

    @staticmethod
    def of(source: "Features", given: Operands, copies: bool) -> "Waiting | None":
        """None for a call that must be made at once: on other than plain tensors, or to be refused."""
        if not private.are_plain(given.values()):
            return None
        operands = {name: x for name, x in custom_ops.sparse_conv.as_autocast_asks(given).items() if x is not None}
        features = operands.pop("features")
        parameters = {name: x for name, x in operands.items() if name != "table"}
        dtypes = (features.dtype, torch.promote_types(features.dtype, torch.float32))
        alike = all(x.dtype in dtypes and x.device == features.device for x in parameters.values())
        if not (alike and features.is_floating_point()):
            return None
        if features is not given["features"]:
            source = Features(features, own=True)
        if copies:
            source, operands = source.pinned(), operands | {name: x.clone() for name, x in parameters.items()}
        return Waiting(source, operands, torch.is_inference_mode_enabled())

    def run(self, relu: bool) -> Tensor:
        features = self.source.read()
        operands = {"features": features, **self.operands}
        if self.residual is not None:
            operands["residual"] = self.residual.read()
        with contextlib.ExitStack() as as_at_the_call:
            if torch.is_grad_enabled() or torch.is_inference_mode_enabled() != self.in_inference_mode:
                as_at_the_call.enter_context(torch.inference_mode(self.in_inference_mode))
                as_at_the_call.enter_context(torch.no_grad())
            if private.any_autocast():
                as_at_the_call.enter_context(torch.autocast(features.device.type, enabled=False))
            out: Tensor = custom_ops.sparse_conv_fused(operands, {"relu": relu, "eps": self.eps})
        return out

    def takes(self, other: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> bool:
        """Whether the kernel can read `other` as an operand of this shape and dtype."""
        fits = other.shape == shape and other.dtype == dtype and other.device == self.operands["weight"].device
        return fits and self.residual is None and private.are_plain([other])


class Features:
    """Tensors whose features are the same memory share one of these. `own` says that no client holds that memory."""

    def __init__(self, value: Tensor | Waiting, own: bool = False) -> None:
        self._own = own
        self._readers: list[weakref.ref[Features]] = []
        self._become(value)

    def __reduce__(self) -> tuple[type, tuple[Tensor]]:
        return Features, (self.hand_out(),)

    def _become(self, value: Tensor | Waiting) -> None:
        self._value = value
        if isinstance(value, Waiting):
            for read in filter(None, (value.source, value.residual)):
                read._readers = [*(reader for reader in read._readers if reader()), weakref.ref(self)]

    def read(self) -> Tensor:
        """For a caller that neither writes to the tensor nor lets a client have it."""
        if isinstance(value := self._value, Waiting):
            value = self._value = value.run(relu=False)
        return value

    def _for_writing(self) -> Tensor:
        while self._readers:
            if (reader := self._readers.pop()()) is not None:
                reader.read()
        return self.read()

    def hand_out(self) -> Tensor:
        self._own = False
        return self._for_writing()

    def pinned(self) -> "Features":
        """The same values, where they cannot change unnoticed."""
        return self if self._own else Features(self.read().clone(), own=True)

    def normalised(self, norm: nn.BatchNorm1d) -> "Features | None":
        """With a batch norm in eval mode in the epilogue, if that is still open to one. The caller asks `may_wait`."""
        waiting = self._value
        if not isinstance(waiting, Waiting) or "mean" in waiting.operands:
            return None
        weight = waiting.operands["weight"]
        values = (*private.tensors(norm, "running_mean", "running_var"), *private.tensors(norm, "weight", "bias"))
        given = {name: x for name, x in zip(NORM, values, strict=True) if x is not None}
        if not all(waiting.takes(x, weight.shape[2:], weight.dtype) for x in given.values()):
            return None
        copies = dict(zip(given, torch.stack(list(given.values())).unbind(), strict=True))
        return Features(waiting._replace(operands=waiting.operands | copies, eps=norm.eps), own=True)

    def add_(self, other: "Features") -> None:
        added, waiting = other.read(), self._value
        if isinstance(waiting, Waiting) and may_wait():
            shape = waiting.operands["table"].array.shape[1], waiting.operands["weight"].shape[2]
            if waiting.takes(added, shape, waiting.source.read().dtype):
                return self._become(waiting._replace(residual=other.pinned()))
        self._for_writing().add_(added)

    def rectified(self, inplace: bool) -> "Features":
        if not isinstance(waiting := self._value, Waiting) or not may_wait():
            out = self._for_writing().relu_() if inplace else self.read().relu()
        else:
            out = waiting.run(relu=True)
        if not inplace:
            return Features(out, own=True)
        self._value = out
        return self
