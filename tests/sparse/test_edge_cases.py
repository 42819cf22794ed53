"""Awkward but ordinary input to the sparse layers, and how they share rulebooks."""

import gc
import pickle
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oddconv
from oddconv import sparse
from tests.sparse.tensors import points, random_coo

SITES = (0, 3, 3, 0), (0, 1, 1, 2), (0, 1, 1, 1)


def ones(size=3):
    return np.ones((size, size, size, 1, 1), "float32")


def subm(x, size=3, **settings):
    return sparse.conv3d(x, ones(size), subm=True, **settings).values.ravel().tolist()


@pytest.mark.parametrize("index_dtype", ["int32", "int64"])
def test_rows_keep_the_callers_order(index_dtype):
    assert subm(points(*SITES, index_dtype=index_dtype)) == [1, 110, 110]


@pytest.mark.parametrize("sites", [[], [(0, 4, 4, 4)]])
def test_later_layers_and_gradients_accept_an_empty_result(sites):
    x = points(*sites, grid=(1, 5, 5, 5))
    empty = sparse.conv3d(x, ones(2), stride=2, key="down")
    assert (empty.shape, empty.indices.shape) == ((1, 2, 2, 2, 1), (4, 0))
    for later in (sparse.conv3d(empty, ones(), subm=True), sparse.max_pool(empty, 2), sparse.add(empty, empty)):
        assert not sparse.relu(later).to_dense().any()
    assert sparse.inverse_conv(empty, ones(2), key="down").values.tolist() == [[0]] * len(sites)
    assert sparse.rulebook(empty, 3, subm=True).pairs.shape == (3, 0)
    grads = sparse.conv3d_grad(empty, x, ones(2), stride=2)
    assert grads.x.values.tolist() == [[0]] * len(sites)
    assert_array_equal(grads.weight, ones(2) * 0)


def test_duplicates_are_refused_until_merged():
    x = points((0, 1, 1, 1), (0, 1, 1, 1), (0, 1, 1, 2))
    for layer in (subm, lambda t: sparse.conv3d(t, ones()), lambda t: sparse.max_pool(t, 2)):
        with pytest.raises(ValueError, match=r"row 1 is a duplicate of row 0.*coalesce"):
            layer(x)
    assert subm(sparse.coalesce(x)) == [111, 111]


def test_keys_are_64_bits_wide():
    assert subm(points((0, 0, 5, 5), (0, 1024, 5, 6), grid=(1, 2048, 2048, 2048))) == [1, 10]
    with pytest.raises(ValueError, match="64-bit keys"):
        subm(points((0, 0, 0, 0), grid=(1, 2**22, 2**22, 2**22)))


def test_max_pooling_of_negatives():
    assert sparse.max_pool(points((0, 0, 0, 0), (0, 0, 0, 1), values=(-1, -2)), 2).values.tolist() == [[-1]]


def test_dilation_and_even_kernels():
    assert subm(points((0, 0, 0, 0), (0, 0, 0, 2)), dilation=2) == [11, 11]
    assert subm(points((0, 0, 0, 0), (0, 0, 0, 1)), size=2) == [1, 11]


def test_a_key_never_reuses_another_rulebook():
    x = sparse.conv3d(points((0, 0, 0, 0), (0, 0, 0, 2)), ones(3), subm=True, key="k")
    assert subm(x, 5, key="k") == [11, 11]
    assert subm(points(*SITES), key="k") == [1, 110, 110]


def test_the_same_bits_at_any_thread_count():
    rng = np.random.default_rng(0)
    x = random_coo(rng, (1, 16, 16, 16), (16,), 0.4, "float32")
    weight, results = rng.standard_normal((3, 3, 3, 16, 16), "float32"), set()
    for threads in (1, 2, 1, 2):
        with oddconv.options(threads=threads):
            out = sparse.conv3d(sparse.coo_tensor(x.indices, x.values, x.shape), weight, subm=True)
            grads = sparse.conv3d_grad(out, x, weight, subm=True)
        results.add((out.values.tobytes(), grads.x.values.tobytes(), grads.weight.tobytes()))
    assert len(results) == 1


