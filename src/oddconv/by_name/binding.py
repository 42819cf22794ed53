"""Binding a call's inputs and attributes to a row of the signature table, by name."""

import inspect
from collections.abc import Mapping
from typing import Any

from oddconv.by_name.handlers import HANDLERS
from oddconv.dispatch.options import requesting
from oddconv.ops.signatures import Signature, rows_of, signature
from oddconv.sparse.tensor import layout_of

_RENAMED = {"shape": "dense_shape", "data_format": "data_layout"}  # by later versions of PaddlePaddle


def call(
    op: str, inputs: Mapping[str, Any], attrs: Mapping[str, Any] | None = None, kernel: str | None = None
) -> dict[str, Any]:
    """Run an operator of the signature table, and return its outputs by name.

    The layouts of `inputs` choose the row. Attributes that are left out take their defaults. `kernel` names
    one of the candidates that `explain` lists, to run instead of the best.

    >>> import numpy as np
    >>> import oddconv
    >>> oddconv.call("view_shape", {"input": np.arange(6)}, {"dims": [2, 3]})["out"].shape
    (2, 3)
    """
    attrs = {} if attrs is None else attrs
    for name, argument in {"inputs": inputs, "attrs": attrs}.items():
        if not isinstance(argument, Mapping):
            raise TypeError(f"{name} must be a dict by name, got {type(argument).__name__}")
    first = rows_of(op)[0]
    operands = _bound_inputs(first, {name: operand for name, operand in inputs.items() if operand is not None})
    row = signature(op, **{name: layout_of(operand) for name, operand in operands.items() if operand is not None})
    if kernel == row.kernel:
        kernel = "strided" if row.layout == "strided" else None
    with requesting(row.kernel, kernel):
        results = HANDLERS[row.op](row, *operands.values(), **_bound_attrs(row, attrs))
    return dict(zip(row.outputs, results, strict=True))


def _bound_inputs(row: Signature, given: dict[str, Any]) -> dict[str, Any]:
    """The inputs in the row's order. A gradient may also be handed the forward outputs, as in PaddlePaddle."""
    if row.op == "sparse_relu_grad" and "out" in given:
        given.setdefault("x", given["out"])  # they are positive in the same places
    derived = rows_of(row.op.removesuffix("_grad"))[0].outputs if row.op.endswith("_grad") else ()
    if unknown := [name for name in given if name not in row.inputs + derived]:
        raise ValueError(f"{row.op} has no input named {unknown[0]!r}; its inputs are {', '.join(row.inputs)}")
    if missing := [name for name in row.inputs if name not in given and name not in row.optional]:
        raise ValueError(f"{row.op} needs the input {missing[0]!r}, but got only {list(given)}")
    return {name: given.get(name) for name in row.inputs}


def _bound_attrs(row: Signature, attrs: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes under the row's names. An unknown, repeated or missing one is an error."""
    bound: dict[str, Any] = {}
    for given, value in attrs.items():
        name = _RENAMED.get(given, given)
        if name not in row.attrs and (name, row.kernel.removesuffix("_grad")) != (
            "groups",
            "depthwise_conv2d_transpose",
        ):
            raise ValueError(f"{row.op} has no attribute named {given!r}; its attributes are {list(row.attrs)}")
        if name in bound:
            raise ValueError(f"{row.op} got the attribute {name!r} under two names; leave out {given!r}")
        bound[name] = value
    for name, parameter in inspect.signature(HANDLERS[row.op]).parameters.items():
        if name in row.attrs and name not in bound and parameter.default is parameter.empty:
            raise ValueError(f"{row.op} needs the attribute {name!r}")
    return bound
