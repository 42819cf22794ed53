"""Deformable attention against `grid_sample`, on arrays and tensors, and through files."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper
from torch.nn import functional

import oddconv
import oddconv.torch
from oddconv.models import conversion

SHAPES = [(6, 9), (3, 5), (1, 2)]


def operands(queries=11, dtype=torch.float32, shapes=SHAPES):
    generator = torch.Generator().manual_seed(queries)
    value = torch.randn(2, sum(h * w for h, w in shapes), 3, 32, generator=generator, dtype=dtype)
    locations = torch.rand(2, queries, 3, len(shapes), 2, 2, generator=generator, dtype=dtype) * 1.6 - 0.3
    return value, locations, torch.randn(locations.shape[:-1], generator=generator, dtype=dtype)


def with_grid_sample(value, locations, weights, shapes=SHAPES):
    out = 0
    for level, pixels in enumerate(value.split([h * w for h, w in shapes], 1)):
        for_each_head = [
            functional.grid_sample(
                pixels[:, :, head].mT.unflatten(2, shapes[level]),
                2 * locations[:, :, head, level] - 1,
                align_corners=False,
            )
            for head in range(value.shape[2])
        ]
        out = out + torch.einsum("hncqp,nqhp->nqhc", torch.stack(for_each_head), weights[:, :, :, level])
    return out.flatten(2)


class Attend(torch.nn.Module):
    def __init__(self, shapes=SHAPES):
        super().__init__()
        self.shapes = shapes

    def forward(self, value, locations, weights):
        return oddconv.torch.deform_attention(value, self.shapes, locations, weights)


@pytest.mark.parametrize("shapes", [SHAPES, torch.tensor(SHAPES)], ids=["list", "tensor"])
def test_values_and_gradients_are_those_of_grid_sample(shapes):
    leaves = [x.requires_grad_() for x in operands()]
    out, expected = Attend(shapes)(*leaves), with_grid_sample(*leaves)
    grad = torch.randn_like(out)
    ours, theirs = (torch.autograd.grad(each, leaves, grad) for each in (out, expected))
    torch.testing.assert_close((out, ours), (expected, theirs), rtol=1e-4, atol=1e-4)
    value, locations, weights = (x.detach().numpy() for x in leaves)
    np.testing.assert_array_equal(oddconv.deform_attention(value, SHAPES, locations, weights), out.detach())
    grads = oddconv.deform_attention_grad(grad.numpy(), value, SHAPES, locations, weights, wrt="locations")
    np.testing.assert_array_equal(grads.locations, ours[1])
    assert grads.value is grads.weights is None


def test_autocast_and_compile():
    value, locations, weights = operands()
    expected = with_grid_sample(value.bfloat16().float(), locations, weights)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(
            Attend()(value.bfloat16(), locations, weights), expected.bfloat16(), rtol=0.01, atol=1e-4
        )
    compiled = torch.compile(Attend(), fullgraph=True, dynamic=True, backend="aot_eager")
    for queries in (5, 7):
        leaves = [x.requires_grad_() for x in operands(queries)]
        ours, theirs = (torch.autograd.grad(each(*leaves).square().sum(), leaves) for each in (compiled, Attend()))
        torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("channels", [3, 8, 19, 48])
def test_a_channel_has_the_same_bits_in_a_head_of_any_width(channels):
    """A built library may not know the width, and so takes other vectors than `oddconv.load` does."""
    rng = np.random.default_rng(0)
    value = rng.standard_normal((1, 54, 2, 64), "f")
    samples = [(6, 9)], rng.random((1, 20, 2, 1, 4, 2), "f"), rng.random((1, 20, 2, 1, 4), "f")
    wide = oddconv.deform_attention(value, *samples).reshape(20, 2, 64)
    narrow = oddconv.deform_attention(value[..., :channels], *samples).reshape(20, 2, channels)
    np.testing.assert_array_equal(narrow, wide[..., :channels])


def test_locations_that_are_not_finite_sample_nothing():
    value, locations, weights = operands()
    locations[:, 0], locations[:, 1], locations[:, 2] = torch.nan, -torch.inf, 1e30
    out = Attend()(value, locations.requires_grad_(), weights)
    assert not out[:, :3].any() and out.isfinite().all()
    assert not torch.autograd.grad(out.sum(), locations)[0][:, :3].any()


@pytest.mark.parametrize(
    ("shapes", "error", "message"),
    [
        ([(6, 9), (3, 5), (2, 2)], ValueError, "which has 71; they have 73"),
        ([(6, 9), (-3, -5), (1, 2)], ValueError, "positive"),
        ([(6, 9), (17, 1)], ValueError, "locations must have shape"),
        ([(6.5, 9), (3, 5), (1, 2)], TypeError, "shapes must be"),
    ],
)
def test_bad_levels(shapes, error, message):
    with pytest.raises(error, match=message):
        Attend(shapes)(*operands())


def feeds(queries, shapes=SHAPES):
    return dict(
        zip(("value", "locations", "weights"), (x.numpy() for x in operands(queries, shapes=shapes)), strict=True)
    )


@pytest.mark.skipif(torch.__version__ < (2, 9), reason="needs the new exporter")
@pytest.mark.parametrize("shapes", [SHAPES, SHAPES[:1]], ids=["three levels", "one"])
def test_the_export_is_standard_and_the_runner_recognises_it(shapes, tmp_path):
    free = {1: torch.export.Dim("queries")}
    program = torch.onnx.export(Attend(shapes).eval(), operands(shapes=shapes), dynamic_shapes=({}, free, free))
    program.save(path := tmp_path / "model.onnx")
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    model, expected = oddconv.load(path), with_grid_sample(*operands(4, shapes=shapes), shapes)
    chosen = oddconv.explain(model.run, feeds(4, shapes))
    assert [choice.key.op for choice in chosen] == ["deformable_attention"]
    np.testing.assert_allclose(*model.run(feeds(4, shapes)).values(), expected, atol=1e-4)
    np.testing.assert_allclose(onnxruntime.InferenceSession(path).run(None, feeds(4, shapes))[0], expected, atol=1e-4)


def plug_in(path, domain, op, starts=(0, 54, 69)):
    names = ["value", "shapes", "starts", "locations", "weights"]
    graph = helper.make_graph(
        [helper.make_node(op, names, ["y"], domain=domain, im2col_step=64)],
        "attention",
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None] * x.ndim) for name, x in feeds(1).items()],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [None] * (3 + ("TRT" in op)))],
        [onnx.numpy_helper.from_array(np.int32(x), name) for name, x in (("shapes", SHAPES), ("starts", starts))],
    )
    opsets = [helper.make_opsetid(name, version) for name, version in {domain: 1, "": 13}.items()]
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=opsets), path)
    return path


@pytest.mark.parametrize(
    ("domain", "op", "shape"),
    [
        ("mmdeploy", "MMCVMultiScaleDeformableAttention", (2, 4, 96)),
        ("nvidia", "MultiscaleDeformableAttnPlugin_TRT", (2, 4, 3, 32)),
    ],
)
def test_plug_in_nodes_run_and_convert(domain, op, shape, tmp_path):
    path, expected = plug_in(tmp_path / "model.onnx", domain, op), with_grid_sample(*operands(4)).view(shape)
    np.testing.assert_allclose(oddconv.load(path).run(feeds(4))["y"], expected, atol=1e-4)
    standard = onnxruntime.InferenceSession(conversion.convert(path))
    np.testing.assert_allclose(standard.run(None, feeds(4))[0], expected, atol=1e-4)
    kept = onnx.load_from_string(conversion.convert(path, keep_ops=True))
    (ours,) = (opset for opset in kept.opset_import if opset.domain == "oddconv")
    assert ours.version == 2
    onnx.save(kept, path)
    np.testing.assert_allclose(oddconv.load(path).run(feeds(4))["y"], expected, atol=1e-4)
    ours.version = 1
    onnx.save(kept, path)
    with pytest.raises(ValueError, match="DeformAttention"):
        oddconv.load(path)
    with pytest.raises(ValueError, match="level_start_index"):
        oddconv.load(plug_in(path, domain, op, starts=(0, 50, 69)))


def test_level_starts_that_are_inputs_are_checked_in_each_run(tmp_path):
    model = onnx.load(path := plug_in(tmp_path / "model.onnx", "mmdeploy", "MMCVMultiScaleDeformableAttention"))
    del model.graph.initializer[1]
    model.graph.input.append(helper.make_tensor_value_info("starts", onnx.TensorProto.INT32, [3]))
    onnx.save(model, path)
    run = oddconv.load(path).run
    found = run({**feeds(4), "starts": np.int32([0, 54, 69])})["y"]
    np.testing.assert_allclose(found, with_grid_sample(*operands(4)), atol=1e-4)
    with pytest.raises(ValueError, match="level_start_index"):
        run({**feeds(4), "starts": np.int32([0, 50, 69])})


def test_float64_is_converted_in_float64(tmp_path):
    model = onnx.load(path := plug_in(tmp_path / "model.onnx", "mmdeploy", "MMCVMultiScaleDeformableAttention"))
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.elem_type = onnx.TensorProto.DOUBLE
    onnx.save(model, path)
    tensors = operands(4, torch.float64)
    inputs = dict(zip(feeds(4), (x.numpy() for x in tensors), strict=True))
    (found,) = onnxruntime.InferenceSession(conversion.convert(path)).run(None, inputs)
    np.testing.assert_allclose(found, with_grid_sample(*tensors), rtol=0, atol=1e-12)
