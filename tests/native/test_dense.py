"""The native forms of the dense nodes: the same bits as `oddconv.load` at any size, and errors for wrong shapes."""

import numpy as np
import onnx
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

from oddconv.native.graph import built_graph
from tests.native.dense_cases import aggregate, attention, deform, feeds, save, transposed
from tests.native.support import Pair

REFUSED = (Fail, InvalidArgument, RuntimeException)
GIVEN = {"constants": ()}
HALF = {"dtype": "float16"}
DOUBLE = {"dtype": "float64"}
UP = {"kernel": (4, 4), "strides": [2, 2], "pads": [1] * 4}


def doubled(batch, size):
    return (batch, 8, *(n and 2 * n for n in size))


USUAL = {
    "plain": deform(),
    "pairs": deform(extra=(), offset_layout="pairs_mask", mask_sigmoid=1, residual="same", relu=1),
    "planes": deform(extra=("bias",), offset_layout="planes_mask", dilations=[2, 1], border="edge"),
    "logits": deform(mask_sigmoid=1, residual=lambda shape: (shape[1], 1, shape[3]), relu=1, options=GIVEN),
    "upper": deform(auto_pad="SAME_UPPER", strides=[2, 3], residual="same"),
    "lower": deform((2, 4), extra=(), auto_pad="SAME_LOWER", strides=[3, 2], offset_layout="planes_mask"),
    "valid": deform((1, 1), auto_pad="VALID", residual=lambda shape: (3, 1, 1, 1, 1)),
    "depthwise": deform(channels=16, outputs=16, group=16, offset_group=2, residual="same", relu=1),
    "dcnv3": aggregate(offset_scale=2.0),
    "dcnv3_last": aggregate(channels_last=1, remove_center=1),
    "attention": attention(),
    "free_attention": attention(free=True),
    "up": transposed(**UP, residual=doubled, relu=1),
    "fixed_up": transposed(**UP, size=(3, 5), residual=doubled, relu=1),
    "same_up": transposed((4, 4), [2, 2], multiplier=2, auto_pad="SAME_UPPER", options=GIVEN),
    "line": transposed((20,), [9], multiplier=3, dilations=[2], pads=[3, 0], output_padding=[4]),
    "cropped": transposed((5, 3), [3, 9], output_shape=[4, 7], relu=1),
    "shaped": transposed((3, 3), [2, 9], size=(3, 2), output_shape=[6, 14], auto_pad="SAME_UPPER"),
}
OTHERS = {
    "line": deform((3,), extra=(), offset_layout="planes_mask", auto_pad="SAME_LOWER", strides=[2]),
    "volume": deform((2, 3, 2), extra=(), offset_layout="planes_mask", mask_sigmoid=1, offset_group=2),
    "groups": deform(channels=20, outputs=18, group=2, offset_group=5),
    "narrow": deform((5, 5), channels=16, outputs=32, group=4, residual=lambda shape: shape[2:], relu=1),
    "narrow_given": deform(channels=16, outputs=32, group=4, offset_group=2, options=GIVEN),
    "half": deform(mask_sigmoid=1, residual=lambda shape: shape[2:], relu=1, options=HALF),
    "half_up": transposed(**UP, residual=doubled, options=HALF),
    "double": deform(mask_sigmoid=1, residual=lambda shape: shape[2:], relu=1, options=DOUBLE),
    "double_up": transposed(**UP, options=DOUBLE),
    "listed": transposed((12, 13), [1, 2], channels=2, dilations=[1, 3], pads=[5, 0, 6, 9]),
    "cropped_line": transposed((5,), [9], output_shape=[6], auto_pad="SAME_UPPER"),
}
SIZES = [(1, (1, 1, 1)), (0, (3, 4, 2)), (2, (1, 17, 2)), (1, (9, 1, 3)), (3, (2, 2, 2)), (1, (45, 67, 1))]
SIZES += [(1 + seed % 2, tuple(np.random.default_rng(seed).integers(1, [14, 40, 4]).tolist())) for seed in range(12)]


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    return Pair(save(tmp_path_factory.mktemp("usual") / "model.onnx", USUAL))


@pytest.fixture(scope="module", params=["usual", pytest.param("others", marks=pytest.mark.variants)])
def built(request, tmp_path_factory):
    if request.param == "usual":
        return request.getfixturevalue("usual"), USUAL
    return Pair(save(tmp_path_factory.mktemp("others") / "model.onnx", OTHERS)), OTHERS


def test_every_node_is_in_the_library(built):
    pair, cases = built
    assert pair.nodes == len(cases)


@pytest.mark.parametrize(("batch", "size"), SIZES)
def test_the_same_bits_at_any_size(built, batch, size):
    pair, cases = built
    found = pair.assert_same_bits(feeds(cases, batch, size))
    assert all(np.isfinite(y).all() and (y.any() or not y.size) for y in found.values())


def test_the_runners_memory_order_changes_no_bit(usual):
    """A channels-last input takes the runner to another transposed kernel than the library's."""
    inputs = feeds(USUAL, 2, (13, 21, 2))
    found = usual.run(inputs)
    for name, array in inputs.items():
        if array.ndim == 4:
            inputs[name] = np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1)
    expected = usual.loaded.run(inputs)
    np.testing.assert_equal(found, expected)
    assert not expected["same_up"].flags.c_contiguous


