"""The point operators give the CPU's very bits, and refuse what only the device can see."""

import contextlib
from unittest import mock

import numpy as np
import pytest
import torch

from oddconv.cli import doctor
from oddconv.kernels.gpu import assertions
from oddconv.kernels.gpu.clouds import fallback
from oddconv.ops.points import FARTHEST, NEAREST, WITHIN
from oddconv.torch import points
from tests.gpu import cases
from tests.gpu.cases import CASES, Case
from tests.gpu.test_against_reference import check
from tests.gpu.test_extremes import edited

SEARCHES = {
    "nearest": cases.search(NEAREST, (2, 3, 1), (2, 3, 1), k=2),
    "within": cases.search(WITHIN, (2, 3, 1), (2, 3, 1), radius=9.0, k=2, hollow=0.0),
}
COUNTED = {
    "farthest": (cases.farthest((2, 3, 1), (2,)), "counts"),
    **{f"{name}-{counts}": (case, counts) for name, case in SEARCHES.items() for counts in ("counts", "query_counts")},
}
# For six rows. The last adds up to six in 64 bits.
BAD_COUNTS = [(2, 3, 0), (2, 3, 2), (4, -1, 3), (2**40, 0, 0), (2**63 - 1, 2**63 - 1, 8)]


@contextlib.contextmanager
def noted_failures():
    """The messages of the assertions that fail. The call goes on, as in a build of PyTorch that leaves them out."""
    messages = []
    with mock.patch("torch._assert_async", lambda condition, message: condition or messages.append(message)):
        yield messages


def with_counts(case, name, counts):
    return case._replace(call=case.call._replace(operands=case.call.operands | {name: np.array(counts, np.int64)}))


@pytest.mark.parametrize("name", COUNTED)
def test_bad_counts_are_refused_and_lead_to_no_bad_access(name, family, device):
    case, operand = COUNTED[name]
    for counts in BAD_COUNTS:
        with noted_failures() as messages:
            with_counts(case, operand, counts).run(family, device)
        (message,) = messages
        assert f"{operand} must not be negative, and must add up to the 6 rows" in message
        assert len(message) < 255  # the most that a device can report


def test_counts_are_checked_when_nothing_is_asked(family, device):
    no_samples = with_counts(cases.farthest(6, (2,)), "counts", ())
    no_queries = with_counts(cases.search(NEAREST, (6,), (0,), k=2), "counts", (5,))
    for case in (no_samples, no_queries):
        with noted_failures() as messages:
            case.run(family, device)
        assert len(messages) == 1


@pytest.mark.parametrize("row", [-2, 5, 2**32, -(2**40)])
def test_a_bad_row_is_refused_and_leads_to_no_bad_access(row, family, device):
    case = edited(cases.gather(5, 3, (2, 2), weighted=True), "rows", (1, 1), row)
    for call in (case, case.backward()):
        with noted_failures() as messages:
            call.run(family, device)
        assert messages == ["rows must be -1, or from 0 to below the 5 rows of features, got another"]


def test_an_assertion_raises_and_has_a_stand_in(monkeypatch):
    with pytest.raises(RuntimeError, match="bad"):
        assertions.require(torch.tensor(False), "bad")
    monkeypatch.delattr(torch, "_assert_async")
    assertions.require(torch.tensor(True), "bad")
    with pytest.raises(ValueError, match="bad"):
        assertions.require(torch.tensor(False), "bad")


def test_a_missing_row_ignores_its_weight_and_gradient(family, device):
    case = edited(cases.gather(5, 3, (3, 2), weighted=True), "rows", 0, -1)
    case = edited(case, "weights", 0, np.nan)
    for call in (case, edited(case.backward(), "grad", 0, np.inf)):
        assert all(x.isfinite().all() for x in call.run(family, device).values())


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("channels", "k"), [(0, 2), (3, 0)])
def test_a_gather_of_nothing(channels, k, weighted, family, device):
    case = cases.gather(5, channels, (3, k), weighted)
    check(case, family, device)
    check(case.backward(), family, device)


@pytest.mark.parametrize("scale", [1, 1e-21, 1e19], ids=["plain", "subnormal", "overflowing"])
def test_rounding_decides_as_on_the_cpu(scale, family, device):
    """The points are on a sphere about the first, so that only rounding tells their distances apart."""
    sphere = cases.floats(200, 3)
    sphere *= np.float32(1.9 * scale) / np.linalg.norm(sphere, axis=1, keepdims=True)
    sphere[0] = 0
    operands = {"points": sphere, "queries": sphere[:2]}
    for case in (
        Case.of(FARTHEST, {"points": sphere}, {"picks": (4,)}),
        Case.of(NEAREST, operands, {"k": 8}),
        Case.of(WITHIN, operands, {"radius": 1.9 * scale, "k": 200, "hollow": 0.0}),
    ):
        expected = case.call.answer()
        for name, value in case.run(family, device).items():
            np.testing.assert_array_equal(value.cpu(), expected[name])


@pytest.mark.parametrize("name", ["nearest-samples", "within-shell"])
def test_the_fallback_in_several_blocks(name, device, monkeypatch):
    monkeypatch.setattr(fallback, "_PAIRS", 200)
    check(CASES[name], "torch", device)


def test_a_level_of_pointnet_gives_the_cpus_results(family, on_device):
    def level(device):
        cloud = torch.from_numpy(cases.floats(50, 4)).to(device)[:, :3]
        features = torch.from_numpy(cases.floats(50, 5)).to(device).requires_grad_()
        picks = points.farthest(cloud, [3, 2], counts=[30, 20])
        counts = {"counts": [30, 20], "query_counts": [3, 2]}
        balls = points.within(cloud, cloud[picks], 2.0, 6, **counts)
        rows, distances = points.nearest(cloud, cloud[picks], 3, **counts)
        weights = distances.clone().requires_grad_()
        out = points.gather(features, balls).sum(1) * points.gather(features, rows, weights)
        return (picks, balls, rows, distances), (out, *torch.autograd.grad(out.sum(), (features, weights)))

    exact, close = level("cpu")
    actual = level(on_device())
    torch.testing.assert_close(actual[0], exact, rtol=0, atol=0, check_device=False)
    torch.testing.assert_close(actual[1], close, check_device=False)


def test_doctor_takes_an_infinite_distance_for_a_result(on_device):
    on_device()
    assert doctor._verdict(CASES["nearest-samples"].call, "torch", "gpu") == "ok"
