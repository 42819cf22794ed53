"""Every CPU kernel on PyTorch's OpenMP team and on our own workers, with more threads than a small job can use."""

import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import oddconv
from oddconv.dispatch import registry
from oddconv.dispatch.binding import Bindable
from oddconv.dispatch.options import requesting
from oddconv.kernels.cases import tuned_kernels, usual_cases
from oddconv.kernels.cpu.runtime import buffers, threads, workers
from oddconv.ops.indices import bare

torch = pytest.importorskip("torch")

from oddconv.torch import depthwise_conv_transpose2d, sparse  # noqa: E402
from oddconv.torch.engine.bridge import TensorCaller  # noqa: E402

KERNELS = {
    f"{operator.name}-{kernel.name}": (operator, kernel)
    for operator, kernel in tuned_kernels("cpu")
    if isinstance(kernel, Bindable)  # the others are NumPy's code
}
every_kernel = pytest.mark.parametrize("name", KERNELS)
counts_threads = pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="needs Linux's list of threads")


@pytest.fixture(autouse=True)
def own_thread_count(monkeypatch):
    monkeypatch.delenv("ODDCONV_THREADS", raising=False)
    registry.forget()
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)
    registry.forget()


@pytest.fixture
def tiny_jobs_are_shared(monkeypatch):
    monkeypatch.setattr(threads, "THREAD_WORK", 1)


def step_of(name):
    """A function that runs a usual case of this kernel on tensors, and gives its results as arrays."""
    operator, kernel = KERNELS[name]
    case = next(case for case in usual_cases(operator, [32, 4]) if case.suits(kernel))
    operands = {name: torch.tensor(x.copy("K")) for name, x in case.operands.items() if x is not None}
    caller = TensorCaller(operator)

    def step():
        with requesting(operator.name, kernel.name):
            result = caller(operands, case.attributes, case.wrt)
        if isinstance(result, dict):
            return {name: x.numpy() for name, x in result.items()}
        return [bare(x).numpy() for x in (result if isinstance(result, tuple) else [result])]

    return step


def threads_started_by(step, steps=50):
    """Each step is followed by an operator of PyTorch's that needs the whole team."""
    values = torch.ones(1 << 17)
    step()
    values.relu_()
    before, seen = set(os.listdir("/proc/self/task")), set()
    for _ in range(steps):
        step()
        values.relu_()
        seen.update(os.listdir("/proc/self/task"))
    return len(seen - before)


@counts_threads
@every_kernel
@pytest.mark.usefixtures("tiny_jobs_are_shared")
@pytest.mark.parametrize(("team", "limit"), [(8, None), (8, 3), (32, None), (32, 5), (2, 8), (8, 32)])
def test_the_same_bits_and_no_new_thread(name, team, limit):
    """A limit above the team's size takes our own workers."""
    step = step_of(name)
    torch.set_num_threads(1)
    alone = step()
    torch.set_num_threads(team)
    with oddconv.options(threads=limit):
        assert threads_started_by(lambda: np.testing.assert_equal(step(), alone), steps=4) == 0


def training_step():
    torch.manual_seed(0)
    indices = torch.ones(1, 3, 10, 10).nonzero().int()
    layer, features = sparse.SubMConv3d(16, 16, 3), torch.randn(300, 16, requires_grad=True)

    def step():
        layer(sparse.SparseConvTensor(features, indices, [3, 10, 10], 1)).features.relu().sum().backward()

    return step


@counts_threads
@pytest.mark.parametrize(("team", "limit"), [(8, None), (8, 2), (32, None)])
def test_training_a_small_layer_starts_no_thread(team, limit):
    torch.set_num_threads(team)
    with oddconv.options(threads=limit):
        assert threads_started_by(training_step()) == 0


@counts_threads
def test_another_thread_keeps_its_own_team_too():
    torch.set_num_threads(8)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(threads_started_by, training_step(), 10).result() == 0