@pytest.mark.parametrize("spoilt", [("offset", "locations"), ("x", "value"), ("mask", "weights", "residual")])
def test_the_same_bits_for_wild_values(built, spoilt):
    pair, cases = built
    inputs = feeds(cases, 2, (7, 11, 2))
    for name, array in inputs.items():
        if name.endswith(spoilt):
            with np.errstate(over="ignore"):
                for first, value in enumerate([np.nan, np.inf, -np.inf, 3e38, -(2.0**31), 2.0**30 - 64, -200]):
                    array.reshape(-1)[first * 13 :: 397] = value
    with np.errstate(all="ignore"):
        pair.assert_same_bits(inputs)


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("plain.x", (1, 8, 0, 5), "no empty spatial axis"),
        ("plain.offset", (1, 18, 4, 6), r"offset must have shape \[1, 18, 4, 5\], got \[1, 18, 4, 6\]"),
        ("plain.mask", (2, 9, 4, 5), "mask must have shape"),
        ("pairs.offset", (1, 27, 3, 5), "offset must have shape"),
        ("pairs.residual", (1, 8, 4, 4), "residual must have shape"),
        ("upper.offset", (1, 18, 2, 1), "offset must have shape"),
        ("dcnv3.mask", (1, 18, 5, 4), "mask must have shape"),
        ("dcnv3_last.offset", (0, 4, 5, 32), "offset must have shape"),
        ("attention.value", (1, 31, 2, 19), r"shapes \[\(4, 5\), \(5, 2\), \(1, 2\)\] .* has 31; they have 32"),
        ("attention.locations", (1, 4, 2, 2, 4, 2), "locations must have shape"),
        ("attention.weights", (1, 4, 2, 3, 5), "weights must have shape"),
        ("free_attention.value", (1, 32, 2, 0), "needs pixels, heads, channels"),
        ("free_attention.shapes", (3, 1), "shapes must have shape"),
        ("up.x", (1, 8, 4, 0), "no empty spatial axis"),
    ],
)
def test_a_wrong_shape_is_refused(usual, name, shape, message):
    inputs = feeds(USUAL, 1, (4, 5, 2))
    inputs[name] = np.ones(shape, inputs[name].dtype)
    with pytest.raises(REFUSED, match=f"(?s){name.split('.')[0]}.*{message}"):
        usual.run(inputs)
    with pytest.raises(ValueError):
        usual.loaded.run(inputs)


@pytest.mark.parametrize(
    "shapes",
    [[(4, 5), (-5, -2), (1, 2)], [(4, 8), (0, 9), (7, 0)], [(4, 8), (2**32, 2**32), (2**62, 4)], [(1, 1)] * 3],
)
def test_levels_that_are_not_the_pixels_are_refused(usual, shapes):
    inputs = feeds(USUAL, 1, (4, 5, 2)) | {"attention.shapes": np.array(shapes)}
    with pytest.raises(REFUSED, match="must be positive sizes"):
        usual.run(inputs)
    with pytest.raises(ValueError, match="must be positive sizes"):
        usual.loaded.run(inputs)


@pytest.mark.variants
def test_an_image_that_is_too_small_is_refused(tmp_path):
    cases = {
        "conv": deform(auto_pad="VALID", extra=()),
        "up": transposed((3,), [9], pads=[2, 2]),
        "shaped": transposed((3,), [9], output_shape=[13]),
    }
    pair = Pair(save(tmp_path / "model.onnx", cases))
    inputs = feeds(cases, 1, (3, 3, 3)) | {"conv.offset": np.ones((1, 18, 1, 1), np.float32)}
    pair.assert_same_bits(inputs)
    for name, shape, message in [
        ("conv.x", (1, 8, 2, 3), r"does not fit an input of size \(2, 3\)"),
        ("up.x", (1, 8, 1), "crops the whole output"),
        ("shaped.x", (1, 8, 1), "too large for x, which gives at most 11"),
    ]:
        with pytest.raises(REFUSED, match=message):
            pair.run(inputs | {name: np.ones(shape, np.float32)})


def test_a_node_whose_channels_are_unknown_is_lowered(tmp_path):
    cases = {"conv": deform(kernel_shape=[3, 3], options=GIVEN), "up": transposed(**UP, options=GIVEN)}
    cases["dcnv3"] = aggregate()
    for case in cases.values():
        case.declared.update({name: (None,) * 4 for name in ("x", "weight") if name in case.declared})
    graph = built_graph(save(tmp_path / "model.onnx", cases))
    assert not graph.nodes
    assert {node.domain for node in onnx.load_from_string(graph.content).graph.node} == {""}


def test_operands_of_two_dtypes_are_refused(tmp_path):
    model = onnx.load(save(tmp_path / "model.onnx", {"conv": deform()}))
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.ones((8, 8, 3, 3)), "conv.weight"))
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(ValueError, match="weight is DOUBLE but its x is FLOAT"):
        built_graph(tmp_path / "model.onnx")
