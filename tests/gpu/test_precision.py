"""TF32 follows the switch of the library that a layer stands in for."""

import importlib
import sys

import pytest
import torch

import oddconv.compat
from oddconv.dispatch import registry
from oddconv.kernels.gpu import precision
from tests.gpu import cases
from tests.gpu.declared import declared
from tests.gpu.test_against_reference import check

pytestmark = pytest.mark.filterwarnings("ignore:oddconv.compat.install")
SPARSE = cases.sparse_conv(cases.any_table(9, 9, 2, 0.7), 64, 64)


@pytest.fixture
def constants():
    oddconv.compat.install()
    yield importlib.import_module("spconv").constants
    oddconv.compat.uninstall()


@pytest.fixture(params=[False, True], ids="pytorch-{}".format)
def pytorch_allows(request):
    torch.backends.cuda.matmul.allow_tf32 = request.param
    yield request.param
    torch.backends.cuda.matmul.allow_tf32 = False


def precisions(case, device, monkeypatch):
    """What the products of both passes are compiled with."""
    found = set()
    registry.forget()  # a warm kernel is launched directly, past the patch
    for name in (name for name in declared() if not name.startswith("rulebook.")):
        monkeypatch.setattr(declared()[name].jitted, "run", lambda **arguments: found.add(arguments["PRECISION"]))
    case.run("triton", device)
    case.backward().run("triton", device)
    return found


def test_sparse_layers_follow_spconvs_constant(constants, pytorch_allows, device, monkeypatch):
    assert constants.SPCONV_ALLOW_TF32 is False
    assert precisions(SPARSE, device, monkeypatch) == {"ieee"}
    constants.SPCONV_ALLOW_TF32 = True
    assert precisions(SPARSE, device, monkeypatch) == {"tf32"}


def test_deformable_layers_follow_pytorch(constants, pytorch_allows, device, monkeypatch):
    constants.SPCONV_ALLOW_TF32 = not pytorch_allows
    assert precisions(cases.CASES["deform-groups"], device, monkeypatch) == {"tf32" if pytorch_allows else "ieee"}


def test_without_spconv_sparse_layers_follow_pytorch(pytorch_allows, monkeypatch):
    monkeypatch.delitem(sys.modules, "spconv.constants", raising=False)
    assert precision.sparse_allows_tf32() == pytorch_allows


def test_pytorchs_switch_costs_spconvs_layers_no_precision(constants, pytorch_allows, family, device):
    """Only a GPU can fail the comparison, so the fallback's way round the switch is checked as well."""
    check(SPARSE, family, device)
    check(SPARSE.backward(), family, device)
    summed = SPARSE.backward().run(family, device)["weight"].dtype
    assert summed == (torch.float64 if family == "torch" and pytorch_allows else torch.float32)
