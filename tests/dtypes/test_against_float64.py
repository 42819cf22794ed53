"""Every served function, in every dtype that it takes and at large magnitudes, against its own result in float64.

Both runs get the same values, so the only error allowed is that of rounding a result. Gradients count as results. The
other tests compare float64 and float32 with other libraries.
"""

import importlib
import warnings
from enum import Enum
from types import ModuleType

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import oddconv.compat
from oddconv.compat import libraries
from oddconv.compat.module import Made
from oddconv.dispatch import registry
from oddconv.sparse.tensor import SparseTensor
from tests.dtypes import (  # noqa: F401 (which fill CASES)
    cloud_cases,
    dense_cases,
    detector_cases,
    minkowski_cases,
    mmcv_point_cases,
    openpcdet_cases,
    pointcept_cases,
    sparse_cases,
)
from tests.dtypes.harness import CASES, Numbers
from tests.support import variant

SERVED = [
    *{source for entry in libraries.modules().values() if entry.made is Made.IF_ABSENT for source in entry.names},
    *(f"oddconv{part}" for part in ("", ".boxes", ".sparse", ".torch", ".torch.boxes", ".torch.minkowski")),
    *(f"oddconv.torch.sparse{part}" for part in ("", ".functional", ".utils")),
    "spconv.utils",
    "oddconv.points",
    "oddconv.torch.points",
]
NO_ARITHMETIC = {
    "oddconv": """Declined Kernel call explain load options register_dialect register_kernel signature unregister_kernel
        view_dtype view_dtype_grad view_shape view_shape_grad""",
    "oddconv.sparse": "CooTensor CsrTensor from_scipy to_scipy indices indices_grad rulebook",
    "oddconv.torch.sparse": """ConcatTable Identity RemoveGrid SparseIdentity SparseModule convert_state_dict
        assign_name_for_sparse_modules""",
    "oddconv.torch.minkowski": """CoordinateManager CoordinateMapKey KernelGenerator MinkowskiModuleBase
        MinkowskiNetwork clear_global_coordinate_manager convert_to_int_tensor dense_coordinates
        global_coordinate_manager is_cuda_available set_global_coordinate_manager set_gpu_allocator
        set_memory_manager_backend set_sparse_tensor_operation_mode sparse_tensor_operation_mode""",
    "dcn.v2": "DCNPooling DCNv2Pooling dcn_v2_pooling",  # which are refused
}


@pytest.fixture(scope="module", autouse=True)
def installed():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "oddconv.compat.install")  # other tests have imported the real libraries
        oddconv.compat.install()
    yield
    oddconv.compat.uninstall()


def named(name):
    module, _, member = name.rpartition(".")
    path = module if module.startswith(("oddconv", "spconv")) else f"{libraries.__name__}.{module}"
    return getattr(importlib.import_module(path), member)


def served(module: ModuleType):
    """Its `__all__`, or without one what it defines."""
    if hasattr(module, "__all__"):
        members = {name: getattr(module, name) for name in module.__all__}
    else:
        homes = module.__name__, "oddconv.compat.libraries.spconv.voxels"
        members = {name: x for name, x in vars(module).items() if getattr(x, "__module__", "") in homes}
    for name, x in members.items():
        if callable(x) and not name.startswith("_") and not (isinstance(x, type) and issubclass(x, Enum)):
            yield f"{module.__name__}.{name}", x


def test_every_served_function_has_a_case():
    exempt = [f"{module}.{name}" for module, names in NO_ARITHMETIC.items() for name in names.split()]
    covered = [named(name) for name in exempt + [name for case in CASES.values() for name in case.covers]]
    assert not [name for path in SERVED for name, x in served(importlib.import_module(path)) if x not in covered]


class NoNarrowing(TorchDispatchMode):
    """Fails where PyTorch makes a narrower float of float64, which a comparison with float64 could not show."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **(kwargs or {}))
        if op in (torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default):
            source = args[op is torch.ops.aten.copy_.default]
            assert not (source.dtype == torch.float64 and out.is_floating_point() and out.dtype != torch.float64)
        return out


@pytest.fixture(scope="module", params=["reference", variant("compiled")])
def kernels(request):
    """Compiling every convolution in every dtype takes minutes, so the quick run gives those to the reference."""
    registered = registry.registered

    def only_reference(key):
        entries = registered(key)
        is_convolution = any(word in key.op for word in ("conv", "deform", "pool"))
        return {"reference": entries["reference"]} if is_convolution and "reference" in entries else entries

    with pytest.MonkeyPatch.context() as patch:
        if request.param == "reference":
            patch.setattr(registry, "registered", only_reference)
        registry.forget()
        yield
    registry.forget()


def flattened(result):
    if isinstance(result, SparseTensor):
        result = result.values
    if isinstance(result, (list, tuple)):
        return [x for part in result for x in flattened(part)]
    return [] if result is None else [torch.from_numpy(result.copy()) if isinstance(result, np.ndarray) else result]


def results(case, numbers):
    outs = flattened(case.run(numbers))
    if recorded := [out for out in outs if out.requires_grad]:
        grads = [numbers.uniform(-(2**-10) if case.cancels else 2**-12, 2**-10, *out.shape) for out in recorded]
        outs += flattened(torch.autograd.grad(recorded, numbers.leaves, grads, allow_unused=True))
    return [out.detach() for out in outs]


@pytest.mark.parametrize(
    ("name", "dtype"), [(name, dtype) for name, case in CASES.items() for dtype in case.dtypes], ids=str
)
def test_against_float64(kernels, name, dtype):
    case = CASES[name]
    if name.startswith("mmcv"):
        pytest.importorskip("mmcv")
    expected = results(case, Numbers(dtype, as_float64=True))
    if dtype == torch.float64 and not case.narrows:
        with NoNarrowing():
            found = results(case, Numbers(dtype, as_float64=False))
        assert all(x.dtype == dtype for x in found if x.is_floating_point())
    else:
        found = results(case, Numbers(dtype, as_float64=False))
    assert any(exact.any() for exact in expected)
    for place, (x, exact) in enumerate(zip(found, expected, strict=True)):
        tolerance = 0.0
        if x.is_floating_point() and x.numel():
            # Half a unit for each rounding, and for sums what `support.assert_close` allows.
            stored, summed = torch.finfo(x.dtype), torch.finfo(torch.promote_types(x.dtype, torch.float32))
            scale = max(exact.abs().max().item(), stored.smallest_normal)
            tolerance = case.roundings * (stored.eps / 2 + 4 * case.terms**0.5 * summed.eps) * scale
        torch.testing.assert_close(
            x, exact, rtol=0, atol=tolerance, check_dtype=False, msg=lambda text, place=place: f"result {place}: {text}"
        )
