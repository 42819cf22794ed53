"""The compiled modules that `install` serves, through mmcv's own Python and as OpenPCDet and others call them."""

import importlib
import sys
import types

import pytest
import torch
import torchvision

import oddconv.torch
from tests.dense.test_attention import SHAPES, operands, with_grid_sample

BOXES = torch.tensor(
    [[0, 0, 0, 4, 2, 2, 0], [1, 0, 0, 4, 2, 2, 0], [0, 1.5, 0, 4, 2, 2, torch.pi / 2], [9, 9, 0, 1, 1, 1, 1]]
)
STARTS = torch.tensor([0, 54, 69])


@pytest.fixture
def ops(installed):
    pytest.importorskip("mmcv")
    return importlib.import_module("mmcv.ops")


@pytest.fixture
def client(installed, tmp_path, monkeypatch):
    """Imports a module of a package that has just these files."""
    monkeypatch.syspath_prepend(tmp_path)
    packages = set()

    def load(name, files):
        for path, text in files.items():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_text(text)
        importlib.invalidate_caches()
        packages.add(name.partition(".")[0])
        return importlib.import_module(name)

    yield load
    for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
        del sys.modules[name]


def assert_same_with_gradients(ours, theirs, leaves):
    outs = [function(*(x.requires_grad_() for x in leaves)) for function in (ours, theirs)]
    grad = torch.randn_like(outs[0])
    torch.testing.assert_close(*((out, torch.autograd.grad(out, leaves, grad)) for out in outs), rtol=1e-4, atol=1e-4)


def test_mmcvs_attention_on_both_of_its_paths(ops):
    module, shapes = ops.multi_scale_deform_attn, torch.tensor(SHAPES)

    def compiled(value, locations, weights, starts=STARTS):
        return module.MultiScaleDeformableAttnFunction.apply(value, shapes, starts, locations, weights, 64)

    def on_a_cpu(value, locations, weights):
        return module.multi_scale_deformable_attn_pytorch(value, shapes, locations, weights)

    for function in (compiled, on_a_cpu):
        assert_same_with_gradients(function, with_grid_sample, operands())
        assert [choice.key.op for choice in oddconv.explain(function, *operands())] == ["deformable_attention"]
    with pytest.raises(ValueError, match="level_start_index"):
        compiled(*operands(), starts=STARTS + 1)


def test_deformable_detrs_extension(client):
    extension, leaves = client("MultiScaleDeformableAttention", {}), [x.requires_grad_() for x in operands()]
    expected = with_grid_sample(*leaves)
    arguments = leaves[0].detach(), torch.tensor(SHAPES), STARTS, leaves[1].detach(), leaves[2].detach()
    grads = extension.ms_deform_attn_backward(*arguments, expected.detach(), 64)
    torch.testing.assert_close(grads, torch.autograd.grad(expected, leaves, expected), rtol=1e-3, atol=1e-3)


def test_accelerate_swaps_hugging_faces_two_forms_of_the_core():
    module = types.ModuleType("transformers.models.example.modeling_example")
    source = """
class MultiScaleDeformableAttention(Module):
    def forward(self, *arguments):
        raise AssertionError

class Layer(Module):
    def forward(self, value, locations, weights, scale=2):
        return scale * multi_scale_deformable_attention(value, SHAPES, locations, weights)
"""
    vars(module).update(Module=torch.nn.Module, SHAPES=SHAPES, multi_scale_deformable_attention=None)
    exec(source, vars(module))
    core, layer = oddconv.torch.accelerate(
        torch.nn.ModuleList([module.MultiScaleDeformableAttention(), module.Layer()])
    )
    value, locations, weights = operands()
    expected = with_grid_sample(value, locations, weights)
    torch.testing.assert_close(core(value, None, SHAPES, None, locations, weights, 64), expected, rtol=0, atol=1e-4)
    torch.testing.assert_close(layer(value, locations, weights), 2 * expected, rtol=0, atol=1e-4)