@counts_threads
@pytest.mark.usefixtures("tiny_jobs_are_shared")
@pytest.mark.parametrize(("variable", "limit", "expected"), [(1, None, 1), (3, None, 3), (12, None, 12), (3, 5, 5)])
def test_the_environment_sets_the_count_for_tensors(variable, limit, expected, monkeypatch):
    used, run = [], threads._run
    monkeypatch.setattr(threads, "PATIENCE", 0)
    monkeypatch.setattr(threads, "_run", lambda *args: (used.append(args[-1]), run(*args)))
    monkeypatch.setenv("ODDCONV_THREADS", str(variable))
    torch.set_num_threads(8)
    x, weight = torch.ones(2, 64, 32, 32, requires_grad=True), torch.ones(64, 1, 4, 4)
    with oddconv.options(threads=limit):
        assert threads_started_by(lambda: depthwise_conv_transpose2d(x, weight, stride=2).sum().backward(), 5) == 0
    assert (max(used), torch.get_num_threads()) == (expected, 8)


def test_a_bad_count_in_the_environment_is_refused_for_tensors(monkeypatch):
    monkeypatch.setenv("ODDCONV_THREADS", "many")
    with pytest.raises(ValueError, match="ODDCONV_THREADS must be an integer"):
        training_step()()


@every_kernel
@pytest.mark.usefixtures("tiny_jobs_are_shared")
@pytest.mark.parametrize("team", [8, 32])
def test_spare_members_of_a_team_write_nothing(name, team, monkeypatch):
    """The members come one by one, the last first, so a spare one would find every task unclaimed."""
    step, borrowed = step_of(name), []
    torch.set_num_threads(1)
    alone = step()

    def borrow_with_margin(size):
        block = buffers.Block(size * team)
        block.memory.fill(0xA5)
        borrowed.append(block.memory[size + 64 :])
        return block

    def run_in_turn(function, block, address, *_):
        for number in reversed(range(team)):
            function.call(address, number)

    monkeypatch.setattr(buffers, "borrow", borrow_with_margin)
    monkeypatch.setattr(buffers, "give_back", lambda memory: None)
    monkeypatch.setattr(threads, "PATIENCE", 0)
    monkeypatch.setattr(threads, "_run", run_in_turn)
    with oddconv.options(threads=3):
        np.testing.assert_equal(step(), alone)
    assert borrowed
    assert all((margin == 0xA5).all() for margin in borrowed)


@pytest.mark.usefixtures("tiny_jobs_are_shared")
@pytest.mark.parametrize("team", [1, 3])
def test_the_planner_launches_by_itself_while_its_patience_lasts(team, monkeypatch):
    """Python gets a turn after so much work, to see Ctrl-C."""
    launches, share = [], threads.share
    x, weight = torch.randn(2, 8, 32, 32), torch.randn(8, 1, 4, 4)

    def step():
        return depthwise_conv_transpose2d(x, weight, stride=2).numpy()

    torch.set_num_threads(team)
    expected = step()
    step()  # which finds the room that the first lacked
    monkeypatch.setattr(threads, "share", lambda *args: (launches.append(args), share(*args)))
    np.testing.assert_equal(step(), expected)
    assert not launches
    monkeypatch.setattr(threads, "PATIENCE", 1)
    np.testing.assert_equal(step(), expected)
    assert launches


@pytest.mark.usefixtures("tiny_jobs_are_shared")
@pytest.mark.parametrize("awake", [1, 2])
def test_the_planner_gives_later_launches_to_workers_that_are_awake(awake, monkeypatch):
    """The board only says that they are, so the caller does every task, as when they come too late."""
    rng = np.random.default_rng(0)
    operands = [rng.standard_normal(shape, "f") for shape in ((1, 80, 20, 30), (1, 18, 20, 30), (40, 80, 3, 3))]
    with oddconv.options(threads=1):
        expected = oddconv.deform_conv2d(*operands, padding=1)
    board = np.zeros(8, np.int64)
    board[workers._AWAKE] = awake
    monkeypatch.setattr(workers, "board", lambda: board.ctypes.data)
    with oddconv.options(threads=3):
        oddconv.deform_conv2d(*operands, padding=1)
        with mock.patch.object(threads, "share", wraps=threads.share) as share:
            found = oddconv.deform_conv2d(*operands, padding=1)
    assert (share.call_count == 1) == (awake == 2)
    np.testing.assert_array_equal(found, expected)
