"""Where Triton cannot run: one warning with the cause, the right answer, and the same cause from explain and doctor."""

import warnings
from types import SimpleNamespace

import pytest
import torch

import oddconv
from oddconv.cli import doctor
from oddconv.dispatch import registry
from oddconv.kernels.gpu import device as devices
from oddconv.kernels.gpu import failures
from oddconv.ops.sparse_pool import SPARSE_POOL
from oddconv.torch import deform_conv2d
from tests.gpu import cases
from tests.gpu.declared import declared
from tests.gpu.test_against_reference import check

triton = pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def fresh_process(monkeypatch):
    monkeypatch.setattr(failures, "_verdicts", {})
    monkeypatch.setattr(failures, "_warned", set())
    devices._triton_obstacle.cache_clear()
    registry.forget()
    yield
    devices._triton_obstacle.cache_clear()
    registry.forget()


def break_kernel(monkeypatch, name, error):
    """Returns the list to which each attempt is added."""
    attempts = []

    def fail(**arguments):
        attempts.append(arguments)
        raise error

    registry.forget()
    monkeypatch.setattr(declared()[name].jitted, "run", fail)
    return attempts


def warnings_and_choices(function):
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", ".*oddconv uses slower")
        choices = oddconv.explain(function)
    return [str(warning.message) for warning in caught], [choice for choice in choices if choice.key.device == "gpu"]


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (triton.OutOfResources(70000, 65536, "shared memory"), "shared memory, Required: 70000"),
        (triton.CompilationError(None, None, "no such operation"), "no such operation"),
        (RuntimeError("PassManager::run failed"), "PassManager::run failed"),
    ],
)
def test_a_kernel_that_cannot_be_built(error, cause, device, monkeypatch):
    attempts = break_kernel(monkeypatch, "sampling.sample_grads", error)  # the second launch of its call

    def train():
        for side, outputs in ((3, 2), (4, 2), (3, 5)):
            check(cases.deform((1, 2, side, side), outputs, (1, 1)).backward(), None, device)

    messages, choices = warnings_and_choices(train)
    assert len(messages) == 1
    assert "sampling.sample_grads" in messages[0] and cause in messages[0]
    assert len(attempts) == 2  # one for each layer, whatever its size
    assert [(choice.kernel.name, cause in str(choice)) for choice in choices] == [("torch", True)] * 3
    others = oddconv.explain(cases.deform((1, 2, 3, 3), 2, (1, 1)).run, None, device)
    assert [choice.kernel.name for choice in others] == ["triton"]


def test_doctor_names_a_kernel_that_cannot_be_built(on_device, monkeypatch):
    break_kernel(monkeypatch, "sparse_pool.reduce", triton.OutOfResources(70000, 65536, "shared memory"))
    pooling = [(operator, kernel) for operator, kernel in doctor.tuned_kernels("gpu") if operator is SPARSE_POOL]
    monkeypatch.setattr(doctor, "tuned_kernels", lambda device: pooling)
    on_device()
    with pytest.warns(RuntimeWarning, match="Required: 70000"):
        results = {kernel: result for _, _, kernel, result in doctor._checked("gpu", [4])}
    assert results["torch"] == "ok"
    assert results["triton"].startswith("plain PyTorch runs instead") and "Required: 70000" in results["triton"]


def test_an_older_triton(device, monkeypatch):
    monkeypatch.setattr(triton, "__version__", "3.3.1+git96316ce5")
    names, cause = ("deform-shared-offsets", "pool-max"), "Triton 3.3.1+git96316ce5 is older than 3.4"
    messages, choices = warnings_and_choices(lambda: [check(cases.CASES[name], None, device) for name in names])
    assert len(messages) == 1 and cause in messages[0]
    assert [(choice.kernel.name, cause in str(choice)) for choice in choices] == [("torch", True)] * 2
    monkeypatch.setattr(devices, "current", lambda: device)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "A card")
    assert cause in doctor._gpu()[0]


def test_a_triton_that_cannot_start(monkeypatch):
    def fail():
        raise RuntimeError("no C compiler")

    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=SimpleNamespace(get_current_target=fail)))
    with pytest.warns(RuntimeWarning, match="no C compiler"):
        assert "no C compiler" in devices._triton_obstacle()


@pytest.mark.parametrize(
    ("card", "reason"),
    [
        ((7, 0), "needs compute capability 7.5 or later, got 7.0"),
        ((7, 5), None),
        ((12, 0), None),
        ("gfx942:sramecc+:xnack-", None),
        ("gfx1100", "needs gfx90a or gfx942 among AMD's cards, got gfx1100"),
    ],
)
def test_which_cards_are_admitted(card, reason, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0" if isinstance(card, str) else None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: card)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(gcnArchName=card))
    assert devices._card_obstacle.__wrapped__(torch.device("cuda", 0)) == reason


def test_other_devices_are_declined():
    assert "got mps" in devices.obstacle(devices.target_of(torch.device("mps")))


def test_explain_says_why_the_fallback_ran(on_device, monkeypatch):
    monkeypatch.setenv("ODDCONV_TRITON", "0")
    x = torch.ones(1, 2, 1, 1, device=on_device())
    assert "triton: declined: ODDCONV_TRITON is 0" in str(oddconv.explain(deform_conv2d, x, x, x))


def test_the_switch_is_read_at_every_call(on_device, monkeypatch):
    x, launches = torch.ones(1, 2, 1, 1, device=on_device()), []
    monkeypatch.setattr(declared()["deform.forward"].jitted, "run", lambda **arguments: launches.append(setting))
    for setting in "1101":
        monkeypatch.setenv("ODDCONV_TRITON", setting)
        deform_conv2d(x, x, x)
    assert launches == ["1"] * 3