def test_mmcvs_boxes(ops):
    flat, scores = BOXES[:, [0, 1, 3, 4, 6]], torch.tensor([0.5, 0.9, 0.7, 0.1])
    torch.testing.assert_close(ops.box_iou_rotated(flat[:1], flat), torch.tensor([[1, 6 / 10, 3 / 13, 0]]))
    torch.testing.assert_close(ops.box_iou_rotated(flat[:2], flat[1:3], "iof", True), torch.tensor([6 / 8, 3 / 8]))
    slanted = torch.tensor([[0, 0, 8, 1, torch.pi / 4], [2, 2, 0.5, 0.5, 0]])
    assert ops.box_iou_rotated(slanted[:1], slanted[1:]) > 0 == ops.box_iou_rotated(*slanted.split(1), clockwise=False)
    assert ops.nms_rotated(flat, scores, 0.5)[1].tolist() == ops.nms3d(BOXES, scores, 0.5).tolist() == [1, 2, 3]
    assert ops.nms3d(BOXES, scores, 0.2).tolist() == [1, 3]
    assert ops.nms3d_normal(BOXES, scores, 0.2).tolist() == [1, 2, 3]
    points = torch.tensor([[[2.5, 0, 1.9], [2.5, 0, -0.1], [0, 0.9, 0]]])
    assert ops.points_in_boxes_cpu(points, BOXES[None]).tolist() == [[[0, 1, 0, 0], [0, 0, 0, 0], [1, 1, 1, 0]]]
    first = torch.zeros(1, 3, dtype=torch.int32)
    sys.modules["mmcv._ext"].points_in_boxes_part_forward(BOXES[None], points, first)
    assert first.tolist() == [[1, -1, 0]]


def test_a_bare_clone_of_openpcdet(client):
    files = {
        "pcdet/__init__.py": "from .version import __version__",
        "pcdet/ops/iou3d_nms/utils.py": "from . import iou3d_nms_cuda",
        "pcdet/ops/roiaware_pool3d/utils.py": "from . import roiaware_pool3d_cuda",
    }
    overlap = client("pcdet.ops.iou3d_nms.utils", files).iou3d_nms_cuda
    pool = client("pcdet.ops.roiaware_pool3d.utils", {}).roiaware_pool3d_cuda
    keep, areas, ious = torch.zeros(4, dtype=torch.int64), torch.zeros(3, 1), torch.zeros(1, 4)
    assert keep[: overlap.nms_gpu(BOXES, keep, 0.5)].tolist() == [0, 2, 3]
    overlap.boxes_aligned_overlap_bev_gpu(BOXES[:3], BOXES[1:], areas)
    overlap.boxes_iou_bev_cpu(BOXES[:1], BOXES, ious)
    torch.testing.assert_close((areas[:, 0], ious[0]), (torch.tensor([6.0, 3, 0]), torch.tensor([1, 0.6, 3 / 13, 0])))
    points, inside, first = (
        torch.tensor([[-2.005, 0, -1], [-2, 0, 0]]),
        torch.zeros(1, 2).int(),
        torch.zeros(1, 2).int(),
    )
    pool.points_in_boxes_cpu(BOXES[:1], points, inside)
    pool.points_in_boxes_gpu(BOXES[None], points[None], first)
    assert (inside.tolist(), first.tolist()) == ([[1, 1]], [[-1, 0]])
    with pytest.raises(NotImplementedError, match=r"of_a_fork of pcdet.ops.roiaware_pool3d"):
        pool.of_a_fork()


def test_openpcdet_gets_numpys_removed_aliases(client):
    name = "pcdet.models.backbones_2d.base_bev_backbone"
    text = "import numpy as np\ndef stride(x): return np.round(1 / x).astype(np.int)"
    assert client(name, {name.replace(".", "/") + ".py": text}).stride(0.5) == 2
    assert "int" not in vars(sys.modules["numpy"])


