"""Every use of PyTorch's private names, apart from `kernels.gpu.assertions` and those that `compat --cpu` patches.

They let a call that nothing is watching skip PyTorch's dispatcher, where an op written in Python costs more than a
small layer takes. Each name in PyTorch's namespaces is probed for, and has a slower stand-in: most often, every call
then counts as watched and takes the registered op. Only the attributes of tensors and modules are taken on trust.
"""

import ctypes
import functools
import operator
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import Context
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from oddconv.ops.indices import Indices

_PLAIN = (Tensor, nn.Parameter)
_AUTOCAST_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA", "mps": "AutocastMPS", "xpu": "AutocastXPU"}

T = TypeVar("T")


def _probe(path: str, otherwise: Any) -> Any:
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        return otherwise


def _yes() -> bool:
    return True


def _assert_on_host(condition: Any) -> None:
    if not condition:
        raise RuntimeError("a tensor's sizes are not as expected")


def _read_use_count(handle: int) -> int:
    """A storage's reference count, which follows its virtual table. Older builds for CPUs have no function for it."""
    return ctypes.c_uint32.from_address(handle + ctypes.sizeof(ctypes.c_void_p)).value


def _dynamo_is_loaded() -> bool:
    return "torch._dynamo" in sys.modules


_dispatch_modes: Callable[[], bool] = _probe("_C._len_torch_dispatch_stack", _yes)
_function_modes: Callable[[], bool] = _probe("_C._is_torch_function_mode_enabled", _yes)
_profiling: Callable[[], bool] = _probe("_C._autograd._profiler_enabled", _yes)
_functorch: Callable[[], bool] = _probe("_C._are_functorch_transforms_active", _yes)
_has_storage = _probe("_C._has_storage", lambda tensor: False)
tracing: Callable[[], bool] = _probe("_C._is_tracing", torch.jit.is_tracing)  # type: ignore[attr-defined]
_get_tracing_state = _probe("_C._get_tracing_state", lambda: None)
_set_tracing_state = _probe("_C._set_tracing_state", lambda state: None)
_Guards = _probe("_C._dynamo.guards.TensorGuards", None)
_forward_ad = torch.autograd.forward_ad
_pre_hooks = _probe("nn.modules.module._global_forward_pre_hooks", True)
_hooks = _probe("nn.modules.module._global_forward_hooks", True)
_check = _probe("_check", _assert_on_host)
_storage_use_count = _probe("_C._storage_Use_Count", _read_use_count)
_is_stashed = _probe("_C._is_key_in_tls", lambda key: False)
_stashed = _probe("_C._get_obj_in_tls", lambda key: None)

any_autocast: Callable[[], bool] = _probe("_C._is_any_autocast_enabled", _yes)
dynamo_may_watch: Callable[[], object] = _probe("_C._dynamo.eval_frame.get_eval_frame_callback", _dynamo_is_loaded)
has_backward_context: Callable[[], bool] = functools.partial(_is_stashed, "context")


def backward_context() -> Context | None:
    """The context variables of the caller of `backward()`, which recent releases hand to autograd's threads."""
    found = _stashed("context") if has_backward_context() else None
    return found if isinstance(found, Context) else None


def transformed() -> bool:
    """Whether `torch.func` or forward-mode autograd is at work."""
    return _functorch() or getattr(_forward_ad, "_current_level", 0) >= 0


def intercepted() -> bool:
    """Whether a `TorchDispatchMode` or a `TorchFunctionMode` is active."""
    return _dispatch_modes() or _function_modes()


def watched() -> bool:
    """Whether a mode, a tracer, the profiler or a `torch.func` transform is active, and so must see each op."""
    return _dispatch_modes() or _function_modes() or tracing() or _profiling() or transformed()


def are_plain(operands: Iterable[Any]) -> bool:
    """Whether each operand is None, or a tensor of no subclass whose memory holds its values."""
    for x in operands:
        if x is not None:
            if type(x) not in _PLAIN and not (isinstance(x, Indices) and type(x := x.array) in _PLAIN):
                return False
            if not _has_storage(x) or x.is_neg() or not (x.is_cpu or x.is_cuda):
                return False
    return True


def guard(
    tensors: Sequence[Tensor], sizes: list[list[int | None]], strides: list[list[int | None]]
) -> Callable[..., bool] | None:
    """A test of whether other tensors have the classes, devices, dtypes and flags of these, and this layout."""
    try:
        check: Callable[..., bool] = _Guards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
    except TypeError:
        return None
    return check


def version(tensor: Tensor) -> int | None:
    """How often a tensor has been written to; None for one that does not count."""
    return None if tensor.is_inference() else tensor._version


def storage_users(storage: torch.UntypedStorage) -> int:
    """A count that each tensor on this storage raises. Try it on a storage of your own before you rely on it."""
    count: int = _storage_use_count(storage._cdata)
    return count


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def untraced(function: Callable[..., T]) -> Callable[..., T]:
    """A function that Dynamo must not trace. Importing Dynamo just to say so would take a second."""
    disabled = functools.cache(lambda: torch.compiler.disable(function))
    return lambda *args: (disabled() if _dynamo_is_loaded() else function)(*args)


def unrecorded(function: Callable[..., Tensor], *args: object) -> Tensor:
    """Call a function where `torch.jit.trace`, which is at work, does not see it."""
    state = _get_tracing_state()
    _set_tracing_state(None)
    try:
        return function(*args)
    finally:
        _set_tracing_state(state)


def constant(function: Callable[[], bool]) -> Callable[[], bool]:
    """Have Dynamo call a function once, and not trace it. The public way to say so imports Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def autocast_keys() -> dict[str, str]:
    """The dispatch key of each device type that this PyTorch has autocast for."""
    return {device: key for device, key in _AUTOCAST_KEYS.items() if _probe(f"_C.DispatchKey.{key}", None)}


def expect(condition: Any) -> None:
    """Tell a compiler what holds for its symbolic sizes."""
    _check(condition)


def is_hooked(module: nn.Module) -> bool:
    """Whether a module has forward hooks or a patched `forward`, which fusing it away would skip."""
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__)


def is_compiled(module: nn.Module) -> bool:
    """Whether its `compile` method has been called."""
    return module._compiled_call_impl is not None


def all_are_hooked() -> bool:
    return bool(_hooks or _pre_hooks)


def tensors(module: nn.Module, first: str, second: str) -> tuple[Any, Any]:
    """Two of a module's parameters or buffers. Reading them as attributes takes five times as long."""
    own: Mapping[str, Any] = module._parameters if first in module._parameters else module._buffers
    try:
        return own[first], own[second]
    except KeyError:
        return getattr(module, first), getattr(module, second)


def buffers(module: nn.Module) -> Mapping[str, Tensor | None]:
    return module._buffers


def children(module: nn.Module) -> Mapping[str, Any]:
    """A module's direct children by name. Unlike `named_children`, it lists twice one that was added twice."""
    return module._modules


def before_loading(module: nn.Module, hook: Callable[..., None]) -> None:
    module._register_load_state_dict_pre_hook(hook)


def output_padding(layer: nn.ConvTranspose2d, x: Tensor, output_size: list[int]) -> list[int]:
    """The `output_padding` that gives a transposed layer's result this size."""
    sizes: Any = layer.stride, layer.padding, layer.kernel_size, 2, layer.dilation
    return layer._output_padding(x, output_size, *sizes)
