"""The box, voxel and RoI functions at their limits: large inputs, odd dtypes, and mistakes."""

import importlib
import tracemalloc

import pytest
import torch
import torchvision
from torch.profiler import ProfilerActivity, profile

import oddconv.boxes
import oddconv.torch


@pytest.fixture
def ops(installed):
    pytest.importorskip("mmcv")
    torch.manual_seed(0)
    return importlib.import_module("mmcv.ops")


def with_peak(function):
    """A second call's result, and the most MiB that NumPy held or that one of PyTorch's ops took during it."""
    function()
    tracemalloc.start()
    try:
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            result = function()
        held = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    return result, max(held, *(event.self_cpu_memory_usage for event in profiler.events())) / 2**20


def pooled_and_aligned(ops, image, rois, ratio=0):
    """Each with the image's gradient."""

    def with_gradient(out):
        return out, *torch.autograd.grad(out, image, torch.arange(out.numel()).view_as(out).cos())

    return (
        lambda: with_gradient(ops.deform_roi_pool(image, rois, None, (7, 7), 1.0, ratio, 0.1)),
        lambda: with_gradient(torchvision.ops.roi_align(image, rois, 7, 1.0, ratio, aligned=True)),
    )


@pytest.mark.parametrize(("small", "large", "side"), [(300, 1, 190), (0, 60, 190), (5, 1, 2000)])
def test_large_rois_take_little_memory(ops, small, large, side):
    image = torch.randn(2, 3, 150, 190, requires_grad=True)
    sides = torch.cat([torch.rand(small, 2) * 20, torch.full((large, 2), side)])
    centres = torch.rand(len(sides), 2) * 150
    rois = torch.cat([torch.randint(2, (len(sides), 1)), centres - sides / 2, centres + sides / 2], 1)
    ours, theirs = pooled_and_aligned(ops, image, rois)
    found, peak = with_peak(ours)
    torch.testing.assert_close(found, theirs(), atol=2e-4, rtol=0)
    assert peak < 8


@pytest.mark.parametrize("ratio", [0, 3, 11])
def test_rois_that_are_empty_reversed_or_outside(ops, ratio):
    image = torch.randn(3, 3, 9, 11, requires_grad=True)
    rois = torch.tensor([[0, 3, 3, 3, 3], [0, 8, 7, 2, 1], [0, -4, -4, 1, 30], [1, 50, 50, 90, 90.0]])
    ours, theirs = pooled_and_aligned(ops, image, rois, ratio)
    torch.testing.assert_close(ours(), theirs(), atol=1e-4, rtol=0)


def test_a_vast_roi_lists_only_the_samples_near_the_image(ops):
    rois = torch.tensor([[0, -1e6, -1e6, 1e6, 1e6], [0, 0, 0, 1e30, 1e30], [0, 0, 0, torch.inf, torch.nan]])
    out = ops.deform_roi_pool(torch.ones(1, 3, 10, 10), rois, None, 1, 1.0, 0, 0.1)
    torch.testing.assert_close(out[:, 0, 0, 0] * 4e12, torch.tensor([12.0 * 12, 0, 0]))


def test_pooling_reads_no_pixel_outside_its_roi(ops):
    """Samples fall on whole pixels here, in an image whose size makes their locations inexact."""
    for start in range(1, 38):
        image = torch.full((1, 3, 41, 47), torch.nan)
        image[..., start : start + 3, start : start + 3] = 1
        rois = torch.tensor([[0, start, start, start + 2, start + 2], [0, -50, -50, 90, 90.0]])
        out = ops.deform_roi_pool(image, rois, None, 2, 1.0, 0, 0.1)
        torch.testing.assert_close(out[0], torch.ones(3, 2, 2))
    image[..., 0, 0] = torch.nan
    assert not ops.deform_roi_pool(image, torch.tensor([[0, -9, -9, -5, -5.0]]), None, 2, 1.0, 2, 0.1).any()