def test_dsvt_gets_a_boolean_mask(client):
    name = "pcdet.models.backbones_3d.dsvt"
    text = "class Stage_ReductionAtt_Block:\n    def forward(self, x, key_padding_mask): return x[key_padding_mask]"
    block = client(name, {name.replace(".", "/") + ".py": text}).Stage_ReductionAtt_Block()
    assert block.forward(torch.tensor([5, 6, 7]), torch.tensor([0, 0, 1]).int()).tolist() == [7]


def test_a_module_that_is_present_is_left_alone(client):
    assert client("DCNv3", {"DCNv3.py": "theirs = True"}).theirs is True


ROIS = torch.tensor([[1, -3, 2, 30, 25], [0, 4.5, 3, 9, 8.2], [1, 20, 10, 60, 40]])


@pytest.mark.parametrize("ratio", [0, 2])
def test_roi_align_and_deformable_pooling(ops, ratio):
    image, offset = torch.randn(2, 64, 12, 16), torch.randn(3, 2, 2, 3)

    def aligned(image):
        return torchvision.ops.roi_align(image, ROIS, (2, 3), 0.5, ratio, aligned=True)

    def bin_by_bin(image, offset):
        """A moved bin is a RoI of its own."""
        sizes, places = ROIS[:, 3:] - ROIS[:, 1:3], torch.cartesian_prod(torch.arange(2), torch.arange(3)).flip(1)
        bins = (sizes / torch.tensor([3, 2]))[:, None]
        starts = ROIS[:, None, 1:3] + places * bins + 0.1 * sizes[:, None] * offset.flatten(2).mT
        rois = torch.cat([ROIS[:, None, :1].expand(3, 6, 1), starts, starts + bins], 2).flatten(0, 1)
        return (
            torchvision.ops.roi_align(image, rois.to(image), 1, 0.5, ratio, aligned=True)
            .view(3, 2, 3, -1)
            .movedim(3, 1)
        )

    def pooled(image, offset=None):
        return ops.deform_roi_pool(image, ROIS, offset, (2, 3), 0.5, ratio, 0.1)

    assert_same_with_gradients(
        lambda image: ops.roi_align(image, ROIS, (2, 3), 0.5, ratio, "avg", True), aligned, [image]
    )
    assert_same_with_gradients(pooled, aligned, [image])
    if ratio:  # otherwise rounding a bin's size can change its number of samples
        assert_same_with_gradients(
            lambda image: pooled(image, offset), lambda image: bin_by_bin(image, offset), [image]
        )
    leaves = [image[:, :3].detach().double().requires_grad_(), offset.double().requires_grad_()]
    assert torch.autograd.gradcheck(pooled, leaves, fast_mode=True)


