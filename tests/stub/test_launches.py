"""What reaches the driver, and what becomes of its answers."""

import json
from collections import defaultdict

import pytest
import torch
import triton

import oddconv
from oddconv.dispatch import registry
from oddconv.kernels.gpu.checking import check, variants
from oddconv.kernels.gpu.checking.comparison import Comparison
from oddconv.kernels.gpu.launching import Configured
from tests.gpu import cases
from tests.gpu.declared import declared
from tests.stub import driver

CPU = torch.device("cpu")
ONE_OF_EACH = [*cases.widest(16), *(cases.CASES[name] for name in cases.ONE_OF_EACH)]


def kernel_of(case):
    return oddconv.explain(case.run, None, CPU)[-1].kernel.name


def new_layer(channels):
    """A small layer, of a width that no other test has compiled."""
    return cases.sparse_pool(cases.any_table(9, 7, 3, 0.7), channels, "sum")


def test_a_direct_launch_tells_the_driver_what_tritons_own_would(nvidia, monkeypatch):
    enqueue = Configured.enqueue
    compared = set()

    def twice(self, programs, *groups, **arguments):
        registry.forget()
        enqueue(self, programs, *groups, **arguments)
        looked_up = nvidia.through_triton
        enqueue(self, programs, *groups, **arguments)
        own, direct = nvidia.launches[-2:]
        assert nvidia.through_triton == looked_up
        assert direct == own
        assert (direct.grid, direct.stream) == ((programs, 1, 1), driver.STREAM)
        given = [x for group in (*groups, arguments) for x in group.values()]
        pointers = {x.data_ptr().to_bytes(8, "little") for x in given if isinstance(x, torch.Tensor)}
        assert pointers <= set(direct.parameters)
        compared.add(self.kernel.name)

    monkeypatch.setattr(Configured, "enqueue", twice)
    for case in ONE_OF_EACH:
        case.run("triton", CPU, "float16")
    assert compared == declared().keys()


def test_a_direct_launch_is_not_used_for_a_pointer_of_another_alignment(nvidia):
    call = new_layer(8).on(CPU)
    features = call.operands["features"]
    shifted = torch.cat([features.new_zeros(1), features.flatten()])[1:].view_as(features)
    caller = cases.DeviceCaller(call.operator)
    for x in (features, features, shifted, features):
        call._replace(operands=call.operands | {"features": x}).run("triton", lambda operator: caller)
    first, second, other, last = (launch.function for launch in nvidia.launches[-4:])
    assert first == second == last != other


@pytest.mark.parametrize("warm", [False, True], ids=["first", "warm"])
@pytest.mark.parametrize(
    ("error", "words"), [(driver.OUT_OF_MEMORY, "out of memory"), (driver.ILLEGAL_ADDRESS, "illegal memory access")]
)
def test_an_error_of_the_driver_is_raised_and_the_layer_stays_on_triton(nvidia, error, words, warm, monkeypatch):
    layer = new_layer(9)
    if warm:
        layer.run(None, CPU)
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match=words):
        patch.setattr(nvidia, "launch_result", error)
        layer.run(None, CPU)
    assert kernel_of(layer) == "triton"


def test_a_load_that_finds_no_memory_is_tried_again(nvidia, monkeypatch):
    layer = new_layer(10)
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="out of memory"):
        patch.setattr(nvidia.load_result, "value", driver.OUT_OF_MEMORY)
        layer.run(None, CPU)
    assert kernel_of(layer) == "triton"


@pytest.mark.parametrize("error", [driver.INVALID_IMAGE, driver.NO_BINARY])
def test_a_rejected_binary_sends_the_layer_to_the_fallback(nvidia, error, monkeypatch):
    monkeypatch.setattr(nvidia.load_result, "value", error)
    with pytest.warns(RuntimeWarning, match=r"cannot build sparse_pool\.reduce.*kernel image"):
        assert kernel_of(new_layer(11)) == "torch"


def test_a_launch_that_the_card_cannot_hold_sends_the_layer_to_the_fallback(nvidia, monkeypatch):
    monkeypatch.setattr(nvidia, "launch_result", driver.OUT_OF_RESOURCES)
    with pytest.warns(RuntimeWarning, match="too many resources"):
        assert kernel_of(new_layer(9)) == "torch"


@pytest.mark.parametrize("hook", ["jit_cache_hook", "jit_post_compile_hook"])
def test_a_compile_hook_gets_every_kernels_constants(card, hook, monkeypatch):
    seen = {}

    def monitor(*, fn, compile, **rest):
        seen[fn.jit_function] = json.loads(compile["specialization_data"])

    monkeypatch.setattr(triton.knobs.runtime, hook, monitor)
    for kernel in declared().values():
        monkeypatch.setattr(kernel.jitted, "device_caches", defaultdict(kernel.jitted.create_binder))
    for case in ONE_OF_EACH:
        case.run("triton", CPU, "float16")
    assert seen.keys() == {kernel.jitted for kernel in declared().values()}


def test_the_check_of_a_new_variant_compiles_nothing_more(card, monkeypatch):
    for case in ONE_OF_EACH:
        case.run("triton", CPU, "float16")
    compiled = len(card.compiled)
    samples = []

    def agree(result, fallback, call, operands, drawn):
        samples.append(drawn)
        return Comparison(None, conclusive=False)

    monkeypatch.setattr(variants, "is_trusted", lambda name: False)
    monkeypatch.setattr(check, "compare", agree)
    registry.forget()
    for case in ONE_OF_EACH:
        samples.clear()
        case.run("triton", CPU, "float16")
        assert True in samples
    assert len(card.compiled) == compiled
