"""Attention under each of its names, through both ONNX exporters and `torch.compile`."""

import importlib

import numpy as np
import onnxruntime
import pytest
import torch

import oddconv
import oddconv.torch
from tests.dense.test_attention import operands, with_grid_sample

SHAPES = [(6, 9), (3, 5)]
TURNED = [(9, 6), (5, 3)]
STARTS = (0, 54)
pytestmark = [
    pytest.mark.skipif(torch.__version__ < (2, 9), reason="needs the new exporter"),
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning"),
    pytest.mark.usefixtures("installed"),
]
exporters = pytest.mark.parametrize("dynamo", [True, False], ids=["new", "old"])


def ours():
    return lambda value, shapes, starts, *rest: oddconv.torch.deform_attention(value, shapes, *rest)


def deformable_detr():
    extension = importlib.import_module("MultiScaleDeformableAttention")

    class Attend(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *tensors):
            ctx.save_for_backward(*tensors)
            return extension.ms_deform_attn_forward(*tensors, 64)

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, grad):
            value, locations, weights = extension.ms_deform_attn_backward(*ctx.saved_tensors, grad, 64)
            return value, None, None, locations, weights

    return lambda *tensors: Attend.apply(*tensors)


def mmcv_function():
    module = pytest.importorskip("mmcv.ops.multi_scale_deform_attn")
    return lambda *tensors: module.MultiScaleDeformableAttnFunction.apply(*tensors, 64)


def mmcv_for_cpus():
    module = pytest.importorskip("mmcv.ops.multi_scale_deform_attn")
    return lambda value, shapes, starts, *rest: module.multi_scale_deformable_attn_pytorch(value, shapes, *rest)


names = pytest.mark.parametrize("name", [ours, deformable_detr, mmcv_function, mmcv_for_cpus])


class Layer(torch.nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend = attend

    def forward(self, value, shapes, starts, locations, weights):
        return self.attend(value, shapes, starts, locations, weights)


def arguments(shapes=SHAPES, starts=STARTS, queries=5):
    value, locations, weights = operands(queries, shapes=shapes)
    return value, torch.tensor(shapes), torch.tensor(starts), locations, weights


def exported(attend, example, dynamo, folder):
    """Functions that run the file in onnxruntime and in oddconv."""
    inputs = ["value", "shapes", "starts", "locations", "weights"]
    path = str(folder / "model.onnx")
    torch.onnx.export(Layer(attend).eval(), example, path, input_names=inputs, dynamo=dynamo, verbose=False)
    session = onnxruntime.InferenceSession(path)
    model = oddconv.load(path)

    def feeds(tensors):
        return {info.name: tensors[inputs.index(info.name)].numpy() for info in model.inputs}

    return [
        lambda *tensors: session.run(None, feeds(tensors))[0],
        lambda *tensors: next(iter(model.run(feeds(tensors)).values())),
    ]


@exporters
@names
def test_an_export_follows_the_sizes_that_it_is_given(name, dynamo, tmp_path):
    value, shapes, starts, locations, weights = arguments(TURNED)
    expected = with_grid_sample(value, locations, weights, TURNED)
    for run in exported(name(), arguments(), dynamo, tmp_path):
        np.testing.assert_allclose(run(value, shapes, starts, locations, weights), expected, atol=1e-4)
        if name in (deformable_detr, mmcv_function):
            with pytest.raises(Exception, match=r"Split|Reshape|positive"):
                run(value, shapes, starts - 1, locations, weights)


@exporters
def test_an_export_in_float16_keeps_its_locations(dynamo, tmp_path):
    shapes = [(2, 900)]
    value, *rest = arguments(shapes, [0])
    expected = with_grid_sample(value.half().float(), *rest[2:], shapes)
    rest[2][:, 0] = torch.nan  # which samples nothing
    expected[:, 0] = 0
    example = (value.half(), *rest)

    def attend(value, sizes, starts, locations, weights):
        return oddconv.torch.deform_attention(value, shapes, locations, weights)

    for run in exported(attend, example, dynamo, tmp_path):
        found = run(*example)
        assert found.dtype == np.float16
        np.testing.assert_allclose(found, expected, atol=5e-3)


@names
def test_one_compiled_graph_with_its_gradients(name):
    torch.compiler.reset()
    compiled = torch.compile(Layer(name()), fullgraph=True, backend="aot_eager")
    value, shapes, starts, locations, weights = arguments()
    leaves = [x.requires_grad_() for x in (value, locations, weights)]
    outs = compiled(value, shapes, starts, locations, weights), with_grid_sample(*leaves, SHAPES)
    found, expected = ((out, torch.autograd.grad(out.square().sum(), leaves)) for out in outs)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
    if name in (deformable_detr, mmcv_function):
        with pytest.raises(RuntimeError, match="level_start_index"):
            compiled(value, shapes, starts - 1, locations, weights)
