"""The cases reach all of the Triton kernels' code: each branch, each mask's two sides, and several tiles.

The kernels are watched while they run, so a new kernel or branch needs only a case.
"""

from collections import defaultdict

import pytest
import torch

from oddconv.dispatch import registry
from tests.gpu import test_extremes, test_points, test_rulebooks
from tests.gpu.cases import CASES
from tests.gpu.declared import declared
from tests.gpu.test_against_reference import check

pytest.importorskip("triton")
pytestmark = [
    pytest.mark.triton_check,
    pytest.mark.skipif(torch.cuda.is_available(), reason="only Triton's interpreter can be watched"),
]


def run_everything(device):
    for case in (*test_extremes.EXTREMES.values(), *CASES.values()):
        check(case, "triton", device)
    test_extremes.test_an_entry_past_the_features_names_no_row(device)
    test_extremes.test_more_pages_than_a_program_counts_at_once(device)
    for counts in test_points.BAD_COUNTS:
        with test_points.noted_failures():
            test_points.with_counts(test_points.SEARCHES["within"], "counts", counts).run("triton", device)
    test_rulebooks.test_sites_past_the_end("strided", "triton", device)
    for site in [(-1, 0), (2, 0), (0, -1)]:
        test_rulebooks.test_a_bad_site_in_a_later_block_is_named(site, "triton", device)
    torch.set_float32_matmul_precision("high")
    try:
        with_nan = test_extremes.edited(CASES["conv-groups"], "features", (slice(None, None, 2), 0), float("nan"))
        assert with_nan.run("triton", device)["out"].isnan().any()  # `test_tf32` checks the other values
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.fixture(scope="module")
def programs():
    """The most programs in one launch, by kernel."""
    return defaultdict(int)


@pytest.fixture(scope="module")
def watcher(device, trusted_kernels, programs):
    """After every case has run, and given the reference's answer."""
    from oddconv.kernels.gpu.launching import TritonKernel
    from tests.gpu.watching import Watcher

    launch = TritonKernel.launch

    def counted(kernel, count, arguments):
        programs[kernel.name] = max(programs[kernel.name], count)
        return launch(kernel, count, arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TritonKernel, "launch", counted)
        watcher = Watcher(patch)
        run_everything(device)
    registry.forget()
    return watcher


def test_every_kernel_runs_on_several_tiles(watcher, programs):
    assert [name for name in declared() if programs[name] < 2] == []


def test_every_loop_goes_round_again(watcher):
    assert watcher.most_turns
    assert [place for place, turns in watcher.most_turns.items() if turns < 2] == []


def test_every_condition_and_comparison_comes_out_both_ways(watcher):
    assert watcher.outcomes
    one_way = {place: seen for place, seen in watcher.outcomes.items() if len(seen) < 2}
    # This keeps a store inside the bitmap whatever the sites are. No case, even of bad sites, makes it false.
    one_way.pop(("rulebook._mark_cells", "key >= 0"), None)
    assert not one_way, "\n".join(f"{place} is only {seen}" for place, seen in one_way.items())
