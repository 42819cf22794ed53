"""Results are PyTorch's own memory, and large ones are reused only when nothing can still read them."""

import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from oddconv.dispatch import registry
from oddconv.kernels.cases import usual_cases
from oddconv.ops.indices import bare
from oddconv.ops.operator import definitions
from oddconv.torch import deform_attention, depthwise_conv_transpose2d
from oddconv.torch.engine import memory
from oddconv.torch.engine.bridge import TensorCaller


@pytest.fixture(autouse=True)
def empty_pool():
    memory.pool.release()


def upsampled(value=1.0, side=40, **options):
    """Large enough to be kept."""
    x = torch.full((1, 16, side, side), value).to(**options)
    return depthwise_conv_transpose2d(x, torch.ones(16, 1, 4, 4, dtype=x.dtype), stride=2, padding=1)


def assert_ordinary(tensor):
    storage = tensor.untyped_storage()
    assert storage.resizable()
    assert storage.nbytes() == tensor.nbytes
    assert tensor._base is None


@pytest.mark.parametrize("operator", definitions().values(), ids=lambda operator: operator.name)
def test_results_and_operands_can_be_resized(operator):
    case = next(usual_cases(operator, [64]))
    tensors = {name: torch.from_numpy(x.copy()).clone() for name, x in case.operands.items() if x is not None}
    results = case._replace(operands=tensors).run(None, TensorCaller)
    assert results
    for result in results.values():
        assert_ordinary(bare(result))
    assert all(x.untyped_storage().resizable() for x in tensors.values())


@pytest.mark.parametrize("side", [2, 12, 40])
@pytest.mark.parametrize("options", [{}, {"memory_format": torch.channels_last}, {"dtype": torch.bfloat16}], ids=str)
def test_a_result_grows(side, options):
    for _ in range(2):
        result = upsampled(side=side, **{"dtype": torch.float32} | options)
        assert_ordinary(result)
        before = result.clone()
        torch.cat([before, before], out=result.resize_(0))
        assert torch.equal(result, before.repeat(2, 1, 1, 1))


def test_a_freed_result_is_reused():
    first = upsampled()
    address = first.data_ptr()
    del first
    other = torch.empty(1, 16, 80, 80)
    assert upsampled().data_ptr() == address != other.data_ptr()


def shared_with_another_process(result):
    return torch.UntypedStorage._new_shared_fd_cpu(*result.untyped_storage().share_memory_()._share_fd_cpu_())


@pytest.mark.parametrize(
    ("keep", "read"),
    [
        (lambda y: y[0, 1], lambda view: view),
        (lambda y: y.data, lambda alias: alias),
        (lambda y: y.numpy(), torch.from_numpy),
        (lambda y: y.__dlpack__(), torch.from_dlpack),
        (lambda y: y.untyped_storage(), lambda storage: torch.empty(0).set_(storage)),
        (shared_with_another_process, lambda storage: torch.empty(0).set_(storage)),
    ],
    ids=["view", "data", "numpy", "dlpack", "storage", "shared"],
)
def test_memory_that_can_still_be_read_is_not_reused(keep, read):
    kept = keep(upsampled(1.0))
    upsampled(100.0)
    assert read(kept).max() == 4


def test_a_storage_that_was_freed_or_frozen_is_not_reused():
    upsampled().untyped_storage().resize_(0)
    assert_ordinary(upsampled())
    upsampled().numpy()
    assert_ordinary(upsampled())


def test_a_saved_result_holds_nothing_of_an_earlier_one():
    upsampled(100.0, side=41)
    torch.save(upsampled(), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert torch.empty(0).set_(loaded.untyped_storage()).max() == 4


def test_the_kept_memory_is_bounded():
    held = [memory.pool.empty((rows, 1 << 20), torch.uint8) for rows in range(20, 40)]
    del held
    assert 0 < sum(kept.size for kept in memory.pool._kept) <= 256 << 20


def test_results_that_a_user_keeps_do_not_stop_the_reuse():
    held = [memory.pool.empty((memory.SMALLEST_KEPT,), torch.uint8) for _ in range(400)]
    assert len({x.data_ptr() for x in held}) == 400
    for _ in range(300):
        memory.pool.empty((1 << 20,), torch.uint8)
    assert memory.pool._kept[-1].size == 1 << 20


def test_sizes_that_never_repeat_leave_nothing_behind():
    def step(queries):
        value = torch.ones(1, 4 * queries, 2, 64, requires_grad=True)
        samples = torch.zeros(1, queries, 2, 1, 4, 2)
        deform_attention(value, [(4, queries)], samples, samples[..., 0]).sum().backward()

    def entries_after(sizes):
        for queries in sizes:
            step(queries)
        return sum(len(cache) for cache in registry._caches.values())

    registry.forget()
    assert entries_after(range(1, 50)) >= entries_after(range(50, 100))


def test_sizes_that_come_back_are_kept_however_many():
    cache = registry.cache()
    misses = []
    for key in [*range(200)] * 4:
        if key not in cache:
            misses.append(registry.remember(cache, key, key))
    assert len(misses) <= 2 * 200


def test_threads_never_share_a_result():
    def work(value):
        return all(upsampled(value).max() == 4 * value for _ in range(40))

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(work, [1.0, 2.0, 3.0, 4.0]))
