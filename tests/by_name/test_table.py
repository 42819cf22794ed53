"""Every row of the signature table reaches its registered kernels, and every NumPy kernel has a row."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import oddconv
from oddconv import sparse
from oddconv.dispatch import registry
from oddconv.dispatch.explain import recording
from oddconv.ops.signatures import TABLE
from tests.sparse.tensors import assert_is_gradient, random_coo, values_of

PLAIN = [
    (key, name)
    for key in dict.fromkeys(registry.Key(row.kernel, layout=row.layout) for row in TABLE)
    for name, entry in registry.registered(key).items()
    if type(entry.kernel).__module__.startswith("oddconv.kernels.plain")
]
FORWARD = [row for row in TABLE if not row.op.endswith("_grad")]
BY_KERNEL = {row.kernel: row for row in TABLE}


def example(row):
    """Inputs and attributes for a row or for its gradient, less the incoming gradient itself."""
    rng, op = np.random.default_rng(0), row.op.removesuffix("_grad")
    normal = rng.standard_normal
    cloud = random_coo(rng, (1, 4, 4, 4), (2,))
    special = {
        "deformable_conv": ([normal(s) for s in ((1, 2, 4, 4), (1, 8, 3, 3), (3, 2, 2, 2), (1, 4, 3, 3))], {}),
        "depthwise_conv2d_transpose": ([normal((1, 2, 3, 3)), normal((2, 1, 3, 3)), normal(2)], {"strides": [2, 2]}),
        "view_shape": ([normal((2, 3))], {"dims": [3, -1]}),
        "view_dtype": ([normal((2, 3))], {"dtype": "float64"}),
        "as_strided": ([normal(6)], {"dims": [3, 2], "stride": [1, 1], "offset": 8}),
        "sparse_sparse_coo_tensor": ([cloud.values, cloud.indices], {"dense_shape": cloud.shape}),
        "sparse_sparse_csr_tensor": ([normal(3), [0, 2, 3], [2, 0, 1]], {"dense_shape": [2, 3]}),
        "sparse_batch_norm": ([cloud, *normal((3, 2)), np.ones(2)], {"fuse_with_relu": True}),
        "sparse_conv3d": ([cloud, normal((2, 2, 2, 2, 3))], {"strides": [2, 2, 2]}),
        "sparse_maxpool": ([cloud], {"kernel_sizes": [2, 2, 2]}),
    }
    convert = {"coo": lambda x: x, "csr": sparse.to_csr, "dense": lambda x: normal(x.shape)}
    inputs, attrs = special.get(op) or ([convert[name](random_coo(rng, (4, 5), repeats=2)) for name in row.layouts], {})
    return dict(zip(row.inputs, inputs, strict=False)), attrs


def run(row, kernel=None):
    inputs, attrs = example(row)
    if row.op.endswith("_grad"):
        forward = row.op.removesuffix("_grad")
        inputs[row.inputs[-1]] = next(iter(oddconv.call(forward, inputs, attrs).values()))
    with recording() as choices:
        outputs = oddconv.call(row.op, inputs, attrs, kernel)
    return outputs, next(choice for choice in choices if choice.key.op == row.kernel)


@pytest.mark.parametrize("row", FORWARD, ids=lambda row: row.kernel)
def test_every_gradient_matches_finite_differences(row):
    rng, (inputs, attrs), backward = np.random.default_rng(1), example(row), BY_KERNEL[f"{row.kernel}_grad"]
    outputs = oddconv.call(row.op, inputs, attrs)
    assert tuple(outputs) == row.outputs
    weights = rng.standard_normal(values_of(outputs[row.outputs[0]]).shape)
    grads = oddconv.call(backward.op, {**inputs, **outputs, backward.inputs[-1]: weights}, attrs)
    assert tuple(grads) == backward.outputs
    for output, grad in grads.items():
        name = output[:-5]

        def function(moved, name=name):
            return oddconv.call(row.op, inputs | {name: moved}, attrs)[row.outputs[0]]

        assert_is_gradient(grad, function, inputs[name], weights, rng)


@pytest.mark.parametrize(("key", "name"), PLAIN, ids=lambda value: getattr(value, "op", value))
def test_every_numpy_kernel_wins_a_problem(key, name):
    row = BY_KERNEL[key.op]
    with oddconv.options(use_stride_kernel=name != "copy"):
        outputs, choice = run(row)
    assert (choice.key, choice.kernel.name) == (key, name)
    for output, expected in run(row)[0].items():
        assert_array_equal(values_of(outputs[output]), values_of(expected))


class Relay(oddconv.Kernel):
    """A user's kernel, which hands the work to another and counts its runs."""

    name = "relay"

    def __init__(self, inner):
        self.inner, self.runs = inner, 0

    def score(self, problem):
        return 1000

    def prepare(self, problem, constants):
        return self.inner.prepare(problem, constants)

    def run(self, problem, state, /, **operands):
        self.runs += 1
        return self.inner.run(problem, state, **operands)


@pytest.mark.parametrize("row", TABLE, ids=lambda row: row.kernel)
def test_a_users_kernel_can_outscore_any_and_be_passed_over_by_name(row):
    builtin = run(row)[1].kernel
    relay = Relay(builtin)
    oddconv.register_kernel(row.kernel, relay, layout=row.layout)
    try:
        assert run(row)[1].kernel is relay
        assert relay.runs
        assert run(row, builtin.name)[1].kernel is builtin
    finally:
        oddconv.unregister_kernel(row.kernel, "relay", layout=row.layout)


