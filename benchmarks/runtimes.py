"""One ONNX model, opened by oddconv, onnxruntime and OpenVINO."""

import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
from onnx import helper, numpy_helper

import oddconv
from benchmarks.tables import OURS
from benchmarks.timing import Call, check
from oddconv.base.checks import Array
from oddconv.dispatch.options import thread_count


def one_node(op: str, operands: Mapping[str, Array], stored: tuple[str, ...], **attributes: Any) -> onnx.ModelProto:
    """A model whose weights are the operands named in `stored`."""
    inputs = [
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, array.shape)
        for name, array in operands.items()
        if name not in stored
    ]
    output = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [None] * 4)
    weights = [numpy_helper.from_array(operands[name], name) for name in stored]
    graph = helper.make_graph(
        [helper.make_node(op, list(operands), ["y"], **attributes)], op, inputs, [output], weights
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 19)])


def contenders(model: onnx.ModelProto, operands: Mapping[str, Array], tolerance: float = 1e-4) -> dict[str, Call]:
    """A call for each runtime that opens the model, after checking our answer against onnxruntime's."""
    feeds = {value.name: operands[value.name] for value in model.graph.input}
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = thread_count()
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, path := Path(folder, "model.onnx"))
        ours, session = oddconv.load(path), onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])
        request = _openvino(path)
    calls: dict[str, Call] = {OURS: lambda: ours.run(feeds), "onnxruntime": lambda: session.run(None, feeds)}
    check(list(ours.run(feeds).values()), session.run(None, feeds), tolerance)
    if request is not None:
        calls["OpenVINO"] = lambda: request.infer(feeds, share_inputs=True, share_outputs=True)
    return calls


def _openvino(path: Path) -> Any:
    """Its default on some processors is bfloat16, so float32 is asked for."""
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]  # or it reports its own use
    try:
        import openvino

        settings = {"INFERENCE_NUM_THREADS": thread_count(), "INFERENCE_PRECISION_HINT": "f32"}
        return openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    except (ImportError, RuntimeError) as error:
        print(f"OpenVINO cannot run this row: {str(error).strip().splitlines()[-1]}", file=sys.stderr)
        return None
