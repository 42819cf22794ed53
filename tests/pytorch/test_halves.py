"""Half types on a CPU: read where they lie, summed in float32, and multiplied in pairs where the processor can."""

import numpy as np
import pytest
import torch
from llvmlite import binding, ir

import oddconv.torch
from oddconv.kernels.cpu.compiler import deferred, halves
from oddconv.kernels.cpu.runtime import machine
from oddconv.kernels.gpu.frames import TensorFrame
from oddconv.torch import sparse
from tests.pytorch.nets import GRID, cloud


def deformable(order):
    def layer(x, offset, weight, mask):
        return oddconv.torch.deform_conv2d(x.contiguous(memory_format=order), offset, weight, padding=1, mask=mask)

    return layer, [(2, 38, 7, 9), (2, 36, 7, 9), (20, 38, 3, 3), (2, 18, 7, 9)]


def transposed(order):
    def layer(x, weight):
        return oddconv.torch.depthwise_conv_transpose2d(x.contiguous(memory_format=order), weight, stride=2, padding=1)

    return layer, [(2, 19, 7, 21), (19, 1, 4, 4)]


def sparse_layer():
    indices, module = cloud(300)[1], sparse.SubMConv3d(22, 22, 3, bias=False)

    def layer(features, weight):
        x = sparse.SparseConvTensor(features, indices, GRID, 2)
        return torch.func.functional_call(module, {"weight": weight}, x).features

    return layer, [(len(indices), 22), module.weight.shape]


LAYERS = {
    "deformable": lambda: deformable(torch.contiguous_format),
    "deformable, channels-last": lambda: deformable(torch.channels_last),
    "transposed": lambda: transposed(torch.contiguous_format),
    "transposed, channels-last": lambda: transposed(torch.channels_last),
    "sparse": sparse_layer,
}


def results(layer, inputs, dtype):
    leaves = [x.to(dtype).requires_grad_() for x in inputs]
    out = layer(*leaves)
    grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(dtype)
    return [out, *torch.autograd.grad(out, leaves, grad)]


def inputs_of(shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).bfloat16() for shape in shapes]


@pytest.mark.parametrize("name", LAYERS)
def test_bfloat16_is_the_float32_result_rounded_once_and_no_large_operand_is_copied(name, monkeypatch):
    layer, shapes = LAYERS[name]()
    inputs, copied, dense = inputs_of(shapes), [], TensorFrame.dense
    monkeypatch.setattr(TensorFrame, "dense", lambda self, x, *how: copied.append(x.shape) or dense(self, x, *how))
    with machine.forced(machine.host()._replace(bfloat16_dot=False)):
        expected = results(layer, inputs, torch.float32)
        for actual, exact in zip(results(layer, inputs, torch.bfloat16), expected, strict=True):
            torch.testing.assert_close(actual, exact.bfloat16(), rtol=0, atol=0)
    assert set(copied) <= {(19, 1, 4, 4)}


@pytest.mark.parametrize("name", ["transposed", "sparse"])
def test_float16_is_the_float32_result_rounded_once(name):
    layer, shapes = LAYERS[name]()
    inputs = [x.half() for x in inputs_of(shapes)]
    exact = layer(*(x.float() for x in inputs))
    torch.testing.assert_close(layer(*inputs), exact.half(), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["deformable", "sparse"])
def test_the_product_of_pairs(name):
    """Without the instruction, it is spelt out. Samples are rounded, which costs another half unit."""
    layer, shapes = LAYERS[name]()
    inputs = inputs_of(shapes)
    expected = results(layer, inputs, torch.float32)
    with machine.forced(machine.host()._replace(bfloat16_dot=True)):
        for actual, exact in zip(results(layer, inputs, torch.bfloat16), expected, strict=True):
            torch.testing.assert_close(actual.float(), exact, rtol=0, atol=2**-7 * exact.abs().max().item())
        assert torch.equal(results(layer, inputs, torch.float32)[0], expected[0])


def test_rounding_at_ties_overflow_and_nan():
    values = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, -1 - 2**-8 - 2**-20, 3.4e38, torch.inf, torch.nan, 1e-40, 0.0])
    values = torch.cat([values, torch.from_numpy(np.array([0x7FFFFFFF], np.uint32).view(np.float32))])
    x, weight = torch.ones(1, len(values), 1, 1, dtype=torch.bfloat16), values.view(-1, 1, 1, 1)
    out = oddconv.torch.depthwise_conv_transpose2d(x, weight)
    torch.testing.assert_close(out.flatten(), values.bfloat16(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("triple", "processor", "features", "lanes", "instruction"),
    [
        ("x86_64-linux-gnu", "sapphirerapids", {"avx512bf16"}, 16, "vdpbf16ps"),
        ("aarch64-linux-gnu", "neoverse-v1", {"neon", "bf16"}, 4, "bfdot"),
    ],
)
def test_the_instruction_is_emitted(triple, processor, features, lanes, instruction):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    try:
        target = binding.Target.from_triple(triple)
    except RuntimeError:
        pytest.skip(f"this llvmlite cannot compile for {triple}")
    module, kind = ir.Module(), ir.VectorType(ir.FloatType(), lanes)
    function = ir.Function(module, ir.FunctionType(kind, [kind] * 3), "dot")
    builder = ir.IRBuilder(function.append_basic_block())
    builder.ret(halves.emit_dot(builder, *function.args))
    operations = ir.Module()
    deferred.define(operations, list(module.globals), frozenset(features))
    parsed = binding.parse_assembly(str(module))
    parsed.link_in(binding.parse_assembly(str(operations)))
    parsed.verify()
    assert instruction in target.create_target_machine(processor).emit_assembly(parsed)
