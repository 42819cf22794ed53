"""PyTorch's own checks of an op: its schema, its fake tensors, its autograd, and tracing with dynamic shapes."""

import pytest
import torch

from tests.pytorch.op_cases import REGISTERED, calls_of


def test_the_ops_are_found():
    assert {"deform_conv", "sparse_pool_every_row_backward", "cells", "moved_levels"} < REGISTERED


@pytest.mark.parametrize("name", sorted(REGISTERED))
def test_opcheck(name):
    # A backward op is traced with its forward op, and has no gradient of its own.
    checks = {"test_utils": ("test_schema", "test_faketensor")} if name.endswith("_backward") else {}
    for call in calls_of(name):
        assert set(torch.library.opcheck(call.op, call.arguments, **checks).values()) == {"SUCCESS"}