def test_signatures_have_paddles_names():
    row = oddconv.signature("sparse_add", x="coo", y="dense")
    assert (row.kernel, row.inputs, row.attrs, row.outputs) == ("add_coo_dense", ("x", "y"), (), ("out",))
    row = oddconv.signature("deformable_conv_v1_grad")
    assert (row.kernel, row.inputs) == ("deformable_conv_grad", ("Input", "Offset", "Filter", "Mask", "Output@GRAD"))
    assert row.outputs == ("Input@GRAD", "Offset@GRAD", "Filter@GRAD", "Mask@GRAD")
    row = oddconv.signature("view_dtype_grad", input="strided")
    assert (row.inputs, row.attrs, row.outputs) == (("input", "out_grad"), ("dtype",), ("input_grad",))
    assert oddconv.signature("sparse_relu", x="csr").kernel == "relu_csr"


def test_an_unregistered_combination_lists_the_registered_ones():
    with pytest.raises(ValueError, match=r"x=dense, y=coo.*x=coo, y=coo \(add_coo_coo\); x=coo, y=dense"):
        oddconv.signature("sparse_add", x="dense", y="coo")
    with pytest.raises(ValueError, match="no input named 'z'"):
        oddconv.signature("sparse_add", z="coo")
    with pytest.raises(ValueError, match=r"'sparse_mul' is not an operator.*sparse_add"):
        oddconv.signature("sparse_mul")


@pytest.mark.parametrize("op", ["view_shape", "view_dtype", "view_shape_grad", "view_dtype_grad", "as_strided"])
def test_a_strided_kernel_by_name_needs_the_option(op):
    for name in ("strided", op):
        assert run(BY_KERNEL[op], name)[1].kernel.name == "strided"
        with oddconv.options(use_stride_kernel=False), pytest.raises(ValueError, match="use_stride_kernel"):
            run(BY_KERNEL[op], name)


def test_as_strided_counts_its_offset_in_bytes():
    inputs, attrs = {"input": np.arange(4, dtype="float32")}, {"dims": [2], "stride": [1]}
    assert oddconv.call("as_strided", inputs, attrs | {"offset": 4})["out"].tolist() == [1, 2]
    with pytest.raises(ValueError, match="offset counts bytes"):
        oddconv.call("as_strided", inputs, attrs | {"offset": 1})


def test_four_paddings_are_top_bottom_left_right():
    inputs, _ = example(BY_KERNEL["depthwise_conv2d_transpose"])
    full = oddconv.call("depthwise_conv2d_transpose", inputs, {"output_padding": []})["Output"]
    cropped = oddconv.call("depthwise_conv2d_transpose", inputs, {"paddings": [0, 1, 2, 0]})["Output"]
    assert_allclose(cropped, full[:, :, :-1, 2:])
    inputs = {"Input": np.ones((1, 1, 1, 1)), "Offset": np.zeros((1, 2, 2, 3)), "Filter": np.ones((1, 1, 1, 1))}
    out = oddconv.call("deformable_conv", inputs, {"paddings": [0, 1, 2, 0], "im2col_step": 64})["Output"]
    assert out[0, 0].tolist() == [[0, 0, 1], [0, 0, 0]]


@pytest.mark.parametrize(
    ("kernel", "message", "inputs", "attrs"),
    [
        ("deformable_conv", "groups is 2", {}, {"groups": 2}),
        ("deformable_conv", "deformable_groups is 2", {}, {"deformable_groups": 2}),
        ("depthwise_conv2d_transpose", "groups is 1", {}, {"groups": 1}),
        ("conv3d_coo", "groups is 2", {}, {"groups": 2}),
        ("conv3d_coo", "no attribute named 'stride'", {}, {"stride": 2}),
        ("conv3d_coo", "no input named 'weight'", {"weight": 1}, {}),
        ("conv3d_coo", "needs the input 'kernel'", {"kernel": None}, {}),
        ("batch_norm_coo", "data_layout must be", {}, {"data_format": "NCHW"}),
        ("sparse_coo_tensor", "under two names", {}, {"shape": [1]}),
        ("csr_to_coo", "sparse_dim must be 2", {}, {"sparse_dim": 1}),
    ],
)
def test_bad_calls(kernel, message, inputs, attrs):
    good_inputs, good_attrs = example(BY_KERNEL[kernel])
    with pytest.raises(ValueError, match=message):
        oddconv.call(BY_KERNEL[kernel].op, good_inputs | inputs, good_attrs | attrs)


def test_missing_attributes_unknown_kernels_and_positional_inputs():
    with pytest.raises(ValueError, match="needs the attribute 'dims'"):
        oddconv.call("view_shape", {"input": np.ones(2)})
    with pytest.raises(ValueError, match="kernel 'add_coo_dense' is not registered for add_coo_coo"):
        run(BY_KERNEL["add_coo_coo"], "add_coo_dense")
    with pytest.raises(TypeError, match="inputs must be a dict"):
        oddconv.call("view_shape", [np.ones(2)])
