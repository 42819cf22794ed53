"""Reading a model file into a graph without local functions. Every size is checked before it is allocated."""

import logging
import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx
import onnx.inliner
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes.common import InlinePass

from oddconv.models.importers import files
from oddconv.models.onnx_tools import graphs

MAX_BYTES = 2**31 - 1  # of one protobuf message
MAX_NESTING = 16  # subgraphs inside subgraphs
MAX_CALL_DEPTH = 64  # local functions inside local functions
MAX_NODES = 1_000_000  # once local functions are written out

_CONVERSION_ERRORS = (
    RuntimeError,
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
    onnx.version_converter.ConvertError,
)
_PADDLE_SUFFIXES = (".pdmodel", ".json")
_TENSOR_FIELDS = ("float_data", "int32_data", "string_data", "int64_data", "double_data", "uint64_data")

# onnx-ir logs what it finds wrong with a graph. We raise an error for that, so its lines are not printed unasked.
logging.getLogger("onnx_ir").addHandler(logging.NullHandler())


def read(path: Path) -> ir.Model:
    """The model in a file, or in a folder that holds one."""
    path = locate(path)
    files.check_file(path, "the model")
    if path.suffix.lower() == ".pdiparams":
        raise ValueError(f"{path} holds only weights; pass the .pdmodel or .json file beside it")
    if path.suffix.lower() in _PADDLE_SUFFIXES:
        from oddconv.models.importers import paddle

        return paddle.read(path)
    with graphs.blaming(str(path)):
        return _read_onnx(path)


def locate(folder: Path) -> Path:
    """Resolve a folder to its one model file. A `.json` counts only beside its weights, or if nothing else does."""
    if not folder.is_dir():
        return folder
    paths = sorted(path for path in folder.iterdir() if path.suffix.lower() in (".onnx", *_PADDLE_SUFFIXES))
    certain = [path for path in paths if path.suffix.lower() != ".json" or path.with_suffix(".pdiparams").exists()]
    found = certain or paths
    if not found:
        raise ValueError(f"the folder {folder} holds no .onnx, .pdmodel or Paddle .json file")
    if len(found) > 1:
        raise ValueError(f"the folder {folder} holds several models, {[path.name for path in found]}; name one")
    return found[0]


def _read_onnx(path: Path) -> ir.Model:
    proto = _parse(path)
    _check_structure(proto)
    budget = MAX_BYTES - path.stat().st_size
    for tensor in _tensors(proto):
        with graphs.blaming(f"the tensor {tensor.name!r}"):
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                budget -= _load_side_file(tensor, path, budget)
            else:
                _check_inline(tensor)
    proto = _at_one_opset(proto)
    try:
        model = ir.serde.deserialize_model(proto)
        if model.functions:
            InlinePass()(model)
    except (RuntimeError, ValueError, TypeError, KeyError, IndexError) as error:  # onnx-ir's own derive from these
        raise ValueError(f"the graph is malformed: {graphs.root_cause(error)}") from error
    if _nesting(model.graph) > MAX_NESTING:
        raise ValueError(f"subgraphs are nested more than {MAX_NESTING} deep")
    return model


def _parse(path: Path) -> onnx.ModelProto:
    if path.stat().st_size > MAX_BYTES:
        raise ValueError("an ONNX file cannot be larger than 2 GiB")
    content = path.read_bytes()
    try:
        proto = onnx.ModelProto.FromString(content)
    except DecodeError:
        proto = onnx.ModelProto()
    if not proto.HasField("graph"):
        if content.startswith((b"PK\x03\x04", b"\x80")):
            raise ValueError("this is an archive or a pickled checkpoint, not a model; export it to ONNX first")
        raise ValueError(f"not an ONNX model, or one that is truncated, damaged or nested over {MAX_NESTING} deep")
    if not proto.opset_import:
        raise ValueError("the model names no opset; the file may be truncated")
    for holder in (proto, *proto.functions):
        for entry in holder.opset_import:  # type: ignore[attr-defined]
            entry.domain = "" if entry.domain == "ai.onnx" else entry.domain
    return proto


