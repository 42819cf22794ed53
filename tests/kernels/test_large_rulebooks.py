"""Rulebooks of many chunks, which the definition's samples are too small for."""

import numpy as np
import pytest

import oddconv
from oddconv.dispatch import registry
from oddconv.kernels.cases import Case
from oddconv.kernels.cpu.rulebook import keys, matching, pairs
from oddconv.kernels.cpu.runtime import threads
from oddconv.ops.rulebook import RULEBOOK
from oddconv.ops.sparse_conv import SPARSE_CONV
from tests.kernels.cases import assert_answers

WINDOWS = {
    "submanifold": {"kernel_size": (2, 3, 5)},
    "strided": {"kernel_size": 3, "stride": (2, 3, 2), "padding": (0, 1, 2), "dilation": (1, 1, 2)},
    "transposed": {"kernel_size": (1, 2, 3), "stride": 2, "padding": (0, 0, 1)},
}


@pytest.fixture(autouse=True)
def short_tasks(monkeypatch):
    monkeypatch.setattr(keys, "_FEWEST_IN_A_CHUNK", 70)
    monkeypatch.setattr(matching, "_SHORTEST", 32)
    monkeypatch.setattr(pairs, "_PART_ROWS", 50)
    monkeypatch.setattr(threads, "THREAD_WORK", 1)
    registry.forget()  # the plans that were recorded with other lengths
    yield
    registry.forget()


def clusters(side, repeats):
    """Dense clumps, the grid's two corners among them, in no order."""
    rng = np.random.default_rng(side)
    corners = np.array([[0, 0, 0], [side - 7] * 3, rng.integers(0, side - 7, 3)])
    cells = corners[rng.integers(0, 3, 900)] + rng.integers(0, 7, (900, 3))
    sites = np.column_stack([rng.integers(0, 2, 900), cells])
    return rng.permutation(sites if repeats else np.unique(sites, axis=0))


@pytest.mark.parametrize("repeats", [False, True], ids=["distinct", "repeated"])
@pytest.mark.parametrize("side", [20, 1020, 200_000], ids=["full", "near 2**31 cells", "64-bit keys"])
@pytest.mark.parametrize("kind", WINDOWS)
def test_they_match_the_reference_at_any_thread_count(kind, side, repeats):
    attributes = {"kind": kind, "batch": 2, "size": (side,) * 3, "target_size": (), "lenient": repeats, **WINDOWS[kind]}
    case = Case(RULEBOOK, {"coords": clusters(side, repeats), "targets": None}, attributes)
    with oddconv.options(threads=1):
        alone = case.run("merge")
    with oddconv.options(threads=5):
        np.testing.assert_equal(case.run("merge"), alone)
    assert_answers(case, alone)


def test_gradients_through_pairs_that_are_sorted_in_parts():
    rng = np.random.default_rng(0)
    operands = {"table": rng.integers(-300, 700, (3, 2500), np.int32).clip(-1), "bias": np.zeros(3, "float32")}
    for name, shape in {"features": (700, 5), "weight": (3, 5, 3), "grad": (2500, 3)}.items():
        operands[name] = rng.standard_normal(shape, "float32")
    case = Case(SPARSE_CONV.gradient, operands, {}, frozenset({"features", "weight", "bias"}))
    assert_answers(case, case.run("tiled"))
