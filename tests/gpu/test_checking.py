"""No variant of a kernel is trusted until it has given the fallback's result."""

import itertools
import warnings

import numpy as np
import pytest
import torch

import oddconv
import oddconv.torch
from oddconv.cli import doctor
from oddconv.dispatch import registry
from oddconv.kernels.gpu import failures
from oddconv.kernels.gpu.checking import check, variants
from oddconv.ops.sites import Sites, submanifold
from oddconv.ops.sparse_pool import SPARSE_POOL
from oddconv.sparse.sites import build
from oddconv.torch import minkowski, sparse
from tests.gpu import cases
from tests.gpu.cases import CASES
from tests.gpu.declared import declared
from tests.gpu.test_against_reference import check as assert_right

pytest.importorskip("triton")
IS_TRUSTED = variants.is_trusted

_SUBMANIFOLD = cases.table_of(cases.rulebook("submanifold", 20, (5, 6), (1, 3)))
_DEFORM = cases.deform((1, 2, 3, 3), 2, (1, 2), extras=("bias",))
_TRANSPOSED = cases.transposed((1, 2, 3, 3), 1, (2, 2), stride=2)
_CONV = cases.sparse_conv(cases.any_table(9, 9, 2, 0.7), 3, 5)
_CHANNELWISE = cases.sparse_conv(_SUBMANIFOLD, 3, 3, groups=3)
# For each kernel: a layer that launches it, and the argument that it writes.
WRITES = {
    "deform.forward": (_DEFORM, "out"),
    "deform.weight_grad": (_DEFORM.backward("weight"), "partials"),
    "sampling.sample_grads": (_DEFORM.backward("offset"), "offset_grad"),
    "aggregate.forward": (CASES["aggregate-open-border"], "out"),
    "attention.forward": (CASES["attention-narrow"], "out"),
    "attention.backward": (CASES["attention-grad-of-weights"], "weights_grad"),
    "transposed.forward": (_TRANSPOSED, "out"),
    "transposed.backward": (_TRANSPOSED.backward("x"), "x_grad"),
    "overlap.areas": (CASES["overlap-paired"], "out"),
    "nms.clashes": (CASES["nms"], "words"),
    "contain.inside": (CASES["contain"], "out"),
    "farthest.pick": (CASES["farthest-long"], "out"),
    "nearest.search": (CASES["nearest-long"], "out"),
    "within.search": (CASES["within-shell"], "out"),
    "gather.forward": (CASES["gather-rows"], "out"),
    "gather.sum_runs": (CASES["gather-weighted"].backward("features"), "sums"),
    "gather.weights_grad": (cases.gather(5, 3, (2, 2), weighted=True).backward("weights"), "out"),
    "rulebook.encode_sites": (CASES["rulebook-dilated"], "keys"),
    "rulebook.find_repeats": (CASES["rulebook-dilated"], "findings"),
    "rulebook.mark_cells": (CASES["rulebook-dilated"], "bitmap"),
    "rulebook.list_cells": (CASES["rulebook-dilated"], "coords"),
    "rulebook.reach_keys": (CASES["rulebook-huge-transposed"], "keys"),
    "rulebook.decode_keys": (CASES["rulebook-huge-transposed"], "coords"),
    "rulebook.search": (CASES["rulebook-dilated"], "table"),
    "rulebook.schedule": (_CONV, "records"),
    "rulebook.list_pairs": (_CONV.backward("weight"), "counts"),
    "rulebook.invert": (_CONV.backward("features"), "reverse"),
    "neighbours.search": (CASES["neighbours-repeats"], "table"),
    "sparse_conv.convolve": (_CONV, "out"),
    "sparse_conv.weight_grad": (_CONV.backward("weight"), "partials"),
    "sparse_conv.scale_rows": (_CHANNELWISE, "out"),
    "sparse_conv.sum_pairs": (_CHANNELWISE.backward("weight"), "partials"),
    "sparse_pool.reduce": (CASES["pool-sum"], "out"),
    "sparse_pool.collect": (CASES["pool-sum-grad"], "features_grad"),
}


NOT_EMPTY = [name for name, case in CASES.items() if all(np.size(x) for x in case.call.operands.values())]


def new_process(monkeypatch):
    monkeypatch.setattr(variants, "_trusted", set())
    monkeypatch.setattr(failures, "_verdicts", {})
    monkeypatch.setattr(failures, "_warned", set())
    registry.forget()


