"""Work is cut finely enough for many cores, and the cuts change neither the answer nor, with the threads, a bit."""

import tracemalloc

import numpy as np
import pytest

import oddconv
from oddconv.base.drawing import Draw, Sample
from oddconv.kernels.cases import Case
from oddconv.kernels.cpu.deform import backward, windows
from oddconv.kernels.cpu.runtime import buffers, threads
from oddconv.kernels.cpu.sparse_conv.forward import Product
from oddconv.ops.aggregate import AGGREGATE
from oddconv.ops.deform import DEFORM
from oddconv.ops.sparse_conv import SPARSE_CONV
from tests.kernels.cases import assert_answers, case


def deformable(channels, side, spread):
    rng = np.random.default_rng(side)
    shapes = {"x": channels, "grad": channels, "offset": 18, "mask": 9}
    operands = {name: rng.standard_normal((1, count, side, side), "float32") for name, count in shapes.items()}
    operands |= {"weight": rng.standard_normal((channels, channels, 3, 3), "float32"), "bias": None}
    operands["offset"] *= spread
    return Case(DEFORM.gradient, operands, {"padding": 1}, frozenset({"x", "offset", "mask", "weight"}))


def assert_right_at_any_thread_count(each):
    with oddconv.options(threads=1):
        alone = each.run(None)
    for count in (7, 32):
        with oddconv.options(threads=count):
            np.testing.assert_equal(each.run(None), alone)
    assert_answers(each, alone)


@pytest.mark.parametrize("spare_bytes", [0, 1 << 30], ids=["bands joined", "bands apart"])
@pytest.mark.parametrize("operator", [DEFORM.gradient, AGGREGATE.gradient], ids=lambda operator: operator.name)
def test_awkward_cases_in_bands_and_cuts_of_taps(operator, spare_bytes, monkeypatch):
    monkeypatch.setattr(backward, "_TASK_WORK", 1)
    monkeypatch.setattr(backward, "_SHORTEST_BAND", 4)
    monkeypatch.setattr(windows, "_MOST_IMAGES", 1)
    monkeypatch.setattr(windows, "_SPARE_BYTES", spare_bytes)
    monkeypatch.setattr(threads, "THREAD_WORK", 1)
    for seed in range(25):
        assert_right_at_any_thread_count(case(operator, seed))


@pytest.mark.parametrize(("channels", "side"), [(64, 48), (256, 12)])
def test_one_image_gives_the_backward_pass_32_tasks(channels, side, monkeypatch):
    launches, share = [], threads.share

    def noted(function, block, tasks, work, *rest):
        launches.append((work, tasks))
        share(function, block, tasks, work, *rest)

    monkeypatch.setattr(threads, "PATIENCE", 0)
    monkeypatch.setattr(threads, "share", noted)
    assert_right_at_any_thread_count(deformable(channels, side, spread=2))
    assert max(launches)[1] >= 32


def test_offsets_across_the_whole_image_do_not_give_each_band_a_copy_of_it(monkeypatch):
    monkeypatch.setattr(windows, "_SPARE_BYTES", 0)
    each = deformable(64, 128, spread=60)
    each.run(None)
    buffers.release()
    tracemalloc.start()
    try:
        each.run(None)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 10 * each.operands["x"].nbytes


@pytest.mark.parametrize("operator", [SPARSE_CONV, SPARSE_CONV.gradient], ids=lambda operator: operator.name)
def test_a_wide_sparse_layer_on_few_sites_is_cut_by_columns(operator, monkeypatch):
    draw, width = Draw(seed=0), 2 * 150
    table = draw.rng.integers(-1, 100, (27, 100), np.int32)
    operands = {"features": draw.floats(100, width), "weight": draw.floats(27, width // 2, width), "table": table}
    epilogue = {"bias": draw.floats(width), "residual": draw.floats(100, width)}
    monkeypatch.setattr(threads, "THREAD_WORK", 1)
    each = Case.of(operator, Sample(operands | epilogue, {"relu": True}), draw, every_gradient=True)
    assert Product(each.problem, width // 2, width // 2).cut(rows=100, threads=7)[1] > 1
    assert_right_at_any_thread_count(each)
