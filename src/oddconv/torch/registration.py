"""`torch.library` custom ops, and a short cut past PyTorch's dispatcher for calls that nothing is watching.

`torch.library.custom_op` would do, but its wrappers cost more than a small layer takes. Even a bare op written
in Python costs tens of microseconds, which adds up in a network that is bound by its launches.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_AUTOCAST_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA", "mps": "AutocastMPS", "xpu": "AutocastXPU"}
_PLAIN = (Tensor, torch.nn.Parameter)
_library = torch.library.Library("oddconv", "DEF")


def _unobserved(args: Sequence[Any]) -> bool:
    """Whether the dispatcher would do nothing for this call but autograd."""
    c: Any = torch._C
    if c._len_torch_dispatch_stack() or c._is_torch_function_mode_enabled() or c._is_any_autocast_enabled():
        return False
    if c._is_tracing() or c._autograd._profiler_enabled() or c._are_functorch_transforms_active():
        return False
    for x in args:
        if type(x) in _PLAIN:
            if not ((x.is_cpu or x.is_cuda) and c._has_storage(x)) or x.is_neg():
                return False
        elif isinstance(x, Tensor):
            return False
    return True


class CustomOp:
    """`torch.ops.oddconv.<name>`, for every device."""

    def __init__(self, name: str, signature: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> None:
        # Once Dynamo is in use it must not trace the kernel's Python. Importing it just to say so takes a second.
        untraced = functools.cache(lambda: torch.compiler.disable(kernel))

        def guarded(*args: Any) -> Any:
            return (untraced() if "torch._dynamo" in sys.modules else kernel)(*args)

        _library.define(name + signature, tags=(torch.Tag.pt2_compliant_tag,))
        _library.impl(name, guarded, "CompositeExplicitAutograd")
        torch.library.register_fake(f"oddconv::{name}", fake, lib=_library)
        self._op, self._kernel = getattr(torch.ops.oddconv, name).default, guarded
        self._recorded: Any = None
        self._transformable: Any = None

    def __call__(self, *args: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._op(*args)
        # A bare op would refuse `torch.func`, and would drop a forward-mode tangent without a word.
        if self._transformable and (torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0):
            return self._transformable.apply(*args)
        return self._run(*args)

    def _run(self, *args: Any) -> Any:
        if not _unobserved(args):
            return self._op(*args)
        if self._recorded and torch.is_grad_enabled() and torch._C._any_requires_grad(*args):
            return self._recorded.apply(*args)
        return self._kernel(*args)

    def register_autograd(self, save: Callable[..., None], backward: Callable[..., Any]) -> None:
        def forward(ctx: Any, *args: Any) -> Any:
            out = self._kernel(*args)
            save(ctx, args, out)
            return out

        def function(rule: bool, **methods: Callable[..., Any]) -> type:
            members = {name: staticmethod(method) for name, method in {**methods, "backward": backward}.items()}
            name = self._op.__name__.partition(".")[0]
            return type(name, (torch.autograd.Function,), {**members, "generate_vmap_rule": rule})

        torch.library.register_autograd(self._op, backward, setup_context=save, lib=_library)
        self._recorded = function(False, forward=forward)
        self._transformable = function(True, forward=lambda *args: self._op(*args), setup_context=save)

    def register_autocast(self, cast: Callable[..., Sequence[Any]]) -> None:
        """`cast(dtype, *args)` gives the arguments to use where autocast asks for `dtype`."""

        def run(device: str, excluded: Any, *args: Any) -> Any:
            with torch._C._ExcludeDispatchKeyGuard(excluded):
                return self._run(*cast(torch.get_autocast_dtype(device), *args))

        for device, key in _AUTOCAST_KEYS.items():
            excluded = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))
            _library.impl(self._op, functools.partial(run, device, excluded), key)