@pytest.fixture(autouse=True)
def no_verdicts(monkeypatch, tmp_path):
    monkeypatch.setenv("ODDCONV_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(variants, "is_trusted", IS_TRUSTED)
    new_process(monkeypatch)
    yield
    registry.forget()


@pytest.fixture
def comparisons(monkeypatch):
    """For each comparison, whether it was of a drawn sample."""
    made = []
    compare = check.compare

    def counted(*arguments, drawn):
        made.append(drawn)
        return compare(*arguments, drawn=drawn)

    monkeypatch.setattr(check, "compare", counted)
    return made


def plant_fault(monkeypatch, kernel, argument):
    """The kernel's floats come out 1% too large, and its integers one too small. None leads outside an operand."""
    run = declared()[kernel].jitted.run

    def faulty(**arguments):
        compiled = run(**arguments)
        written = arguments[argument]
        if written.is_floating_point():
            written *= 1.01
        elif argument == "bitmap":  # its counts must still hold
            written[:2] = written[:2].flip(0)
        else:
            written.copy_(torch.where(written > 0, written.long() - 1, written))
        return compiled

    monkeypatch.setattr(declared()[kernel].jitted, "run", faulty)


def kernels_of(function, *arguments):
    return [choice.kernel.name for choice in oddconv.explain(function, *arguments) if choice.key.device == "gpu"]


def test_forgetting_keeps_what_the_builder_of_a_rulebook_knew():
    sites = Sites(np.array([[0, 0, 0, 0], [0, 0, 0, 1]], np.int32), (1, 2, 2, 2))
    rulebook, _ = sites.follow(submanifold((3, 3, 3), (1, 1, 1)), build)
    rulebook.derived("schedule", lambda: "unchecked")
    check.forget_derived({"table": rulebook})
    assert rulebook.derived("schedule", lambda: "made again") == "made again"
    assert rulebook.structure.symmetric
    assert rulebook.has_distinct_sources


def test_every_kernel_gets_a_fault():
    assert WRITES.keys() == declared().keys()


@pytest.mark.parametrize("kernel", WRITES)
def test_a_planted_fault_never_reaches_the_caller(kernel, device, monkeypatch):
    layer, argument = WRITES[kernel]
    plant_fault(monkeypatch, kernel, argument)
    with pytest.warns(RuntimeWarning, match=f"{kernel}.* gives a wrong result") as caught:
        assert kernels_of(assert_right, layer, None, device)[-1] == "torch"
    report = next(str(warning.message) for warning in caught if "wrong result" in str(warning.message))
    assert f"oddconv {oddconv.__version__}, Triton " in report
    assert f"\n  {kernel}(" in report


@pytest.mark.triton_check
@pytest.mark.parametrize(("name", "dtype"), list(zip(NOT_EMPTY, itertools.cycle(["float32", "float16"]))))
def test_right_kernels_pass(name, dtype, device):
    assert kernels_of(CASES[name].run, None, device, dtype)[-1] == "triton"
    assert variants._trusted


def test_doctor_fails_on_a_wrong_kernel(on_device, monkeypatch):
    plant_fault(monkeypatch, "sparse_pool.reduce", "out")
    pooling = [(operator, kernel) for operator, kernel in doctor.tuned_kernels("gpu") if operator is SPARSE_POOL]
    monkeypatch.setattr(doctor, "tuned_kernels", lambda device: pooling)
    on_device()
    with pytest.warns(RuntimeWarning, match="wrong result"):
        results = {kernel: result for _, _, kernel, result in doctor._checked("gpu", [4])}
    assert results["torch"] == "ok"
    assert results["triton"].startswith("FAILED")


def test_a_fault_shows_although_the_real_operands_hide_it(on_device, monkeypatch):
    plant_fault(monkeypatch, "deform.forward", "out")
    zeros = torch.zeros(1, 2, 1, 1, device=on_device())
    with pytest.warns(RuntimeWarning, match="wrong result"):
        assert kernels_of(oddconv.torch.deform_conv2d, zeros, zeros, zeros) == ["torch"]


def test_a_verdict_serves_every_size_and_later_processes(device, comparisons, monkeypatch):
    assert kernels_of(_DEFORM.run, None, device) == ["triton"]
    assert comparisons == [True]
    cases.deform((2, 2, 4, 5), 2, (1, 2), extras=("bias",)).run(None, device)
    new_process(monkeypatch)
    assert kernels_of(_DEFORM.run, None, device) == ["triton"]
    assert comparisons == [True]


def test_a_mismatch_is_remembered_too(device, comparisons, monkeypatch):
    plant_fault(monkeypatch, "sparse_pool.reduce", "out")
    for _ in range(2):
        new_process(monkeypatch)
        with pytest.warns(RuntimeWarning, match="out is off by"):
            assert_right(CASES["pool-sum"], None, device)
    assert comparisons == [True]


@pytest.mark.parametrize("change", ["dtype", "card", "triton"])
def test_a_verdict_serves_nothing_else(change, device, comparisons, monkeypatch):
    CASES["pool-sum"].run(None, device)
    new_process(monkeypatch)
    if change == "card":
        monkeypatch.setattr("oddconv.kernels.gpu.launching.card_name", lambda index: "Another card")
    if change == "triton":
        monkeypatch.setattr("triton.__version__", "3.99.0")
    CASES["pool-sum"].run(None, device, "float16" if change == "dtype" else None)
    assert comparisons == [True, True]


def test_operands_in_any_order_and_alignment_have_a_sample(device, comparisons):
    call = _CONV.on(device)
    features, weight = call.operands["features"], call.operands["weight"]
    shifted = torch.cat([features.new_zeros(1), features.flatten()])[1:].view_as(features)
    gapped = torch.cat([features, features], 1)[:, 1:4]
    for x, filters in itertools.product([shifted, gapped], [weight.contiguous(), weight[:1].expand_as(weight)]):
        call._replace(operands=call.operands | {"features": x, "weight": filters}).run(None, cases.DeviceCaller)
    assert comparisons == [True] * 4


def test_a_variant_that_no_sample_reaches_is_checked_on_the_call_itself(device, comparisons, monkeypatch):
    layer = CASES["neighbours-sorted"]
    plant_fault(monkeypatch, "neighbours.search", "table")
    monkeypatch.setattr(variants, "_launched", set())
    with pytest.warns(RuntimeWarning, match="wrong result"):
        assert_right(layer, None, device)
    assert comparisons == [False]


def test_later_layers_do_not_inherit_a_faulty_kernels_tables(on_device, monkeypatch):
    indices = torch.from_numpy(cases.sites(40, (4, 4, 4)))
    features = torch.from_numpy(cases.floats(40, 3))
    net = sparse.SparseSequential(*(sparse.SubMConv3d(3, 3, (1, 1, 3), indice_key="same", bias=b) for b in (0, 1)))
    expected = net(sparse.SparseConvTensor(features, indices, [4, 4, 4], 2)).features
    device = on_device()
    plant_fault(monkeypatch, "rulebook.schedule", "records")
    with pytest.warns(RuntimeWarning, match="wrong result"):
        actual = net.to(device)(sparse.SparseConvTensor(features.to(device), indices.to(device), [4, 4, 4], 2))
    torch.testing.assert_close(actual.features.cpu(), expected)


def spconv_step(features, indices):
    net = sparse.SparseSequential(
        sparse.SubMConv3d(3, 3, (1, 1, 3)),
        sparse.SparseConv3d(3, 3, (1, 1, 2), 2, indice_key="down"),
        sparse.SparseInverseConv3d(3, 3, (1, 1, 2), indice_key="down"),
    )
    return net.to(features.device)(sparse.SparseConvTensor(features, indices, [4, 4, 4], 2)).features


def minkowski_step(features, indices):
    net = torch.nn.Sequential(
        minkowski.MinkowskiConvolution(3, 3, (1, 1, 3), dimension=3),
        minkowski.MinkowskiConvolution(3, 3, (1, 1, 3), 2, dimension=3),
    )
    return net.to(features.device)(minkowski.SparseTensor(features, indices)).F


@pytest.mark.parametrize("step", [spconv_step, minkowski_step])
@pytest.mark.parametrize("drawn", [False, pytest.param(True, marks=pytest.mark.triton_check)])
def test_a_training_step_passes_its_checks(step, drawn, on_device, comparisons, monkeypatch):
    """The layers' own holders of sites reach the check, with or without samples."""
    if not drawn:
        monkeypatch.setattr(check, "small_calls", lambda problem, operands: [])
    device = on_device()
    indices = torch.from_numpy(cases.sites(40, (4, 4, 4))).to(device)
    features = torch.from_numpy(cases.floats(40, 3)).to(device).requires_grad_()
    assert "triton" in kernels_of(lambda: step(features, indices).square().sum().backward())
    assert drawn in comparisons


def test_the_random_state_is_left_alone(device, comparisons):
    def states():
        cuda = torch.cuda.get_rng_state().tolist() if device.type == "cuda" else None
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), cuda  # noqa: NPY002

    before = states()
    for layer in (_DEFORM, _CONV, CASES["rulebook-dilated"], CASES["nms"], CASES["attention-narrow"]):
        layer.run(None, device)
    assert len(comparisons) >= 5
    assert states() == before


def test_graph_capture_gets_the_fallback_and_no_check(device, comparisons, monkeypatch):
    plant_fault(monkeypatch, "sparse_conv.convolve", "out")
    with monkeypatch.context() as patch, warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        patch.setattr(check, "is_capturing", lambda device: True)
        assert_right(_CONV, None, device)
    assert comparisons == []
    with pytest.warns(RuntimeWarning, match="wrong result"):
        assert_right(_CONV, None, device)
