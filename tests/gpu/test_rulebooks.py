"""The rulebook's kernels on what its random problems seldom hold, and the schedule, which no result depends on."""

import itertools
import warnings

import numpy as np
import pytest
import torch

from oddconv.dispatch import registry
from oddconv.ops.rulebook import RULEBOOK
from oddconv.ops.table import Rulebook
from tests.gpu import cases
from tests.gpu.cases import Case
from tests.gpu.test_against_reference import check, sampled

pytest.importorskip("triton")

from oddconv.kernels.gpu.rulebook import outputs, schedule


def on_sites(kind, coords, size, kernel, **attributes):
    attributes |= {"kind": kind, "batch": 2, "size": size, "kernel_size": kernel, "lenient": True}
    return Case.of(RULEBOOK, {"coords": np.array(coords)}, attributes)


@pytest.mark.parametrize("most_cells", [outputs.MOST_CELLS, 0], ids=["bitmap", "sorted"])
def test_random_windows(most_cells, device, monkeypatch):
    monkeypatch.setattr(outputs, "MOST_CELLS", most_cells)
    problems = (case for case in sampled(RULEBOOK) if case.call.problem.window.taps <= 9)
    makers = (case for case in problems if most_cells or case.call.problem.kind in ("strided", "transposed"))
    for case in itertools.islice(makers, 12 if most_cells else 4):
        check(case, "triton", device)


@pytest.mark.parametrize("kind", ["submanifold", "strided", "transposed", "inverse"])
@pytest.mark.parametrize(("stride", "dilation"), [(1, 1), (2, 1), (1, 4), (2, 3)])
@pytest.mark.parametrize("repeats", [False, True])
def test_a_line_steps_over_the_sites_between_its_taps(kind, stride, dilation, repeats, device):
    """Distinct sites fill the grid. Repeated ones are four to a cell."""
    case = cases.rulebook(kind, 160 if repeats else 40, (20,), 4, repeats, stride=stride, dilation=dilation, padding=2)
    check(case, "triton", device)


def test_marks_at_the_ends_of_words_and_pages(device):
    positions = [*range(64), 95, 8191, 8192, 19_999]
    check(on_sites("strided", [(b, x) for b in (1, 0) for x in positions], (20_000,), 1), "triton", device)


def test_more_pages_than_a_program_adds_up_at_once(device, monkeypatch):
    monkeypatch.setattr(outputs, "_AT_ONCE", 2)
    registry.forget()
    try:
        check(cases.rulebook("strided", 20, (150, 170), 1), "triton", device)
    finally:
        registry.forget()


def test_sites_that_reach_no_output(device):
    check(on_sites("strided", [(0, 1), (1, 3)], (6,), 1, stride=2), "triton", device)


@pytest.mark.parametrize("kind", ["submanifold", "strided", "transposed"])
def test_sites_past_the_end(kind, family, device):
    """In the declared grid, the first two would have one key."""
    case = on_sites(kind, [(0, 0, 4), (0, 1, 0), (0, 0, 3), (1, 3, 3), (1, 4, 3), (1, 2**20, 2**30)], (4, 4), 3)
    with pytest.warns(UserWarning, match="past the end"):
        case.run(family, device)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "some indices lie past the end")
        check(case, family, device)


@pytest.mark.parametrize("site", [(-1, 0), (2, 0), (0, -1), (2**40, 0)])
def test_a_bad_site_in_a_later_block_is_named(site, family, device):
    with pytest.raises(ValueError, match="row 300"):
        on_sites("strided", [*((0, x) for x in range(300)), site], (300,), 1).run(family, device)


def test_a_repeat_across_two_blocks_is_found(family, device):
    call = on_sites("submanifold", [(0, x) for x in (*range(300), 255)], (300,), 1).call
    with pytest.raises(ValueError, match="row 300 is a duplicate of row 255"):
        Case(call._replace(attributes=call.attributes | {"lenient": False})).run(family, device)


@pytest.mark.parametrize("count", [1, 2, 3, 64, 65, 320, 4096 + 130])
def test_a_schedule_puts_rows_with_the_same_taps_together(count, device):
    """Any order gives the right sums, so only this notices a poor one."""
    tap_of = torch.randint(5, (count,), generator=torch.Generator().manual_seed(count))
    table = torch.where(torch.arange(5)[:, None] == tap_of, 0, -1).int()
    records = schedule.Scheduler(5)(Rulebook(table.to(device)), 1).cpu()
    order = records[:, : schedule.TILE].flatten()[:count]
    assert order.sort().values.tolist() == list(range(count))
    for chunk in tap_of[order].split(4096):
        assert len(chunk.unique_consecutive()) == len(chunk.unique())
    listed = records[:, 6 * schedule.TILE + 5]
    assert listed.tolist() == [len(tile.unique()) for tile in tap_of[order].split(schedule.TILE)]
