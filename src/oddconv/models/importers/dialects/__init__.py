"""Translating vendors' custom ONNX nodes into standard ONNX and ours. A *dialect* is one vendor's set of nodes."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import onnx_ir as ir

from oddconv.models import schema
from oddconv.models.graph import validation
from oddconv.models.importers.dialects import (
    attention,
    autoware,
    bevformer,
    deformable,
    fields,
    nvidia,
    rotated_nms,
    sampling,
    standard,
)
from oddconv.models.onnx_tools import graphs
from oddconv.models.onnx_tools.builder import Builder

Result: TypeAlias = ir.Value | Sequence[ir.Value | None] | None
Translation: TypeAlias = Callable[[Builder, ir.Node], Result]

# (domain, op type) -> (the dialect's name, its function)
_TABLE: dict[tuple[str, str], tuple[str, Translation]] = {}
_BUILT_IN: list[tuple[str, tuple[str, ...], str, Translation]] = [
    ("ONNX", ("",), "DeformConv", standard.deform_conv),
    ("CANN or OpenVINO", ("",), "DeformableConv2D", deformable.cann_or_openvino),
    ("torch_npu", ("npu", ""), "NPUDeformableConv2d", deformable.torch_npu),
    ("OpenVINO", ("org.openvinotoolkit",), "DeformableConv2D", deformable.openvino),
    ("mmcv", ("mmcv", "mmdeploy", ""), "MMCVDeformConv2d", deformable.mmcv),
    ("mmcv", ("mmcv", "mmdeploy", ""), "MMCVModulatedDeformConv2d", deformable.mmcv_modulated),
    ("mmcv", ("mmcv", "mmdeploy", ""), "grid_sampler", sampling.grid_sampler),
    ("mmcv", ("mmcv", "mmdeploy", ""), "MMCVMultiScaleDeformableAttention", attention.mmdeploy),
    ("mmcv", ("mmdeploy",), "NMSRotated", rotated_nms.nms_rotated),
    ("mmcv", ("mmdeploy",), "TRTBatchedRotatedNMS", rotated_nms.batched_rotated_nms),
    ("TensorRT", ("", "trt", "nvidia"), "MultiscaleDeformableAttnPlugin_TRT", attention.tensorrt),
    ("TensorRT", ("",), "ModulatedDeformConv2d", deformable.tensorrt),
    ("DCNv2", ("",), "DCNv2", deformable.dcnv2),
    ("DCNv2", ("",), "DCNv2_2", deformable.dcnv2_2),
    ("DCNv2", ("",), "DCNv2_TRT", deformable.dcnv2_packed),
    ("DCNv2", ("",), "Plugin", deformable.dcnv2_plugin),
    ("DCNv3", ("mmdeploy",), "TRTDCNv3", deformable.dcnv3),
    ("NVIDIA sparse", ("",), "SparseConvolution", nvidia.convolution),
    ("NVIDIA sparse", ("",), "ScatterDense", nvidia.scatter_dense),
    ("NVIDIA sparse", ("",), "QuantAdd", nvidia.add),
    ("NVIDIA sparse", ("",), "Add", nvidia.add),
    ("NVIDIA sparse", ("",), "Relu", nvidia.relu),
    ("NVIDIA sparse", ("",), "Reshape", nvidia.reshape),
    ("NVIDIA sparse", ("",), "Transpose", nvidia.transpose),
    ("Autoware", ("autoware",), "GetIndicePairsImplicitGemm", autoware.implicit_gemm_pairs),
    ("Autoware", ("autoware",), "GetIndicePairs", autoware.native_pairs),
    ("Autoware", ("autoware",), "ImplicitGemm", autoware.implicit_gemm),
    ("Autoware", ("autoware",), "IndiceConv", autoware.indice_conv),
    *(("BEVFormer", ("",), op_type, function) for op_type, function in bevformer.TRANSLATIONS.items()),
]
_TABLE.update({(domain, op): (name, function) for name, domains, op, function in _BUILT_IN for domain in domains})


def register_dialect(domain: str, op_type: str, translate: Translation) -> None:
    """Teach `oddconv.load` to translate a node, in place of any earlier translation of it.

    Args:
        domain: The node's ONNX domain. "" and "ai.onnx" are the standard one.
        op_type: The node's op type.
        translate: Called as `translate(b, node)` with a builder and an `onnx_ir.Node`. It adds standard nodes, as in
            `b.Add(x, y)`, and returns the value or values that replace the node's outputs, or None to leave it alone.

    Example:
        >>> import numpy as np, onnx, oddconv
        >>> oddconv.register_dialect("example", "Twice", lambda b, node: b.Add(node.inputs[0], node.inputs[0]))
        >>> header = '<ir_version: 9, opset_import: ["" : 19, "example" : 1]>'
        >>> text = header + "g (float[2] x) => (float[2] y) { y = example.Twice(x) }"
        >>> onnx.save(onnx.parser.parse_model(text), "twice.onnx")
        >>> oddconv.load("twice.onnx").run({"x": np.ones(2, np.float32)})["y"].tolist()
        [2.0, 2.0]
    """
    if not isinstance(domain, str) or not isinstance(op_type, str) or not callable(translate):
        raise TypeError(f"expected a domain, an op type and a function, got {domain!r}, {op_type!r}, {translate!r}")
    _TABLE["" if domain == "ai.onnx" else domain, op_type] = ("registered", translate)


def translate(model: ir.Model) -> Counter[tuple[str, str]]:
    """Rewrite every node that the table knows, in subgraphs too. Returns the count of each (dialect, op type)."""
    found: Counter[tuple[str, str]] = Counter()
    for node in graphs.all_nodes(model.graph):
        if graphs.is_ours(node):
            found["oddconv", node.op_type] += 1
        elif entry := _TABLE.get((node.domain, node.op_type)):
            dialect, function = entry
            if _rewrite(node, function, vendors=dialect not in ("ONNX", "registered")):
                found[node.meta.get("dialect", dialect), node.op_type] += 1
    nvidia.finish(model.graph)
    for node in graphs.all_nodes(model.graph):  # those that a registered translation wrote
        if graphs.is_standard(node, "DeformConv"):
            _rewrite(node, standard.deform_conv)
        elif node.domain == graphs.EXTENSIONS:
            model.opset_imports.setdefault(graphs.EXTENSIONS, 1)
        elif graphs.is_ours(node) and "source" in node.meta:
            needed = schema.first_version(node.op_type, graphs.attributes(node))
            model.opset_imports[schema.DOMAIN] = max(model.opset_imports.get(schema.DOMAIN, 0), needed)
    return found


def claim_transposed(candidates: Iterable[ir.Node]) -> Counter[tuple[str, str]]:
    """Move the depthwise `ConvTranspose` nodes to our domain. Telling which they are takes inferred shapes."""
    found = [node for node in candidates if graphs.is_standard(node, "ConvTranspose")]
    return Counter(("ONNX", node.op_type) for node in found if _rewrite(node, standard.conv_transpose))


def claim_attention(candidates: Iterable[ir.Node]) -> Counter[tuple[str, str]]:
    """Move the deformable attention that we exported as standard nodes to our domain."""
    marked = [
        node for node in candidates if schema.ATTENTION_MARK in node.metadata_props and node.op_type == "Transpose"
    ]
    return Counter(("ONNX", "DeformAttention") for node in marked if _rewrite(node, attention.exported))


def _rewrite(node: ir.Node, function: Translation, vendors: bool = False) -> bool:
    """Replace a node by its translation, and say whether there was one.

    If the node is a vendor's, `function` must read each of its attributes through `Fields`.
    """
    b = Builder(graphs.owner(node), node)
    with graphs.blaming(graphs.label(node)):
        result = function(b, node)
        if result is None:
            return False
        values = [result] if isinstance(result, ir.Value) else result
        if not isinstance(values, Sequence) or not all(isinstance(value, ir.Value | None) for value in values):
            raise TypeError(f"its translation must return values of the graph, got {result!r}")
        for new, old in zip(values, node.outputs, strict=False):
            if new is not None and new.type is None and new.producer() in b.added:
                new.type = old.type
                new.shape = old.shape
        for added in b.added:
            if graphs.is_ours(added):
                validation.check_node(added)
        if vendors:
            fields.Fields(node).refuse_unread()
        graphs.replace(node, values)
    for added in b.added:
        added.meta["source"] = node.meta.get("source", node.op_type)
        if graphs.is_ours(added) or added is b.added[-1]:
            added.name = node.name
    return True
