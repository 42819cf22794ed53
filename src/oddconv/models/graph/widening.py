"""Running a standard node in a wider integer type, where ONNX Runtime has no kernel for its own.

ONNX allows far more dtypes than ONNX Runtime implements: `Unique` lacks int32, for one, and `Where` lacks bool.
"""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir import DataType

from oddconv.models.onnx_tools import graphs, runtime
from oddconv.models.onnx_tools.builder import Builder

_WIDER = (DataType.INT32, DataType.INT64)
_WIDTH_MATTERS = re.compile("Cast|Quantize|QLinear|Integer")


def widen_integers(model: ir.Model) -> None:
    """Cast narrow integer operands to a type for which ONNX Runtime has a kernel. Dtypes must be inferred first.

    Results are cast back, which wraps round as the narrow type's own arithmetic does.
    """
    opset = model.opset_imports[""]
    for node in graphs.all_nodes(model.graph):
        narrow = any(_holders(value.dtype) for value in node.inputs if value and isinstance(value.type, ir.TensorType))
        if narrow and node.domain == "" and not _WIDTH_MATTERS.search(node.op_type):
            kernels = [kernel for kernel in runtime.kernels().get(("", node.op_type), []) if opset in kernel.opsets]
            if kernels and onnx.defs.has(node.op_type, opset, ""):
                _widen(node, onnx.defs.get_schema(node.op_type, opset), kernels)


def _holders(dtype: DataType | None) -> list[DataType]:
    """The wider integer types that hold every value of this one."""
    if dtype not in graphs.NUMERIC or dtype is None:
        return []
    return [wider for wider in _WIDER if wider != dtype and np.can_cast(dtype.numpy(), wider.numpy())]


def _widen(node: ir.Node, schema: onnx.defs.OpSchema, kernels: Sequence[runtime.RuntimeKernel]) -> None:
    inputs = _type_names(schema.inputs, node.inputs)
    outputs = _type_names(schema.outputs, node.outputs)
    bound = {name: value.dtype for name, value in inputs if value and value.dtype and type(value.type) is ir.TensorType}
    plans = [plan for kernel in kernels if (plan := _plan(bound, kernel)) is not None]
    plan = min(plans, key=lambda plan: sum(dtype.itemsize for dtype in plan.values()), default={})
    graph = graphs.owner(node)
    if not plan or any(name in plan and value and value.dtype != bound[name] for name, value in inputs):
        return
    b = Builder(graph, node)
    operands = [_cast(b, value, plan[name]) if value and name in plan else value for name, value in inputs]
    results = b.node(node.op_type, operands, dict(node.attributes), outputs=len(node.outputs))
    b.added[-1].name = node.name
    narrowed = []
    for (name, old), new in zip(outputs, results, strict=True):
        assert old is not None
        new.type = ir.TensorType(plan[name]) if name in plan else old.type
        new.shape = old.shape
        narrowed.append(_cast(b, new, bound[name]) if name in plan else new)
    graphs.replace(node, narrowed)


def _type_names(
    formals: Sequence[onnx.defs.OpSchema.FormalParameter], values: Sequence[ir.Value | None]
) -> list[tuple[str, ir.Value | None]]:
    """Each value with the name of its type in the schema, such as "T". The last formal may repeat."""
    return [(formals[min(index, len(formals) - 1)].type_str, value) for index, value in enumerate(values)]


def _plan(bound: Mapping[str, DataType], kernel: runtime.RuntimeKernel) -> dict[str, DataType] | None:
    """The types to change so that `kernel` fits, or None if widening cannot make it."""
    plan = {}
    for name, dtype in bound.items():
        if name in kernel.dtypes and dtype not in kernel.dtypes[name]:
            if not (options := [wider for wider in _holders(dtype) if wider in kernel.dtypes[name]]):
                return None
            plan[name] = options[0]
    return plan


def _cast(b: Builder, value: ir.Value, dtype: DataType) -> ir.Value:
    result = b.Cast(value, to=int(dtype))
    result.type = ir.TensorType(dtype)
    result.shape = value.shape
    return result
