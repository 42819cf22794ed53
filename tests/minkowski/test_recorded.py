"""MinkowskiEngine's own answers, operator by operator, with their gradients."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from oddconv.torch import minkowski as ME
from tests.support import SHARED

OWN = sorted(Path(__file__).with_name("recorded").glob("*.npz"))
# The shared folder, where there is one, has these and more.
CASES = list({path.name: path for path in [*sorted((SHARED / "cases" / "minkowski").glob("*.npz")), *OWN]}.values())


def layer_of(spec):
    arguments = dict(spec["kwargs"])
    if region := arguments.get("kernel_generator"):
        region_type = ME.RegionType[region["region_type"]]
        arguments["kernel_generator"] = ME.KernelGenerator(**region | {"region_type": region_type})
    return getattr(ME, spec["name"])(**arguments)


def replayed(path, dtype, device="cpu"):
    """Our arrays and the recorded ones, by name."""
    case = dict(np.load(path))
    spec = json.loads(str(case.pop("spec")))
    given = {name: torch.from_numpy(array).to(device) for name, array in case.items()}
    given |= {name: x.to(dtype) for name, x in given.items() if x.is_floating_point()}
    leaves = {name: given[name].requires_grad_() for name in ("feats", "other_feats") if name in given}
    names = {"ME": ME, "mask": given.get("mask"), "query": given.get("query")}
    manager = None
    if "other_coords" in given:
        names["other"] = ME.SparseTensor(given["other_feats"], given["other_coords"], spec["other_tensor_stride"])
        manager = names["other"].coordinate_manager
    kind = getattr(ME, spec["input"])
    names["x"] = kind(given["feats"], given["coords"], spec["tensor_stride"], coordinate_manager=manager)
    if spec["name"]:
        layer = names["layer"] = layer_of(spec).to(device, dtype)
        layer.load_state_dict({name[6:]: x for name, x in given.items() if name.startswith("param.")})
        leaves |= {f"param.{name}": parameter for name, parameter in layer.named_parameters()}
    out = eval(spec["call"], names)
    actual = {"out_feats": getattr(out, "F", out)}
    if "out_coords" in case:
        order = np.lexsort(out.C.cpu().numpy().T[::-1])
        actual = {"out_feats": out.F[order], "out_coords": out.C[order]}
        assert out.tensor_stride == spec["out_tensor_stride"]
    actual["out_feats"].backward(given["grad_out"])
    actual |= {f"grad.{name}": leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}
    expected = {name: array for name, array in case.items() if name.startswith(("out_", "grad."))}
    return {name: x.numpy(force=True) for name, x in actual.items()}, expected


def check(path, dtype, device="cpu"):
    actual, expected = replayed(path, dtype, device)
    assert actual.keys() == expected.keys()
    exact = 1e-6 if path.stem == "field_average_slice" else 1e-12  # the original rounds those weights to float32
    for name, array in expected.items():
        tolerance = exact if dtype == torch.float64 else 1e-5 * np.abs(array).max()
        np.testing.assert_allclose(actual[name], array, rtol=0, atol=tolerance, err_msg=name)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_recorded_answers(path, dtype):
    check(path, dtype)


def test_a_clone_has_answers_of_its_own():
    assert len(OWN) == 9