def test_plain_nms_and_the_focal_loss(ops):
    corners, scores = torch.tensor([[0.0, 0, 2, 2], [1, 0, 3, 2]]), torch.tensor([0.2, 0.8])
    assert [ops.nms(corners, scores, 0.4, offset)[1].tolist() for offset in (0, 1)] == [[1, 0], [1]]
    target = torch.tensor([0, 3, 2, 1])
    assert_same_with_gradients(
        lambda logits: ops.sigmoid_focal_loss(logits, target, 1.5, 0.3, None, "none"),
        lambda logits: torchvision.ops.sigmoid_focal_loss(logits, torch.eye(4)[target, :3], 0.3, 1.5),
        [4 * torch.randn(4, 3)],
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_voxels(ops, dtype):
    points = torch.tensor(
        [[2.5, 0.5, 1.1, 1], [9, 0, 0, 2], [0.5, 1.5, 0, 3], [2.1, 0.1, 1, 4], [2.2, 0, 1, 5]], dtype=dtype
    )
    voxels, cells, counts = ops.Voxelization([1, 1, 1], [0, 0, 0, 4, 4, 4], 2)(points)
    assert (cells.tolist(), counts.tolist()) == ([[1, 0, 2], [0, 1, 0]], [2, 1])
    torch.testing.assert_close(voxels, torch.stack([points[[0, 3]], points[[2, 2]] * torch.tensor([[1], [0]])]))
    coords = ops.Voxelization([1, 1, 1], [0, 0, 0, 4, 4, 4], -1)(points)
    assert coords.tolist() == [[1, 0, 2], [-1, -1, -1], [0, 1, 0], [1, 0, 2], [1, 0, 2]]
    features = torch.tensor([[-2.0], [9], [-7], [-1], [-1]], dtype=dtype, requires_grad=True)
    for reduce, values, grads in [
        ("max", [-7, -1], [0, 0, 1, 3, 0]),
        ("sum", [-7, -4], [3, 0, 1, 3, 3]),
        ("mean", [-7, -4 / 3], [1, 0, 1, 1, 1]),
    ]:
        out, cells = ops.dynamic_scatter(features, coords, reduce)
        assert cells.tolist() == [[0, 1, 0], [1, 0, 2]]
        assert out[:, 0].tolist() == pytest.approx(values)
        assert torch.autograd.grad(out, features, out.new_tensor([[1], [3]]))[0][:, 0].tolist() == grads
    assert ops.dynamic_scatter(features[:0], coords[:0], "max")[0].shape == (0, 1)
    assert ops.dynamic_scatter(features[1:2], coords[1:2], "mean")[0].shape == (0, 1)


def test_a_copy_of_dcn_v2_that_was_never_built(client):
    files = {"models/DCNv2/dcn_v2.py": "import _ext", "models/dla.py": "from .DCNv2.dcn_v2 import DCN, DCNv2"}
    module, x = client("models.dla", files), torch.randn(1, 4, 5, 6)
    whole, given = module.DCN(4, 3, (3, 3), 1, 1), module.DCNv2(4, 3, 3, 1, 1)
    given.load_state_dict({"weight": whole.weight, "bias": whole.bias})
    expected = torch.conv2d(x, whole.weight / 2, whole.bias, padding=1)
    torch.testing.assert_close(whole(x), expected)
    torch.testing.assert_close(given(x, torch.zeros(1, 18, 5, 6), torch.full((1, 9, 5, 6), 0.5)), expected)


def test_the_extensions_of_dcn_v3_and_v4(client):
    third, fourth, settings = client("DCNv3", {}), client("DCNv4.ext", {}), (3, 3, 1, 1, 1, 1, 1, 1, 2, 4, 2.0)
    leaves = x, offset, mask = [torch.randn(1, 5, 6, channels, requires_grad=True) for channels in (8, 36, 18)]
    planes = (each.movedim(3, 1) for each in leaves)
    expected = oddconv.torch.deform_aggregate2d(*planes, 3, padding=1, offset_scale=2).movedim(1, 3)
    grads = torch.autograd.grad(expected, leaves, grad := torch.randn_like(expected))

    def packed(offset, mask):
        by_group = torch.cat([offset.unflatten(3, (2, -1)), mask.unflatten(3, (2, -1))], 4)
        return torch.nn.functional.pad(by_group.flatten(3), (0, 2))

    with torch.no_grad():
        torch.testing.assert_close(third.dcnv3_forward(*leaves, *settings, 256), expected)
        torch.testing.assert_close(third.dcnv3_backward(*leaves, *settings, grad, 256, 0), grads)
        torch.testing.assert_close(
            fourth.dcnv4_forward(x, packed(offset, mask), *settings, 256, 0, 8, 64, False), expected
        )
        both = fourth.dcnv4_backward(x, packed(offset, mask), *settings, 256, grad, 0, 8, 64, False)
        torch.testing.assert_close(both, [grads[0], packed(*grads[1:])])
