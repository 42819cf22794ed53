"""The library skips zeros where `oddconv.load` does, at sizes on both sides of those that are worth it."""

import numpy as np
import torch
import torchvision

from tests.kernels.test_zeros import rectified
from tests.models.graphs import floats, save
from tests.models.test_box_nodes import save_ours
from tests.native.guarded import Guarded, spoilt
from tests.native.support import Pair

DEFORMABLE = """(float[N, 64, H, W] x, float[N, 18, H, W] offset, float[N, 60, H, W] more) => (float[N, 60, H, W] y) {
    t = DeformConv<pads = [1, 1, 1, 1]>(x, w, offset, bias)
    u = Add(t, more)
    y = Relu(u) }"""
SPARSE = """(int32[n, 4] coords, float[n, 64] x) => (float[n, 64] y) {
    table, same, grid = oddconv.Rulebook<kind = "submanifold", kernel_shape = [3, 3, 3]>(coords, extent)
    y = oddconv.SparseConv(x, w, table) }"""


def check(path, inputs):
    """The same bits as when loaded, and no step outside the library's memory."""
    pair = Pair(path)
    results = [pair.assert_same_bits(feeds)["y"] for feeds in inputs]
    folder = path.with_suffix(".guarded")
    folder.mkdir()
    guarded = Guarded(path, folder)
    sound = [case._replace(starve=True) for feeds in inputs for case in guarded.cases(feeds)]
    assert set(guarded.run(sound)) == {"ok"}
    rng = np.random.default_rng(0)
    guarded.run([spoilt(case, rng, guarded.trusted(case.node)) for case in sound * 5])
    return results


def test_a_deformable_layer(tmp_path):
    weights = floats(w=(60, 64, 3, 3), bias=(60,))
    inputs = [
        {"x": rectified(0, (n, *size, 64)).transpose(0, 3, 1, 2).copy()}
        | floats(offset=(n, 18, *size), more=(n, 60, *size))
        for n, *size in ((0, 20, 20), (1, 3, 2), (2, 19, 23))
    ]
    found = check(save(tmp_path, DEFORMABLE, 19, weights), inputs)[-1]
    x, offset, more, weight, bias = map(torch.tensor, (inputs[-1] | weights).values())
    expected = torchvision.ops.deform_conv2d(x, offset, weight, bias, padding=1) + more
    np.testing.assert_allclose(found, expected.relu(), atol=1e-4)


def test_a_sparse_layer(tmp_path):
    extent = np.int64([2, 9, 12, 14])
    sites = np.argwhere(np.random.default_rng(0).random(extent) < 0.3).astype(np.int32)
    inputs = [{"coords": sites[:n], "x": rectified(0, (n, 64))} for n in (0, 5, 700)]
    assert check(save_ours(tmp_path / "model.onnx", SPARSE, extent=extent, **floats(w=(27, 64, 64))), inputs)[-1].any()