def unet(x):
    x = sparse.conv3d(sparse.relu(sparse.conv3d(x, ones(), subm=True)), ones(), subm=True, padding=1)
    down = sparse.conv3d(x, ones(), stride=2, padding=1, key="down")
    return sparse.conv3d(sparse.add(x, sparse.inverse_conv(down, ones(), key="down")), ones(), subm=True)


def test_each_rulebook_is_built_once():
    x = points(*SITES)
    built = [[c.problem.kind for c in oddconv.explain(unet, x) if c.key.op == "rulebook_coo"] for _ in range(2)]
    assert built == [["submanifold", "strided", "inverse"], []]


def test_rulebooks_are_freed_without_the_cycle_collector():
    gc.disable()
    try:
        out = sparse.coalesce(unet(sparse.coalesce(points(*SITES))))
        memory = weakref.ref(out.indices.base)
        del out
        assert memory() is None
    finally:
        gc.enable()


def test_keys_survive_pickling():
    down = sparse.conv3d(points(*SITES), ones(2), stride=2, key="down")
    up = sparse.inverse_conv(pickle.loads(pickle.dumps(down)), ones(2), key="down")
    assert (up.indices.T.tolist(), up.values.ravel().tolist()) == (list(map(list, SITES)), [1, 10, 100])


def test_an_inverse_layer_needs_its_partner():
    down = sparse.conv3d(points(*SITES), ones(2), stride=2, key="down")
    with pytest.raises(ValueError, match=r"key 'up' names no strided layer.*\['down'\]"):
        sparse.inverse_conv(down, ones(2), key="up")
    with pytest.raises(ValueError, match="kernel size"):
        sparse.inverse_conv(down, ones(3), key="down")
    with pytest.raises(ValueError, match="output grid"):
        sparse.inverse_conv(sparse.max_pool(down, 2), ones(2), key="down")


@pytest.mark.parametrize(
    ("error", "message", "change"),
    [
        (ValueError, "weight must have 5", {"weight": ones()[0]}),
        (ValueError, "weight has 2 input", {"weight": ones().repeat(2, 3)}),
        (TypeError, "weight is float64", {"weight": ones().astype("float64")}),
        (ValueError, "bias must have shape", {"bias": np.ones(2, "float32")}),
        (ValueError, "stride", {"stride": 0}),
        (ValueError, "does not fit", {"weight": ones(5)}),
        (TypeError, "key must be a string", {"key": 3}),
        (ValueError, "only C dense", {"x": sparse.from_dense(np.ones((1, 4, 4, 4, 1), "float32"))}),
        (ValueError, "x=dense", {"x": np.ones((1, 4, 4, 4, 1), "float32")}),
    ],
)
def test_bad_convolution_arguments(error, message, change):
    with pytest.raises(error, match=message):
        sparse.conv3d(**{"x": points(*SITES), "weight": ones()} | change)


def test_wrt_and_the_gradients_shape_are_checked():
    x = points(*SITES)
    grads = sparse.conv3d_grad(x, x, ones(), subm=True, wrt="weight")
    assert (grads.x, grads.bias, grads.weight[1, 1, 1].item()) == (None, None, 10101)
    with pytest.raises(ValueError, match="wrt names"):
        sparse.conv3d_grad(x, x, ones(), subm=True, wrt="bias")
    with pytest.raises(ValueError, match="wrt must be None or name the only input"):
        sparse.relu_grad(x, x, wrt=())
    with pytest.raises(ValueError, match=r"grad must have shape \(3, 1\)"):
        sparse.conv3d_grad(np.ones((2, 1), "float32"), x, ones(), subm=True)


def test_a_rulebook_pickled_under_its_earlier_name_opens():
    book = sparse.rulebook(sparse.coo_tensor([[0, 0], [0, 1]], np.ones((2, 1), "float32"), shape=(1, 4, 1)), 3)
    stored = pickle.dumps(book, protocol=0).replace(b"PaddleRulebook", b"Rulebook")
    np.testing.assert_array_equal(pickle.loads(stored).pairs, book.pairs)
