"""What `--cpu` changes in PyTorch.

Functions are replaced one by one, since a `TorchFunctionMode` would slow every call, and miss other threads and
backward passes. This runs as soon as PyTorch is imported, so it imports nothing of ours that might be importing it.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.jit._builtins import _register_builtin
from torch.nn.parameter import UninitializedTensorMixin  # type: ignore[attr-defined]
from torch.utils._device import _device_constructors

_TYPES = "BFloat16 Bool Byte Char Double Float Half Int Long Short"
_FACTORIES = """arange as_tensor empty empty_like eye full full_like linspace logspace ones ones_like rand rand_like
    randint randint_like randn randn_like randperm sparse_coo_tensor tensor zeros zeros_like"""
_METHODS = "new_empty new_full new_ones new_tensor new_zeros"
_BEFORE_CUDA = 19  # PyTorch's own reader of CUDA storages has the priority 20
_NO_GPU = -1  # which is also what `get_device` says of a tensor on the CPU


def _place(device: object) -> object:
    """The CPU, if `device` names a GPU or is the number of one."""
    is_gpu = isinstance(device, (str, torch.device)) and str(device).startswith("cuda")
    return "cpu" if is_gpu or type(device) is int else device


def _placing(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(original)
    def call(*args: object, **kwargs: object) -> Tensor:
        if "device" in kwargs:
            kwargs["device"] = _place(kwargs["device"])
        return original(*args, **kwargs)

    return call


def _moving(original: Callable[..., Any], position: int) -> Callable[..., Any]:
    """`_placing`, for a method whose device may also come at a `position`."""

    @functools.wraps(original)
    def call(*args: object, **kwargs: object) -> Any:
        return original(*[_place(x) if i == position else x for i, x in enumerate(args)], **kwargs)

    return _placing(call)


def _cuda(
    self: Tensor,
    device: object = None,
    non_blocking: bool = False,
    memory_format: torch.memory_format = torch.preserve_format,
) -> Tensor:
    return self.cpu(memory_format=memory_format)


def _counting_integers(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`histc` that takes integers, and counts in their dtype, as it does on a GPU."""

    @functools.wraps(original)
    def histc(input: Tensor, *args: object, out: Tensor | None = None, **kwargs: object) -> Tensor:
        if input.is_floating_point():
            counts = original(input, *args, **kwargs)
        else:
            counts = original(input.double(), *args, **kwargs).to(input.dtype)
        return counts if out is None else out.resize_(counts.shape).copy_(counts)

    return histc


class _Twin(type):
    """A class that acts as the CPU's tensor type of the same name, which is also all that `Tensor.type` reads.

    That type itself would not do: mmengine needs `Union[torch.BoolTensor, torch.cuda.BoolTensor]` to have two members.
    """

    original: Any

    def __call__(cls, *args: object, **kwargs: object) -> Any:
        return cls.original(*args, **kwargs)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls.original)


def _twin_of(name: str) -> _Twin:
    original = getattr(torch, name)
    members = {key: getattr(original, key) for key in ("dtype", "layout", "is_cuda", "is_sparse")}
    return _Twin(f"torch.{name}", (), {"original": original, **members})


def _replace_function(name: str, wrap: Callable[[Callable[..., Tensor]], Callable[..., Tensor]]) -> None:
    ours = wrap(getattr(torch, name))
    _register_builtin(ours, f"aten::{name}")  # so that TorchScript still knows it
    setattr(torch, name, ours)


def patch_torch() -> None:
    _device_constructors()  # `with torch.device(...)` knows the factories by this list, made once, of the originals
    for name in _FACTORIES.split():
        _replace_function(name, _placing)
    _replace_function("histc", _counting_integers)

    methods = {name: _placing(getattr(Tensor, name)) for name in _METHODS.split()}
    methods |= {"cuda": _cuda, "to": _moving(Tensor.to, 1), "histc": _counting_integers(Tensor.histc)}
    for name, method in methods.items():
        setattr(Tensor, name, method)
    UninitializedTensorMixin._allowed_methods.append(Tensor.to)  # so that a lazy layer can still be moved

    set_default = torch.set_default_tensor_type
    vars(torch)["set_default_tensor_type"] = lambda t: set_default(t.__name__ if isinstance(t, _Twin) else t)
    types = {f"{kind}Tensor": _twin_of(f"{kind}Tensor") for kind in _TYPES.split()}
    vars(torch.cuda).update(
        types,
        current_device=lambda: _NO_GPU,
        set_device=lambda device: None,  # Dynamo refuses to find one function under two of these names
        synchronize=lambda device=None: None,
    )
    torch.serialization.register_package(
        _BEFORE_CUDA, lambda storage: None, lambda storage, place: storage if place.startswith("cuda") else None
    )