def _nested(node_list: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in node_list:
        yield node
        for graph in _subgraphs(node):
            yield from _nested(graph.node)


def _subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [graph for a in node.attribute for graph in ([a.g] if a.HasField("g") else a.graphs)]


def _nesting(graph: ir.Graph) -> int:
    return max((1 + _nesting(child) for node in graph for child in graphs.subgraphs(node)), default=0)


def _check_structure(proto: onnx.ModelProto) -> None:
    """Refuse local functions that call themselves, or that would grow without bound when written out."""
    bodies = {(f.domain, f.name, f.overload): f.node for f in proto.functions}
    measured: dict[tuple[str, str, str], tuple[int, int]] = {}

    def measure(body: Iterable[onnx.NodeProto], depth: int) -> tuple[int, int]:
        """The number of nodes that a body becomes, and the depth of the calls in it."""
        count = deepest = 0
        for node in _nested(body):
            key = (node.domain, node.op_type, node.overload)
            if key in bodies and key not in measured:
                measured[key] = measure(bodies[key], depth + 1) if depth < MAX_CALL_DEPTH else (0, 0)
            inner_count, inner_depth = measured.get(key, (0, -1))
            count = count + 1 + inner_count
            deepest = max(deepest, inner_depth + 1)
        return count, deepest

    count, depth = measure(proto.graph.node, 0)
    if depth > MAX_CALL_DEPTH:
        raise ValueError(f"local functions call themselves, or are nested more than {MAX_CALL_DEPTH} deep")
    if count > MAX_NODES:
        raise ValueError(f"the graph has {count:,} nodes with its functions written out; the limit is {MAX_NODES:,}")


def _at_one_opset(proto: onnx.ModelProto) -> onnx.ModelProto:
    """Bring local functions to the model's opset. They are converted only if one of their ops differs there."""
    opsets = {entry.domain: entry.version for entry in proto.opset_import}
    differing = []
    for function in proto.functions:
        for entry in function.opset_import:
            own = entry.version
            common = opsets.setdefault(entry.domain, entry.version)
            used = {node.op_type for node in _nested(function.node) if node.domain == entry.domain}
            if all(_since(op, entry.domain, own) == _since(op, entry.domain, common) for op in used):
                entry.version = common
            else:
                differing.append(f"the local function {function.name!r} from opset {own} to the model's {common}")
    if not differing:
        return proto
    try:
        return onnx.inliner.inline_local_functions(onnx.shape_inference.infer_shapes(proto), convert_version=True)
    except _CONVERSION_ERRORS as error:
        raise ValueError(f"ONNX cannot convert {differing[0]}; export both at one opset ({error})") from error


def _since(op_type: str, domain: str, opset: int) -> int | None:
    """The opset that last changed an op, if ONNX defines it."""
    known = onnx.defs.has(op_type, opset, domain)
    return onnx.defs.get_schema(op_type, opset, domain).since_version if known else None


def _tensors(proto: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Every stored tensor: initialisers and attributes, in subgraphs and functions too."""
    every_node = [*_nested(proto.graph.node), *(node for f in proto.functions for node in _nested(f.node))]
    for graph in (proto.graph, *(graph for node in every_node for graph in _subgraphs(node))):
        if graph.sparse_initializer:
            raise ValueError("sparse initialisers are not supported; store those weights densely")
        yield from graph.initializer
    defaults = [attribute for function in proto.functions for attribute in function.attribute_proto]
    for attribute in (*(a for node in every_node for a in node.attribute), *defaults):
        yield from [attribute.t] if attribute.HasField("t") else attribute.tensors


def _declared_bytes(tensor: onnx.TensorProto) -> int:
    if min(tensor.dims, default=0) < 0:
        raise ValueError(f"its shape {list(tensor.dims)} is negative")
    return -(-math.prod(tensor.dims) * ir.DataType(tensor.data_type).bitwidth // 8)


def _check_inline(tensor: onnx.TensorProto) -> None:
    """Raise ValueError unless a tensor holds as much data as its shape declares."""
    if tensor.HasField("raw_data"):
        held = len(tensor.raw_data)
        needed = _declared_bytes(tensor)
        unit = "bytes"
    elif ir.DataType(tensor.data_type) in graphs.NUMERIC:
        held = sum(len(getattr(tensor, f)) for f in _TENSOR_FIELDS)
        needed = math.prod(tensor.dims)
        unit = "values"
    else:
        return  # ONNX Runtime checks the packed and string types, which nothing here reads
    if held != needed:
        raise ValueError(f"its shape {list(tensor.dims)} needs {needed:,} {unit}, but the file holds {held:,}")


def _load_side_file(tensor: onnx.TensorProto, model_path: Path, budget: int) -> int:
    """Move a tensor's bytes from its side file into the tensor, and return their number."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = str(entries.get("location", ""))
    needed = _declared_bytes(tensor)
    path = model_path.parent / location
    # A model that is itself a link, as in a download cache, may link its side file to the same place.
    folders = (model_path.parent.resolve(), model_path.resolve().parent)
    if Path(location).is_absolute() or not any(path.resolve().is_relative_to(folder) for folder in folders):
        raise ValueError(f"its side file {location!r} lies outside the model's folder; move it there")
    files.check_file(path, "its side file")
    offset = int(entries.get("offset") or 0)
    length = int(entries.get("length") or needed)
    if length != needed:
        raise ValueError(f"its shape {list(tensor.dims)} needs {needed:,} bytes, but it declares {length:,}")
    if not 0 <= offset <= path.stat().st_size - needed:
        raise ValueError(
            f"it needs {needed:,} bytes at offset {offset:,}, but its side file {path} has only "
            f"{path.stat().st_size:,}; the file is truncated, or belongs to another model"
        )
    if needed > budget:
        raise ValueError("with it the weights pass 2 GiB, which is the limit")
    with path.open("rb") as file:
        file.seek(offset)
        tensor.raw_data = file.read(needed)
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")
    return needed
