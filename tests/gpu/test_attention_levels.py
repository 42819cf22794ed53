"""Attention's sizes are checked wherever they come from, and a warm call reads nothing from the device.

Without a GPU, int32 tensors play those on the host, and all others those on the device.
"""

import pytest
import torch

from oddconv.compat.libraries.attention.extension import ms_deform_attn_backward
from oddconv.torch import deform_attention, levels
from oddconv.torch.engine import bridge
from tests.dense.test_attention import Attend, with_grid_sample

SHAPES = [(3, 4), (2, 1)]
MISFITS = [[(3, 4), (2, 2)], [(3, 4), (-2, -1)]]
every_form = pytest.mark.parametrize("form", ["list", "host", "device"])
every_mode = pytest.mark.parametrize("mode", ["eager", "compiled", "dynamic"])


@pytest.fixture
def place(on_device, monkeypatch):
    device = on_device()
    monkeypatch.setattr(bridge, "on_host", lambda tensor: tensor.is_cpu and tensor.dtype == torch.int32)
    torch.compiler.reset()
    return device


@pytest.fixture
def reads(monkeypatch):
    """The tensors on the device whose values the host has asked for."""
    found = []

    def recorded(read):
        return lambda x, **kwargs: (None if bridge.on_host(x) else found.append(x), read(x, **kwargs))[1]

    for name in ("tolist", "item", "numpy"):
        monkeypatch.setattr(torch.Tensor, name, recorded(getattr(torch.Tensor, name)))
    return found


@pytest.fixture(autouse=True)
def plain_kernels(monkeypatch):
    """The interpreter itself reads tensors. `test_cuda_graphs` shows that neither family of kernels does."""
    monkeypatch.setenv("ODDCONV_TRITON", "0")


def operands(place):
    generator = torch.Generator().manual_seed(0)
    sizes = (2, 14, 3, 4), (2, 5, 3, 2, 6, 2), (2, 5, 3, 2, 6)
    return [torch.rand(size, generator=generator).to(place).requires_grad_() for size in sizes]


def given_as(form, shapes, place):
    if form == "list":
        return shapes
    return torch.tensor(shapes, dtype=torch.int32) if form == "host" else torch.tensor(shapes, device=place)


def attention(mode):
    if mode == "eager":
        return deform_attention
    return torch.compile(deform_attention, fullgraph=True, dynamic=mode == "dynamic", backend="aot_eager")


def assert_right(attend, shapes, place):
    value, locations, weights = leaves = operands(place)
    results = attend(value, shapes, locations, weights), with_grid_sample(*leaves, SHAPES)
    ours, theirs = ((out, torch.autograd.grad(out.square().sum(), leaves)) for out in results)
    assert all(
        torch.allclose(a, b, 1e-4, 1e-4) for a, b in zip((ours[0], *ours[1]), (theirs[0], *theirs[1]), strict=True)
    )


@every_form
@every_mode
def test_only_the_first_call_with_sizes_on_the_device_reads_them(form, mode, place, reads):
    attend = attention(mode)
    for _ in range(3):
        assert_right(attend, given_as(form, SHAPES, place), place)
    assert len(reads) == (form == "device")


@every_form
@every_mode
def test_sizes_that_do_not_fit_are_refused(form, mode, place):
    (value, *rest), attend = operands(place), attention(mode)
    for shapes in MISFITS:
        with pytest.raises(ValueError, match="must be positive sizes"):
            attend(value, given_as(form, shapes, place), *rest)


@every_form
def test_a_capture_reads_nothing_and_holds_no_kept_tensor(form, place, reads, monkeypatch):
    monkeypatch.setattr(levels, "is_capturing", lambda device: True)
    monkeypatch.delattr(levels, "_kept")
    assert_right(deform_attention, given_as(form, SHAPES, place), place)
    assert not reads


@pytest.mark.parametrize("shapes", MISFITS)
def test_the_device_checks_later_tensors_and_later_writes(shapes, place):
    if place.type != "cpu":
        pytest.skip("a failed assertion on a GPU ends the process's use of it")
    (value, *rest), sizes = operands(place), torch.tensor(SHAPES)
    deform_attention(value, sizes, *rest)
    for later in (torch.tensor(shapes), sizes.copy_(torch.tensor(shapes))):
        with pytest.raises(RuntimeError, match="must be positive sizes"):
            deform_attention(value, later, *rest)


def test_the_bare_op_and_the_bare_gradient_check_too(place):
    value, *rest = (x.detach() for x in operands(place))
    shapes = torch.tensor(MISFITS[0], device=place)
    with pytest.raises(ValueError, match="which has 14; they have 16"):
        torch.ops.oddconv.deform_attention(value, shapes, *rest)
    with pytest.raises(ValueError, match="which has 14; they have 16"):
        ms_deform_attn_backward(value, shapes, None, *rest, value.new_ones(2, 5, 12), 64)


@every_form
@pytest.mark.filterwarnings("ignore")
def test_tracing_and_exporting(form, place):
    model, inputs = Attend(given_as(form, SHAPES, place)), tuple(operands(place))
    for program in (torch.jit.trace(model, inputs), torch.export.export(model, inputs).module()):
        torch.testing.assert_close(program(*inputs), with_grid_sample(*inputs, SHAPES))
