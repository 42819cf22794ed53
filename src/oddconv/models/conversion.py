"""Any model that we open, as an ONNX file for other runtimes."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import IdentityEliminationPass, LiftConstantsToInitializersPass

from oddconv.models import dialects, graphs, lowering, nodes
from oddconv.models.importing import import_model

_TOLERANCES = {2: 1e-2, 4: 1e-3, 8: 1e-3}  # by the bytes of a float, relative to an output's largest value


def convert(path: str | os.PathLike[str], *, keep_ops: bool = False) -> bytes:
    """The serialised model, with its weights. It passes ONNX's checker."""
    model = import_model(path).model
    declared = [(value.meta["name"], value.type, value.shape) for value in model.graph.outputs]
    with graphs.blaming(str(path)):
        if keep_ops:
            dialects.claim_transposed(model.graph)
        else:
            model = lowering.lower_all(model)
        _restore_outputs(model.graph, declared)
        _tidy(model)
        content = graphs.serialize(model)
        try:
            onnx.checker.check_model(content)
        except onnx.checker.ValidationError as error:
            raise ValueError(f"the result fails ONNX's checker: {' '.join(str(error).split())}") from error
    return content


def _restore_outputs(graph: ir.Graph, declared: list[tuple[str, Any, ir.Shape | None]]) -> None:
    """Undo the renaming of an output that shared its name, and keep the source's account of each shape."""
    named = {value.name: value for value in (*graph.inputs, *graph.outputs)}
    for index, (name, type_, shape) in enumerate(declared):
        value = graph.outputs[index] = named[name]
        if not value.is_graph_input():
            value.type, value.shape = value.type or type_, value.shape if shape is None else shape


def _tidy(model: ir.Model) -> None:
    graphs.remove_dead(model.graph)
    for node in model.graph:
        for value in node.outputs:
            if not value.is_graph_output() and not graphs.is_ours(node):
                value.type = value.shape = None
    LiftConstantsToInitializersPass(lift_all_constants=False, size_limit=16)(model)
    IdentityEliminationPass()(model)
    used = {"", *(node.domain for node in graphs.all_nodes(model.graph))}
    for domain in set(model.opset_imports) - used:
        del model.opset_imports[domain]
    model.producer_name, model.producer_version = nodes.DOMAIN, None


def differences(expected: Mapping[str, Any], actual: Mapping[str, Any]) -> tuple[float, list[str]]:
    """The largest error relative to its output's largest value, and a line for each output that is off."""
    worst, faults = 0.0, []
    for name, wanted in expected.items():
        got = actual[name]
        if not isinstance(wanted, np.ndarray):
            continue
        if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            faults.append(f"{name} is {got.dtype} {got.shape}, not {wanted.dtype} {wanted.shape}")
        elif wanted.dtype.kind != "f":
            faults += [f"{name} differs"] * (not np.array_equal(got, wanted))
        else:
            error = _relative_error(wanted.astype(np.float64), got.astype(np.float64))
            worst = max(worst, error)
            faults += [f"{name} is off by {error:.1e} of its largest value"] * (error > _TOLERANCES[wanted.itemsize])
    return worst, faults


def _relative_error(wanted: Any, got: Any) -> float:
    finite = np.isfinite(wanted)
    if not np.array_equal(wanted[~finite], got[~finite], equal_nan=True) or not np.isfinite(got[finite]).all():
        return np.inf
    return float(np.abs(wanted[finite] - got[finite]).max(initial=0) / (np.abs(wanted[finite]).max(initial=0) or 1))
