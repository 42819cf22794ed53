"""These tests need a process of their own for each card: `ODDCONV_TEST_CARD=sm_90 pytest tests/stub`.

No kernel runs, so they say nothing of values or races.
"""

import os
import warnings

import pytest
import torch

from oddconv.dispatch import registry
from oddconv.kernels.gpu import device, failures
from oddconv.kernels.gpu.checking import variants
from oddconv.torch import bridge

CARD = os.environ.get("ODDCONV_TEST_CARD")
collect_ignore_glob = [] if CARD else ["test_*.py"]


@pytest.fixture(scope="session")
def card(tmp_path_factory):
    from tests.stub.driver import Card

    return Card(CARD, tmp_path_factory.mktemp("driver"))


@pytest.fixture
def nvidia(card):
    if card.is_amd:
        pytest.skip("AMD's driver has no stub")
    return card


@pytest.fixture(autouse=True)
def on_the_card(card, monkeypatch):
    """Every tensor goes to the Triton kernels, which are trusted, and any use of the fallback is an error."""
    from oddconv.kernels.gpu.launching import Configured

    enqueue = Configured.enqueue

    def enqueue_and_answer(self, programs, *groups, **arguments):
        enqueue(self, programs, *groups, **arguments)
        if self.kernel.name == "rulebook.reach_keys":  # the host reads these, to learn how many sites there are
            torch.arange(len(arguments["keys"]), out=arguments["keys"]).floor_divide_(8)
        if self.kernel.name == "rulebook.mark_cells":
            arguments["counts"][0] = arguments["rows"]

    monkeypatch.setattr(Configured, "enqueue", enqueue_and_answer)
    monkeypatch.setattr(device, "obstacle", lambda target: None)
    monkeypatch.setattr(bridge, "on_host", lambda tensor: False)
    monkeypatch.setattr(variants, "is_trusted", lambda name: True)
    monkeypatch.setattr(failures, "_verdicts", {})
    monkeypatch.setattr(failures, "_warned", set())
    registry.forget()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*oddconv uses slower, plain PyTorch")
        yield
