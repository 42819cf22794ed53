"""What is static in a layer is worked out once, and so is all that follows from a set of sites, on every device."""

from collections import Counter

import pytest
import torch

import oddconv
from oddconv.dispatch import registry
from oddconv.dispatch.binding import Bindable
from oddconv.dispatch.caller import Caller
from oddconv.kernels.cpu.rulebook.inputs import SitesArgument
from oddconv.ops.indices import Indices
from oddconv.torch import deform_conv2d, sparse
from tests.gpu.declared import declared
from tests.pytorch.nets import GRID, UNet, cloud, gradients


@pytest.fixture(params=["cpu", "gpu"])
def place(request, on_device, monkeypatch):
    """No test here looks at a product's values, so the interpreter is spared them."""
    registry.forget()
    if request.param == "cpu":
        return torch.device("cpu")
    pytest.importorskip("triton")
    for name, kernel in declared().items():
        if name.startswith(("sparse_conv.", "deform.", "rulebook.list_pairs", "rulebook.schedule")):
            monkeypatch.setattr(kernel.jitted, "run", lambda **arguments: None)
    return on_device()


def counted(monkeypatch, owner, name):
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: (calls.append(args), method(*args))[1])
    return calls


def bound_kernels(reshapes):
    """How many objects the kernels that were reshaped have made for their specs."""
    return sum(len(kernel._bound) for kernel in {kernel for kernel, call in reshapes})


def test_scans_of_different_sizes_bind_each_layer_once(place, monkeypatch):
    layers = sparse.SubMConv3d(4, 6, (1, 1, 3)), sparse.SparseConv3d(6, 8, (1, 1, 2), 2), sparse.SparseMaxPool3d(1, 2)
    net, validations = sparse.SparseSequential(*layers).to(place), counted(monkeypatch, Caller, "problem")
    reshapes = counted(monkeypatch, Bindable, "reshape")
    for seed, count in enumerate(range(30, 130, 5)):
        features, indices = (x.to(place) for x in cloud(count, seed=seed))
        net(sparse.SparseConvTensor(features.requires_grad_(), indices, GRID, 2)).features.square().sum().backward()
    names = Counter(call.operator.name for kernel, call in reshapes)
    assert names == {"rulebook_coo": 3, "conv3d_coo": 2, "conv3d_coo_grad": 2, "pool_coo": 1, "pool_coo_grad": 1}
    assert len(validations) == len(reshapes)


def test_a_new_image_size_binds_nothing(place, monkeypatch):
    reshapes = counted(monkeypatch, Bindable, "reshape")
    for side in (4, 5, 6, 4, 5, 6):
        shapes = (1, 3, side, side), (1, 2, side, side), (5, 3, 1, 1)
        deform_conv2d(*(torch.zeros(shape, device=place) for shape in shapes))
    assert (bound_kernels(reshapes), len(reshapes)) == (1, 3)


def test_a_training_step_builds_each_rulebook_and_each_derived_table_once(place, monkeypatch):
    made, derived = [], Indices.derived

    def recording(holder, name, make):
        return derived(holder, name, lambda: (made.append((holder.array, name)), make())[1])

    def noting_sorts(argument, sites, arguments, outputs, *grid):
        made.extend([(sites.array, "sorted")] * (argument.input.name in outputs))
        remember(argument, sites, arguments, outputs, *grid)

    remember = SitesArgument.remember
    monkeypatch.setattr(SitesArgument, "remember", noting_sorts)
    monkeypatch.setattr(Indices, "derived", recording)
    choices = oddconv.explain(gradients, UNet().to(place), *(x.to(place) for x in cloud(14)))
    built = [choice.problem.kind for choice in choices if choice.key.op == "rulebook_coo"]
    assert built == ["submanifold", "strided", "submanifold", "inverse"]
    by_table = Counter(
        (array.data_ptr() if torch.is_tensor(array) else array.ctypes.data, name) for array, name in made
    )
    # A CPU sorts the caller's sites, and lists the pairs of the two tables that are not symmetric.
    assert len(by_table) >= (3 if place.type == "cpu" else len(built))
    assert set(by_table.values()) == {1}
