"""What clients import from spconv, mmcv and torchvision, once `install` is in force."""

import importlib
import importlib.util
import pickle

import numpy as np
import pytest
import torch
import torchvision
from torchvision.ops.deform_conv import deform_conv2d as _original

import oddconv
import oddconv.compat
from oddconv.torch import sparse
from tests.pytorch.nets import UNet, assert_same, cloud, gradients

ORIGINAL = [_original]
del _original
needs_mmcv = pytest.mark.skipif(importlib.util.find_spec("mmcv") is None, reason="needs mmcv-lite")
pytestmark = [pytest.mark.filterwarnings("ignore:oddconv.compat.install"), pytest.mark.usefixtures("installed")]


def ops_run(function, *arguments):
    return [choice.key.op for choice in oddconv.explain(function, *arguments)]


def test_spconvs_names():
    import spconv
    import spconv.pytorch as layers
    from spconv.pytorch import ops  # noqa: F401
    from spconv.pytorch.modules import is_spconv_module

    assert float(spconv.__version__[2:]) >= 2.2
    spconv.constants.SPCONV_USE_DIRECT_TABLE = False
    kinds = {"SubMConv": "234", "SparseConv": "234", "SparseInverseConv": "23", "SparseConvTranspose": "23"}
    for name in (f"{kind}{rank}d" for kind, ranks in kinds.items() for rank in ranks):
        assert issubclass(getattr(layers, name), layers.conv.SparseConvolution)
    assert is_spconv_module(layers.SubMConv3d(1, 1, 3, algo=layers.ConvAlgo.Native))
    assert layers.SparseConvTensor is sparse.SparseConvTensor
    assert not hasattr(spconv.utils, "VoxelGenerator")


def test_voxels_as_openpcdet_makes_them():
    from cumm import tensorview
    from spconv.utils import Point2VoxelCPU3d

    generator = Point2VoxelCPU3d(
        vsize_xyz=[1, 1, 1], coors_range_xyz=np.float32([0, 0, 0, 4, 4, 4]), num_point_features=4,
        max_num_voxels=2, max_num_points_per_voxel=2,
    )  # fmt: skip
    points = np.float32([[3, 2, 1, 7], [9, 0, 0, 0], [0, 0, 0, 8], [1, 1, 1, 0], [3, 2, 1, 9], [3, 2, 1, 0]])
    voxels, indices, counts = (x.numpy() for x in generator.point_to_voxel(tensorview.from_numpy(points)))
    assert (voxels[..., 3].tolist(), indices.tolist(), counts.tolist()) == (
        [[7, 9], [8, 0]],
        [[1, 2, 3], [0] * 3],
        [2, 1],
    )


def test_a_model_pickled_with_the_real_spconv():
    oddconv.compat.uninstall()
    theirs = UNet(pytest.importorskip("spconv.pytorch"))
    stored, twin = pickle.dumps(theirs), UNet()
    twin.load_state_dict(theirs.state_dict())
    oddconv.compat.install()
    assert_same(gradients(pickle.loads(stored), *cloud()), gradients(twin, *cloud()), 0)


def test_torchvision_is_served_and_given_back():
    layer, inputs = torchvision.ops.DeformConv2d(2, 3, 3), (torch.randn(1, 2, 4, 4), torch.randn(1, 18, 2, 2))
    oddconv.compat.install()
    assert (
        ops_run(layer, *inputs) == ops_run(torchvision.ops.deform_conv2d, *inputs, layer.weight) == ["deformable_conv"]
    )
    out = layer(*inputs)
    assert_same(torch.jit.script(layer)(*inputs), out)
    oddconv.compat.uninstall()
    assert ops_run(layer, *inputs) == []
    assert_same(out, layer(*inputs))


@needs_mmcv
@pytest.mark.parametrize("kind", ["DCN", "DCNv2"])
def test_mmcvs_registered_layers(kind):
    importlib.import_module("mmcv.ops")
    from mmcv.cnn import build_conv_layer

    layer, x = build_conv_layer({"type": kind, "deform_groups": 2}, 4, 6, 3, padding=1), torch.randn(3, 4, 5, 6)
    torch.nn.init.normal_(layer.conv_offset.weight, std=0.2)
    predicted = layer.conv_offset(x)
    mask = predicted[:, 36:].sigmoid() if kind == "DCNv2" else None
    expected = ORIGINAL[0](x, predicted[:, :36], layer.weight, getattr(layer, "bias", None), padding=1, mask=mask)
    assert_same(layer(x), expected)
    assert all(grad.any() for grad in gradients(layer, x))


