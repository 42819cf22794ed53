"""`explain` and `options` reach a backward pass on another thread, where autograd runs that of CUDA tensors."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import oddconv
from oddconv.dispatch.explain import recording
from oddconv.dispatch.options import requesting
from oddconv.kernels.cpu.runtime import threads
from oddconv.torch import depthwise_conv_transpose2d, functional
from oddconv.torch.engine import private

FORWARD = functional._TRANSPOSED.operator.name
BACKWARD = f"{FORWARD}_grad"
WEIGHT = torch.ones(4, 1, 4, 4)


def image():
    return torch.ones(2, 4, 5, 6, requires_grad=True)


def layer(x):
    return depthwise_conv_transpose2d(x, WEIGHT, stride=2, padding=1)


def dispatched(x):
    with torch.device("cpu"):  # a mode, so the call takes the registered op
        return layer(x)


def plain(x):
    return layer(x).sum().backward


def registered(x):
    return dispatched(x).sum().backward


def with_a_graph(x):
    loss = layer(x).sum()
    return lambda: torch.autograd.grad(loss, x, create_graph=True)


def transformed(x):
    out, pull_back = torch.func.vjp(layer, x)
    return lambda: pull_back(torch.ones_like(out))


every_path = pytest.mark.parametrize("forward", [plain, registered, with_a_graph, transformed])


def on_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(function).result()


def ops(choices):
    return [choice.key.op for choice in choices]


@pytest.fixture
def teams(monkeypatch):
    """The threads that each launch may use."""
    sizes, share = [], threads.share
    monkeypatch.setattr(threads, "THREAD_WORK", 1)
    monkeypatch.setattr(threads, "PATIENCE", 0)
    monkeypatch.setattr(threads, "share", lambda *args: (sizes.append(args[-1].size), share(*args)))
    oddconv.dispatch.registry.forget()
    yield sizes
    oddconv.dispatch.registry.forget()


@every_path
@pytest.mark.parametrize("run", [on_another_thread, lambda backward: backward()], ids=["another", "same"])
def test_explain_lists_the_gradient_once(forward, run):
    with recording() as outer:
        inner = oddconv.explain(lambda: run(forward(image())))
    assert ops(inner) == ops(outer) == [FORWARD, BACKWARD]


@every_path
def test_options_reach_the_gradient(forward, teams):
    with oddconv.options(threads=5):
        backward = forward(image())
        teams.clear()
        on_another_thread(backward)
    assert set(teams) == {5}


@every_path
def test_a_requested_kernel_reaches_the_gradient(forward):
    with requesting(BACKWARD, "reference"), recording() as choices:
        on_another_thread(forward(image()))
    assert choices[-1].kernel.name == "reference"


def test_options_around_backward_win(teams):
    with oddconv.options(threads=5):
        backward = plain(image())
    teams.clear()
    with oddconv.options(threads=3):
        backward()
    assert set(teams) == {3}


def test_a_finished_explanation_does_not_grow():
    with recording() as first:
        backward = plain(image())
    assert ops(oddconv.explain(backward)) == [BACKWARD]
    assert ops(first) == [FORWARD]


class Nested(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, inner):
        ctx.inner = inner
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        ctx.inner()
        return grad, None


def on_autograds_thread(loss):
    """With no GPU, autograd takes a thread of its own only for a backward pass that is nested 61 deep."""
    ran_on = []
    loss.register_hook(lambda grad: ran_on.append(threading.get_ident()))
    for _ in range(61):
        with torch.enable_grad():
            loss = Nested.apply(torch.ones((), requires_grad=True), loss.backward)
    loss.backward()
    assert ran_on != [threading.get_ident()]


class Foreign(torch.autograd.Function):
    """As mmcv's functions call the extensions that we stand in for."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return layer(x)

    @staticmethod
    def backward(ctx, grad):
        attributes = {"stride": (2, 2), "padding": (1, 1)}
        return functional._TRANSPOSED.gradients(grad, {"x": ctx.saved_tensors[0], "weight": WEIGHT}, attributes)["x"]


def hands_the_context_over():
    found, x = [], torch.ones((), requires_grad=True)
    x.register_hook(lambda grad: found.append(private.backward_context()))
    x.backward()
    return found != [None]


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (layer, [BACKWARD]),
        (Foreign.apply, [BACKWARD]),
        (lambda x: torch.compile(layer, backend="aot_eager", fullgraph=True)(x), [BACKWARD]),
        (lambda x: checkpoint(layer, x, use_reentrant=False), [FORWARD, BACKWARD]),
        (lambda x: checkpoint(layer, x, use_reentrant=True), [FORWARD, BACKWARD]),
    ],
    ids=["plain", "foreign", "compiled", "checkpoint", "reentrant"],
)
def test_a_block_around_backward_alone_reaches_autograds_thread(forward, expected, teams):
    if torch.__version__ < (2, 14) and not hands_the_context_over():
        pytest.skip("this PyTorch does not hand the caller's context to autograd's threads")
    loss = forward(image()).sum()
    teams.clear()
    with oddconv.options(threads=5):
        assert ops(oddconv.explain(on_autograds_thread, loss)) == expected
    assert set(teams) == {5}
