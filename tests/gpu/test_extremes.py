"""Values that the usual cases lack, for which the kernels have code of their own. `test_coverage` watches these too."""

import numpy as np
import pytest
import torch

from oddconv.dispatch import registry
from tests.gpu import cases
from tests.gpu.cases import CASES
from tests.gpu.test_against_reference import check


def edited(case, name, place, value):
    """The case with one value of one operand replaced."""
    array = case.call.operands[name].copy()
    array[place] = value
    return case._replace(call=case.call._replace(operands=case.call.operands | {name: array}))


_DEFORM = CASES["deform-offsets-for-each-channel"]
EXTREMES = {
    "far-above-a-level": edited(CASES["attention-narrow"], "locations", np.s_[0, 0, ..., 1], -2),
    "a-vast-offset-down": edited(_DEFORM, "offset", np.s_[0, 0, 1], 1e30),
    "a-vast-offset-across": edited(_DEFORM, "offset", np.s_[0, 1, 1], -1e30),
    "a-box-with-no-width": edited(CASES["contain"], "boxes", np.s_[2, 4], 0),
    "a-box-with-no-height": edited(CASES["contain"], "boxes", np.s_[2, 5], 0),
    "pooling-nan": edited(CASES["pool-max"], "features", np.s_[::3, 0], np.nan),
    # The last site is at 1 in the second sample, and looks for one at 2, which is still inside the bounding box.
    "past-the-last-site": edited(
        cases.neighbours(3, (20,), (0, 1)), "coords", np.s_[:], np.array([(0, 0), (0, 5), (1, 1)])
    ),
}


@pytest.mark.parametrize("name", EXTREMES)
def test_against_the_reference(name, family, device):
    check(EXTREMES[name], family, device)


def test_an_entry_past_the_features_names_no_row(device):
    pytest.importorskip("triton")
    past, absent = (edited(CASES["pool-sum"], "table", np.s_[0, :2], row) for row in (9, -1))
    torch.testing.assert_close(past.run("triton", device), absent.run("triton", device), rtol=0, atol=0)


def test_more_pages_than_a_program_counts_at_once(device):
    pytest.importorskip("triton")
    from oddconv.kernels.gpu.rulebook import outputs

    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(outputs, "_AT_ONCE", 2)
            registry.forget()
            check(CASES["rulebook-pages"], "triton", device)
    finally:
        registry.forget()
