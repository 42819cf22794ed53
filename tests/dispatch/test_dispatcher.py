"""Scores, registration, prepared kernels and options."""

import os

import numpy as np
import pytest

import oddconv
from oddconv.dispatch import caller
from oddconv.dispatch.options import thread_count
from oddconv.ops.transposed import TRANSPOSED

OP = "depthwise_conv2d_transpose"
X, WEIGHT = np.ones((1, 2, 3, 3), np.float32), np.ones((2, 1, 2, 2), np.float32)


class Sevens(oddconv.Kernel):
    name = "sevens"

    def __init__(self):
        self.events = []

    def score(self, problem):
        return 99 if problem.batch == 1 else oddconv.Declined("one image only")

    def prepare(self, problem, constants):
        self.events.append(("prepare", problem.size, sorted(constants)))
        return problem.size

    def run(self, problem, state, /, **operands):
        return np.full(problem.out_shape, 7, problem.dtype)

    def release(self, state):
        self.events.append(("release", state))


@pytest.fixture
def sevens():
    oddconv.depthwise_conv_transpose2d(X, WEIGHT)  # so that an earlier choice is there to be forgotten
    oddconv.register_kernel(OP, kernel := Sevens(), dtypes=["float32"])
    yield kernel
    assert oddconv.unregister_kernel(OP, "sevens") is kernel
    assert oddconv.depthwise_conv_transpose2d(X, WEIGHT).max() == 4


def test_the_best_score_runs(sevens):
    assert (oddconv.depthwise_conv_transpose2d(X, WEIGHT) == 7).all()
    assert sevens.events == [("prepare", (3, 3), []), ("release", (3, 3))]


@pytest.mark.parametrize(
    ("x", "reason"), [(X.repeat(2, 0), "one image only"), (X.astype(float), "takes float32, not float64")]
)
def test_explain_gives_each_reason(sevens, x, reason):
    (choice,) = explanation = oddconv.explain(oddconv.depthwise_conv_transpose2d, x, WEIGHT.astype(x.dtype))
    assert choice.kernel.name == "phased"
    assert f"sevens: declined: {reason}" in str(explanation)
    assert "reference: score 0" in str(explanation)


def test_a_model_prepares_once_for_each_shape(sevens):
    node = caller.Caller(TRANSPOSED, constants={"weight": WEIGHT})
    for x in (X, X, X[:, :, :2], X[:, :, :2]):
        node({"x": x, "weight": WEIGHT}, {})
    del node
    prepared = [("prepare", size, ["weight"]) for size in ((3, 3), (2, 3))]
    assert sevens.events == [*prepared, ("release", (3, 3)), ("release", (2, 3))]


def test_a_users_kernel_never_sees_a_norm(sevens):
    """It comes between the bias and the residual, so the rest of the epilogue is applied afterwards too."""
    norm = {"mean": [1, 9], "variance": [3, 3], "scale": [2, 1], "shift": [1, 0]}
    operands = {name: np.array(values, np.float32) for name, values in norm.items()}
    operands |= {"x": X, "weight": WEIGHT, "residual": np.full((1, 2, 4, 4), 0.5, np.float32)}
    out = caller.Caller(TRANSPOSED)(operands, {"relu": True, "eps": 1.0})
    assert out[0, :, 0, 0].tolist() == [7.5, 0]


def test_registration_errors(sevens):
    with pytest.raises(ValueError, match="already has a kernel named 'sevens'"):
        oddconv.register_kernel(OP, Sevens())
    with pytest.raises(ValueError, match="no kernel named 'eights'"):
        oddconv.unregister_kernel(OP, "eights")
    with pytest.raises(TypeError, match="kernel must be"):
        oddconv.register_kernel(OP, len)


def test_a_large_problem_on_the_reference_warns_once(monkeypatch, recwarn):
    monkeypatch.setattr(caller, "_SLOW_WORK", 0)
    monkeypatch.setattr(caller, "_warned", set())
    withdrawn = [oddconv.unregister_kernel(OP, name) for name in ("channels_last", "phased")]
    try:
        assert [oddconv.depthwise_conv_transpose2d(x, WEIGHT).max() for x in (X, X[:, :, :2])] == [4, 4]
    finally:
        for kernel in withdrawn:
            oddconv.register_kernel(OP, kernel, dtypes=("float16", "float32", "float64"))
    assert ["reference" in str(warning.message) for warning in recwarn] == [True]


def test_weights_written_in_place_are_read_again():
    weight, offset = np.ones((2, 2, 1, 1), np.float32), np.zeros((1, 2, 3, 3), np.float32)
    assert oddconv.deform_conv2d(X, offset, weight).max() == 2
    weight *= 3
    assert oddconv.deform_conv2d(X, offset, weight).max() == 6


def test_options_nest_and_override_the_environment(monkeypatch):
    monkeypatch.setenv("ODDCONV_THREADS", "3")
    with oddconv.options(threads=5), oddconv.options(use_stride_kernel=False):
        assert thread_count() == 5
    assert thread_count() == 3
    monkeypatch.setenv("ODDCONV_THREADS", "many")
    with pytest.raises(ValueError, match="ODDCONV_THREADS"):
        thread_count()


@pytest.mark.parametrize("options", [{"threads": 0}, {"threads": 1.5}, {"affinity": []}, {"affinity": [10**6]}])
def test_bad_options(options):
    with pytest.raises(ValueError, match=next(iter(options))), oddconv.options(**options):
        pass


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs Linux")
def test_affinity_is_restored():
    before = os.sched_getaffinity(0)
    with oddconv.options(threads=2, affinity=[min(before)]):
        out = oddconv.depthwise_conv_transpose2d(np.ones((8, 2, 64, 64), np.float32), WEIGHT, stride=2)
    assert (out == 1).all()
    assert os.sched_getaffinity(0) == before