def test_the_first_of_many_boxes_for_many_points(ops):
    boxes = torch.rand(1, 600, 7) * torch.tensor([40, 40, 1, 4, 4, 2, 3])
    points = torch.rand(1, 50_000, 3) * torch.tensor([40, 40, 2])
    first, peak = with_peak(lambda: ops.points_in_boxes_part(points, boxes))
    inside = ops.points_in_boxes_all(points[:, ::17], boxes)
    assert torch.equal(inside, ops.points_in_boxes_cpu(points[:, ::17], boxes))
    assert torch.equal(first[:, ::17], torch.where(inside.any(2), inside.argmax(2), -1).int())
    assert peak < 12
    assert ops.points_in_boxes_part(points[:, :2], boxes[:, :0]).tolist() == [[-1, -1]]


@pytest.mark.parametrize("shape", [(700, 600), (30, 9000), (9000, 30)])
def test_ious_in_blocks(ops, shape):
    a, b = (torch.rand(count, 5) * torch.tensor([300, 300, 40, 40, 3]) for count in shape)
    a[0, 2], a[1, 3], b[0, 2] = -5, torch.nan, 0
    shared = oddconv.torch.boxes.overlap(a, b)
    union = a[:, 2:3] * a[:, 3:4] + b[:, 2] * b[:, 3] - shared
    torch.testing.assert_close(ops.box_iou_rotated(a, b), torch.where(shared > 0, shared / union, 0))


def test_scores_keep_their_order_in_any_dtype(ops):
    same = torch.tensor([[0, 0, 2, 2, 0.0]] * 3)
    for scores in (torch.tensor([2**60, 2**60 + 1, 2**60 + 1]), torch.tensor([0, 255, 255], dtype=torch.uint8)):
        assert oddconv.torch.boxes.nms(same, scores, 0.5).tolist() == [1]
        assert oddconv.boxes.nms(same.numpy(), scores.numpy(), 0.5).tolist() == [1]
    assert ops.nms(same[:2, :4], torch.tensor([1, 1 + 1e-12], dtype=torch.float64), 0.5)[1].tolist() == [1]


def test_results_that_the_callers_dtype_cannot_hold_are_refused(ops):
    with pytest.raises(TypeError, match="cannot hold fractions"):
        ops.box_iou_rotated(*[torch.tensor([[0, 0, 2, 2, 0]])] * 2)
    with pytest.raises(ValueError, match="90000 does not fit a float16"):
        ops.boxes_overlap_bev(*[torch.tensor([[0, 0, 0, 300, 300, 1, 0]]).half()] * 2)
    with pytest.raises(TypeError, match="feats must be floats"):
        ops.dynamic_scatter(torch.ones(2, 1).int(), torch.zeros(2, 3).int(), "mean")
    with pytest.raises(TypeError, match="input must be a tensor of floats"):
        ops.roi_align(torch.ones(1, 1, 4, 4).byte(), torch.tensor([[0, 0, 0, 2, 2.0]]), 2)


def test_indices_that_name_nothing_are_refused(ops):
    for pool in (ops.RoIAlign(2), ops.DeformRoIPool(2)):
        with pytest.raises(ValueError, match="names the image 7"):
            pool(torch.ones(1, 1, 4, 4), torch.tensor([[7, 0, 0, 2, 2.0]]))
    with pytest.raises(ValueError, match="class -1"):
        ops.sigmoid_focal_loss(torch.ones(1, 2), torch.tensor([-1]), 2.0, 0.25, torch.ones(2))
    with pytest.raises(ValueError, match=r"below 2\*\*53"):
        ops.dynamic_scatter(torch.ones(1, 1), torch.tensor([[0, 0, 2**53 + 1]]), "max")


@pytest.mark.parametrize("error", [RuntimeError, ValueError])
@pytest.mark.parametrize("swapped", [False, True])
def test_wrong_sizes_under_torchvisions_names(installed, error, swapped):
    layer = torchvision.ops.DeformConv2d(4, 2, 3)
    layer = oddconv.torch.accelerate(layer) if swapped else layer
    x, offset = torch.ones(1, 4, 5, 5), torch.ones(1, 18, 3, 3)
    with pytest.raises(error, match="the shape of the offset"):
        layer(x.double(), offset[:, :2])
    with pytest.raises(error, match=r"mask.shape\[1\] is not valid"):
        layer(x, offset, offset[:, :2])
    with pytest.raises(error, match="offset must have shape"):
        layer(x, offset[..., :2])
    with pytest.raises(TypeError if error is ValueError else error, match="float64"):
        layer(x, offset.double())
