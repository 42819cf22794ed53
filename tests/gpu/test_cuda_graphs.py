"""An op either needs nothing from the host once it is warm, or is tagged so that CUDA graphs leave it out."""

import gc

import pytest
import torch

import oddconv.torch.boxes
import oddconv.torch.sparse  # noqa: F401 (which defines its ops)
from oddconv.dispatch import registry
from oddconv.kernels.cases import tuned_kernels, usual_cases
from oddconv.torch.engine.library import Op
from tests.gpu.cases import CASES, Case, DeviceCaller
from tests.gpu.reads import host_traffic

KERNELS = {f"{operator.name}-{kernel.name}": (operator, kernel.name) for operator, kernel in tuned_kernels("gpu")}


def cases_of(operator):
    chosen = [case for case in CASES.values() if case.call.operator is operator]
    return chosen or [Case(case) for case in usual_cases(operator, [4])]


@pytest.mark.parametrize("name", KERNELS)
def test_an_operator_reads_the_device_only_if_it_says_so(name, device, monkeypatch):
    """Triton's kernels cannot reach the host, so they are run only where it goes on to use their results."""
    operator, kernel = KERNELS[name]
    found, call = [], DeviceCaller.__call__

    def twice(caller, *args):
        result = call(caller, *args)
        if caller.operator is operator:
            with host_traffic() as traffic:
                call(caller, *args)
            found.extend(traffic)
        return result

    if kernel == "triton":
        pytest.importorskip("triton")
        if device.type == "cpu" and not operator.reads_device:
            monkeypatch.setattr("oddconv.kernels.gpu.launching.Configured.enqueue", lambda *args, **kwargs: None)
    monkeypatch.setattr(DeviceCaller, "__call__", twice)
    for case in cases_of(operator)[: 1 if operator.reads_device else None]:
        case.run(kernel, device)
    registry.forget()
    assert bool(found) == operator.reads_device, set(found)


@pytest.mark.skipif(not hasattr(torch.Tag, "cudagraph_unsafe"), reason="this PyTorch has no such tag")
def test_the_tag_follows_the_definition():
    ops = {op._op: op.operator for op in gc.get_objects() if issubclass(type(op), Op)}
    tagged = {op for op in ops if torch.Tag.cudagraph_unsafe in op.tags}
    assert tagged == {op for op, operator in ops.items() if operator.reads_device}
    assert {op.name() for op in tagged} == {
        f"oddconv::{name}" for name in ("rulebook", "neighbours", "cells", "boxes_nms")
    }
    assert torch.Tag.cudagraph_unsafe in torch.ops.oddconv.moved_levels.default.tags
