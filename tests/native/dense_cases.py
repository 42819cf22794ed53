"""Dense nodes with free sizes, put side by side in one model, and seeded inputs for them."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper

from oddconv.models import schema


class Case(NamedTuple):
    """`shapes` gives every input's shape for a batch and three image sizes. `declared` is what the graph says."""

    definition: schema.Definition
    attributes: dict
    shapes: Callable[[int, tuple], dict]
    declared: dict
    constants: tuple = ("weight", "bias")
    dtype: str = "float32"


def _names(prefix, rank):
    return tuple(f"{prefix}{axis}" for axis in range(rank))


def deform(kernel=(3, 3), channels=8, outputs=8, extra=("bias", "mask"), residual=None, options=None, **attributes):
    """`residual` is "same", or a function from the result's shape to one that is broadcast against it."""
    rank = len(kernel)
    points = attributes.get("offset_group", 1) * math.prod(kernel)
    packed = "offset_layout" in attributes
    strides = attributes.get("strides", [1] * rank)
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, attributes.get("dilations", [1] * rank), strict=True)]
    if "auto_pad" not in attributes:
        attributes["pads"] = [span // 2 for span in spans] + [(span - 1) // 2 for span in spans]

    def named(batch, size, out):
        shapes = {
            "x": (batch, channels, *size),
            "weight": (outputs, channels // attributes.get("group", 1), *kernel),
            "offset": (batch, points * (rank + packed), *out),
        }
        optional = {"bias": (outputs,), "mask": (batch, points, *out)}
        shapes |= {name: optional[name] for name in extra}
        result = (batch, outputs, *out)
        return shapes | ({} if residual is None else {"residual": result if residual == "same" else residual(result)})

    def shapes(batch, size):
        return named(batch, size[:rank], [-(-n // s) for n, s in zip(size[:rank], strides, strict=True)])

    declared = named("n", _names("size", rank), _names(f"out{strides}", rank))
    return Case(schema.DEFORM_CONV, attributes, shapes, declared, **options or {})


def transposed(kernel, strides, channels=8, multiplier=1, residual=None, size=None, options=None, **attributes):
    """`size` is the input's, or a function that makes it from the sizes that are drawn."""
    rank = len(kernel)

    def named(batch, own):
        shapes = {"x": (batch, channels, *own), "weight": (channels, multiplier, *kernel)}
        shapes["bias"] = (channels * multiplier,)
        return shapes | ({"residual": residual(batch, own)} if residual else {})

    def shapes(batch, drawn):
        return named(batch, size(drawn) if callable(size) else size or drawn[:rank])

    declared = named("n", size if isinstance(size, tuple) else (None,) * rank)
    attributes |= {"group": channels, "strides": strides}
    return Case(schema.DEPTHWISE_CONV_TRANSPOSE, attributes, shapes, declared, **options or {})


def aggregate(options=None, **attributes):
    points = 2 * (9 - attributes.get("remove_center", 0))

    def shapes(batch, size):
        depths = {"x": 16, "offset": 2 * points, "mask": points}
        if attributes.get("channels_last"):
            return {name: (batch, *size[:2], depth) for name, depth in depths.items()}
        return {name: (batch, depth, *size[:2]) for name, depth in depths.items()}

    attributes |= {"kernel_shape": [3, 3], "pads": [1] * 4, "group": 2}
    return Case(schema.DEFORM_AGGREGATE, attributes, shapes, shapes("n", (None, None)), **options or {})


def levels(size):
    return np.array([size[:2], size[1:], (1, 2)])


def attention(free=False, options=None):
    """With `free`, the graph fixes no size at all."""

    def shapes(batch, size):
        samples = (batch, size[1] - 1, 2, 3, 4)
        value = (batch, int(levels(size).prod(1).sum()), 2, 19)
        return {"value": value, "shapes": (3, 2), "locations": (*samples, 2), "weights": samples}

    declared = {name: (None,) * len(shape) for name, shape in shapes(1, (1, 1, 1)).items()}
    if not free:
        declared |= {"value": (None, None, 2, 19), "shapes": (3, 2)}
    return Case(schema.DEFORM_ATTENTION, {}, shapes, declared, **options or {})


def _drawn(case, rng, batch, size):
    arrays = {name: rng.standard_normal(shape).astype(case.dtype) for name, shape in case.shapes(batch, size).items()}
    if "shapes" in arrays:
        arrays["shapes"] = levels(size).astype(np.int64 if case.declared["shapes"][0] else np.int32)
        arrays["locations"] = arrays["locations"] / 3 + 0.5
    return arrays


def save(path, cases):
    """A model with an output for each case, and the inputs `<case>.<operand>`."""
    nodes, inputs, outputs, weights = [], [], [], []
    for label, case in cases.items():
        arrays = _drawn(case, np.random.default_rng(0), 1, (2, 2, 2))
        for name, array in arrays.items():
            if name in case.constants:
                weights.append(onnx.numpy_helper.from_array(array, f"{label}.{name}"))
            else:
                kind = helper.np_dtype_to_tensor_dtype(array.dtype)
                inputs.append(helper.make_tensor_value_info(f"{label}.{name}", kind, case.declared[name]))
        names = [f"{label}.{name}" if name in arrays else "" for name in case.definition.inputs]
        nodes.append(
            helper.make_node(case.definition.op_type, names, [label], label, domain="oddconv", **case.attributes)
        )
        rank = 3 if "value" in arrays else arrays["x"].ndim
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(case.dtype))
        outputs.append(helper.make_tensor_value_info(label, kind, [None] * rank))
    opsets = [helper.make_opsetid("", 19), helper.make_opsetid("oddconv", 3)]
    graph = helper.make_graph(nodes, "dense", inputs, outputs, weights)
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path)
    return path


def feeds(cases, batch, size, seed=0):
    rng = np.random.default_rng(seed)
    return {
        f"{label}.{name}": array
        for label, case in cases.items()
        for name, array in _drawn(case, rng, batch, size).items()
        if name not in case.constants
    }
