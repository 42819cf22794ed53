"""Noticing, on any device, the calls that would make the host wait for a GPU or send it values."""

import contextlib

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

_METHODS = ("tolist", "numpy", "cpu", "__array__")
_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_INDEXING = ("aten::index", "aten::index_put", "aten::index_put_")


def _needs_host(op, args):
    if op._schema.name in _INDEXING:  # a mask is counted first
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if op._schema.name == "aten::lift_fresh":  # a tensor from a list or an array
        return args[0].dim() > 0
    return bool(_TAGS.intersection(op.tags))


@contextlib.contextmanager
def host_traffic():
    """The names of those calls in a `with` block."""
    found = []

    class Methods(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if getattr(function, "__name__", None) in _METHODS:
                found.append(function.__name__)
            return function(*args, **(kwargs or {}))

    class Ops(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if _needs_host(op, args):
                found.append(str(op))
            return op(*args, **(kwargs or {}))

    with Methods(), Ops():
        yield found
