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
from oddconv.torch.engine import bridge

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
    from oddconv.kernels.gpu.positional import Positional

    launch = Positional.__call__

    def launch_and_answer(self, programs, tensors, sizes):
        """The host reads what these two write, to learn how many sites there are."""
        launch(self, programs, tensors, sizes)
        if self.configured.kernel.name == "rulebook.reach_keys":
            _, keys = tensors
            torch.arange(len(keys), out=keys).floor_divide_(8)
        if self.configured.kernel.name == "rulebook.mark_cells":
            coords, bitmap = tensors
            bitmap[-1] = len(coords)

    monkeypatch.setattr(Positional, "__call__", launch_and_answer)
    monkeypatch.setattr(device, "obstacle", lambda target: None)
    monkeypatch.setattr(bridge, "on_host", lambda tensor: False)
    monkeypatch.setattr(variants, "is_trusted", lambda name: True)
    monkeypatch.setattr(failures, "_verdicts", {})
    monkeypatch.setattr(failures, "_warned", set())
    registry.forget()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*oddconv uses slower, plain PyTorch")
        yield
