"""The plug-in nodes of BEVFormer's TensorRT export, against PyTorch, torchvision and NumPy."""

import numpy as np
import onnx
import pytest
import torch
import torchvision
from torch.nn import functional
from torchvision.transforms import InterpolationMode
from torchvision.transforms.functional import rotate

import oddconv
from oddconv.models import conversion
from tests.dense.test_attention import with_grid_sample
from tests.models.graphs import assert_gives, floats, save

TYPES = {"float32": "float", "float16": "float16", "int32": "int32"}
variants = pytest.mark.parametrize(("end", "dtype"), [("", np.float32), ("2", np.float16)], ids=["float32", "float16"])


def check(folder, node, inputs, expected, before="", **constants):
    """In opset 13, and behind other nodes, so that the file tells no operand's dtype or shape."""
    declared = ", ".join(f"{TYPES[x.dtype.name]}{list(x.shape) or ''} {name}_in" for name, x in inputs.items())
    body = " ".join(f"{name} = Identity({name}_in)" for name in inputs)
    dtype = next(iter(inputs.values())).dtype.name
    text = f"({declared}) => ({TYPES[dtype]}{list(expected.shape)} y) {{ {body} {before} y = {node} }}"
    path = save(folder, text, 13, constants)
    feeds = {f"{name}_in": x for name, x in inputs.items()}
    assert_gives(path, feeds, expected, share=1e-3 if dtype == "float16" else 1e-5)
    assert {entry.domain for entry in onnx.load_from_string(conversion.convert(path)).opset_import} == {""}
    return path, feeds


def arrays(dtype, **shapes):
    return {name: x.astype(dtype) for name, x in floats(**shapes).items()}


def tensors(inputs):
    return [torch.tensor(x).double() for x in inputs.values()]


@variants
@pytest.mark.parametrize(("anchors", "before"), [(1, ""), (2, ""), (2, "logits = Softmax<axis = 3>(raw)")])
def test_attention(anchors, before, end, dtype, tmp_path):
    """Older exports have the softmax in the graph."""
    shapes = [(50, 9), (3, 5)]
    name = "raw" if before else "logits"
    sizes = {"value": (2, 465, 3, 4), "centres": (2, 5, 1, 2 * anchors), "offsets": (2, 5, 3, 16), name: (2, 5, 3, 8)}
    inputs = arrays(dtype, **sizes)
    inputs["centres"] %= 1
    value, centres, offsets, logits = tensors(inputs)
    moves = offsets.view(2, 5, 3, 2, 4, 2) / torch.tensor(shapes).flip(1)[:, None]
    locations = centres.view(2, 5, 1, 1, anchors, 2)[..., torch.arange(4) % anchors, :] + moves
    expected = with_grid_sample(value, locations, logits.softmax(3).view(2, 5, 3, 2, 4), shapes).view(2, 5, 3, 4)
    node = f"MultiScaleDeformableAttnTRT{end}(value, shapes, centres, offsets, logits)"
    path, feeds = check(tmp_path, node, inputs, expected, before, shapes=np.int32(shapes))
    assert [choice.key.op for choice in oddconv.explain(oddconv.load(path).run, feeds)] == ["deformable_attention"]


@variants
def test_deformable_convolution(end, dtype, tmp_path):
    inputs = arrays(dtype, x=(1, 4, 7, 6), offset=(1, 36, 4, 8), mask=(1, 18, 4, 8), w=(6, 2, 3, 3), b=(6,))
    x, offset, mask, weight, bias = tensors(inputs)
    expected = torchvision.ops.deform_conv2d(x, offset, weight, bias, (2, 1), (1, 2), 1, mask)
    window = "stride = [2, 1], padding = [1, 2], dilation = [1, 1], groups = 2, deform_groups = 2"
    check(tmp_path, f"ModulatedDeformableConv2dTRT{end}<{window}>(x, offset, mask, w, b)", inputs, expected)


@variants
@pytest.mark.parametrize(
    ("rank", "mode", "border", "align"), [(2, 0, 0, 0), (2, 1, 2, 1), (2, 2, 1, 0), (2, 2, 2, 1), (3, 0, 1, 1)]
)
def test_grid_samplers(rank, mode, border, align, end, dtype, tmp_path):
    inputs = arrays(dtype, x=(2, 3, *(4, 5, 6)[:rank]), grid=(2, rank, *(3, 7, 2)[:rank]))
    inputs["grid"] *= 8
    x, grid = tensors(inputs)
    modes = ("bilinear", "nearest", "bicubic")[mode], ("zeros", "border", "reflection")[border]
    expected = functional.grid_sample(x, grid.movedim(1, -1) / 10, *modes, bool(align))
    settings = f"interpolation_mode = {mode}, padding_mode = {border}, align_corners = {align}"
    check(tmp_path, f"GridSampler{rank}DTRT{end}<{settings}>(x, grid)", inputs, expected)


@variants
@pytest.mark.parametrize(("mode", "angle"), [(0, 31.5), (1, [-112.25])])
def test_rotation(mode, angle, end, dtype, tmp_path):
    inputs = arrays(dtype, image=(3, 9, 14)) | {"angle": np.array(angle, dtype), "centre": np.array([5, 3.5], dtype)}
    how = (InterpolationMode.BILINEAR, InterpolationMode.NEAREST)[mode]
    expected = rotate(tensors(inputs)[0], inputs["angle"].item(), how, center=[5, 3.5])
    check(tmp_path, f"RotateTRT{end}<interpolation = {mode}>(image, angle, centre)", inputs, expected)


@pytest.mark.parametrize("shape", [(3, 3), (2, 3, 4, 4)], ids=str)
def test_inverse(shape, tmp_path):
    """The first pivot is 0, as in a camera's matrix, which swaps axes."""
    x = floats(x=shape)["x"] / 4 + np.roll(np.eye(shape[-1], dtype=np.float32), 1, 0) * 2
    x[..., 0, 0] = 0
    check(tmp_path, "InverseTRT(x)", {"x": x}, np.linalg.inv(x.astype(np.float64)))


@variants
def test_dot_product_attention(end, dtype, tmp_path):
    inputs = arrays(dtype, q=(2, 5, 8), k=(2, 7, 8), v=(2, 7, 8))
    check(tmp_path, f"QKVTRT{end}(q, k, v)", inputs, functional.scaled_dot_product_attention(*tensors(inputs)))


@variants
@pytest.mark.parametrize("counts", [[3, 0, 1, 6], [0, 0, 0, 0]], ids=["padded", "empty"])
def test_pooling_into_the_birds_eye_view(counts, end, dtype, tmp_path):
    rng = np.random.default_rng(0)
    inputs = arrays(dtype, depth=(2, 3, 2, 2), features=(2, 2, 2, 5))
    lists = {"d": rng.integers(0, 24, 14), "f": rng.integers(0, 8, 14), "cells": np.repeat([11, 4, 7, 0], [3, 1, 6, 4])}
    lists |= {"starts": [0, 0, 3, 4], "counts": counts}
    expected = np.zeros((12, 5))
    for point in range(sum(counts)):
        scale = float(inputs["depth"].flat[lists["d"][point]])
        expected[lists["cells"][point]] += scale * inputs["features"].reshape(8, 5)[lists["f"][point]].astype(float)
    inputs |= {name: np.int32(x) for name, x in lists.items()}
    node = f"BEVPoolV2TRT{end}<out_height = 3, out_width = 4>({', '.join(inputs)})"
    check(tmp_path, node, inputs, expected.reshape(1, 3, 4, 5))
