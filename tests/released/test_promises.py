"""Programs written against a release keep working, and what they saved keeps opening.

Each folder beside this file was written by the release that it is named after.
"""

import importlib
import inspect
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import typer.main
from packaging.version import Version
from torch import nn

import oddconv
import oddconv.torch
from oddconv.cli.app import app, main
from oddconv.torch import sparse

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/interface.json"))
# Their arguments are those of an enum and of PyTorch's BatchNorm1d, and change with those.
INHERITED = ("oddconv.torch.sparse.ConvAlgo", "oddconv.torch.sparse.SparseBatchNorm")
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


class Sparse(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = sparse.SparseSequential(
            sparse.SubMConv3d(4, 6, 3, indice_key="a"),
            nn.BatchNorm1d(6),
            nn.ReLU(),
            sparse.SparseConv3d(6, 8, 3, 2, 1, groups=2, indice_key="b"),
            sparse.SparseInverseConv3d(8, 6, 3, indice_key="b"),
            sparse.SparseMaxPool3d(2),
            sparse.SparseConvTranspose3d(6, 3, 2, 2),
            sparse.SubMConv3d(3, 2, 1),
        )

    def forward(self, features, indices):
        return self.layers(sparse.SparseConvTensor(features, indices, [6, 8, 8], 2)).dense()


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            oddconv.torch.ModulatedDeformConv2dPack(4, 8, 3, padding=1),
            oddconv.torch.DepthwiseConvTranspose2d(8, 8, 4, stride=2, padding=1),
        )
        self.last = oddconv.torch.DCNv3(8, group=2)

    def forward(self, x):
        return self.last(self.layers(x).permute(0, 2, 3, 1))


def parameters_of(name):
    """Each as (name, kind, default). A command's are its flags."""
    if name.startswith("command "):
        command = typer.main.get_command(app).commands[name.removeprefix("command ")]
        return [[flag, "KEYWORD_ONLY", ""] for parameter in command.params for flag in parameter.opts]
    module, _, attribute = name.rpartition(".")
    value = getattr(importlib.import_module(module), attribute)
    try:
        return [[p.name, p.kind.name, repr(p.default)] for p in inspect.signature(value).parameters.values()]
    except (TypeError, ValueError):  # not a function
        return []


def test_every_name_takes_the_same_arguments(release):
    for name, released in json.loads((release / "interface.json").read_text()).items():
        if name in INHERITED:
            assert parameters_of(name), name
            continue
        today = parameters_of(name)
        positional = [parameter for parameter in released if parameter[1].startswith("POSITIONAL")]
        assert today[: len(positional)] == positional, name
        keywords = {key: default for key, kind, default in released if kind == "KEYWORD_ONLY"}
        assert keywords.items() <= {key: default for key, _, default in today}.items(), name


def opened(path, kind):
    """A function of the saved model's inputs, which are arrays by name."""
    if path.suffix == ".onnx":
        return lambda inputs: next(iter(oddconv.load(path).run(inputs).values()))
    if path.suffix == ".pt2":
        if Version(torch.__version__) < Version("2.14"):
            pytest.skip("PyTorch opens no program that a later one exported")
        net = torch.export.load(path).module()
    elif path.name.endswith("whole.pt"):
        net = torch.load(path, weights_only=False)
    else:
        net = kind().eval()
        net.load_state_dict(torch.load(path, weights_only=True))
    return lambda inputs: net(*map(torch.from_numpy, inputs.values())).detach()


@pytest.mark.parametrize("suffix", ["weights.pt", "whole.pt", "pt2", "onnx", "kept.onnx"])
@pytest.mark.parametrize("kind", [Sparse, Dense])
def test_a_saved_model_gives_the_same_result(release, kind, suffix, monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], kind.__name__, kind, raising=False)  # where its pickle looks for it
    inputs = dict(np.load(release / f"{kind.__name__.lower()}.npz"))
    expected, run = inputs.pop("expected"), opened(release / f"{kind.__name__.lower()}.{suffix}", kind)
    np.testing.assert_allclose(run(inputs), expected, rtol=1e-4, atol=1e-4)


def test_a_model_with_voxel_settings_gives_the_same_result(release, tmp_path):
    np.save(tmp_path / "scan.npy", np.random.RandomState(0).rand(300, 4).astype("f4") * [4, 4, 1, 1])
    words = ["run", release / "voxels.onnx", tmp_path / "scan.npy", "-o", tmp_path / "out.npz"]
    assert main(list(map(str, words))) == 0
    actual = np.load(tmp_path / "out.npz")
    for name, expected in np.load(release / "voxels.npz").items():
        np.testing.assert_allclose(actual[name], expected, rtol=1e-4, atol=1e-4)


def test_a_pickled_tensor_keeps_its_way_back(release):
    saved = torch.load(release / "tensors.pt", weights_only=False)
    torch.testing.assert_close(saved["layer"](saved["tensor"]).dense(), saved["restored"])