@needs_mmcv
def test_mmcv_reshapes_a_larger_offset():
    from mmcv.ops.modulated_deform_conv import ModulatedDeformConv2d

    layer, x = ModulatedDeformConv2d(2, 2, 3, padding=1), torch.randn(2, 2, 3, 3)
    offset, mask = torch.randn(2, 18, 6, 6), torch.rand(2, 9, 6, 6)
    first = [y.flatten(1)[:, : y.shape[1] * 9].view(2, -1, 3, 3) for y in (offset, mask)]
    assert_same(layer(x, offset, mask), ORIGINAL[0](x, first[0], layer.weight, layer.bias, padding=1, mask=first[1]))
    with pytest.raises(ValueError, match="offset must have shape"):
        layer(x, offset[:, :, :2], mask)


@needs_mmcv
@pytest.mark.parametrize("batch", [3, 33, 67])
def test_im2col_step_blocks_no_batch(batch):
    from mmcv.ops import deform_conv2d

    x, offset, weight = torch.randn(batch, 2, 3, 3), torch.randn(batch, 18, 1, 1), torch.randn(2, 2, 3, 3)
    assert_same(deform_conv2d(x, offset, weight, 1, 0, 1, 1, 1, False, 2), ORIGINAL[0](x, offset, weight))


@needs_mmcv
def test_mmcvs_sparse_layers():
    from mmcv.ops import SparseConvTensor, SparseSequential, SubMConv3d

    theirs, ours = (
        SparseSequential(SubMConv3d(4, 6, 3, indice_key="a")),
        sparse.SparseSequential(sparse.SubMConv3d(4, 6, 3)),
    )
    ours.load_state_dict(sparse.convert_state_dict(ours, theirs.state_dict(), "mmcv"))
    arguments = *cloud(), [9, 12, 11], 2
    assert_same(theirs(SparseConvTensor(*arguments)).dense(), ours(sparse.SparseConvTensor(*arguments)).dense())


@needs_mmcv
def test_mmcvs_other_ops_import_and_fail_on_use():
    from mmcv.ops import DynamicScatter, batched_nms, min_area_polygons  # noqa: F401

    with pytest.raises(NotImplementedError, match="min_area_polygons"):
        min_area_polygons(torch.zeros(1, 18))


def test_a_tensor_pickled_with_the_real_spconv():
    oddconv.compat.uninstall()
    real = pytest.importorskip("spconv.pytorch")
    theirs = real.SparseConv3d(4, 4, 3, 2, indice_key="down")(real.SparseConvTensor(*cloud(), [9, 12, 11], 2))
    stored = pickle.dumps(theirs)
    oddconv.compat.install()
    ours = pickle.loads(stored)
    assert type(ours) is sparse.SparseConvTensor
    assert_same(ours.dense(), theirs.dense(), 0)
    assert torch.equal(sparse.SparseInverseConv3d(4, 4, 3, "down")(ours).indices, cloud()[1])


def test_constants_are_honoured_or_refused(tmp_path):
    from spconv import constants, debug_utils

    assert constants.SPCONV_ALLOW_TF32 is False
    constants.SPCONV_DEBUG_SAVE_PATH = tmp_path / "failed.pkl"
    debug_utils.spconv_save_debug_data([1, 2])
    assert pickle.loads((tmp_path / "failed.pkl").read_bytes()) == [1, 2]
    with pytest.raises(ValueError, match="FILTER_HWIO"):
        constants.FILTER_HWIO = True


def test_another_weight_layout_in_the_environment_is_refused(monkeypatch):
    monkeypatch.setenv("SPCONV_SAVED_WEIGHT_LAYOUT", "RSCK")
    with pytest.raises(ValueError, match="convert_state_dict"):
        importlib.import_module("spconv")
