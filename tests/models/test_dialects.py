"""Each maker's spelling of one layer, against torchvision or dense PyTorch."""

import json

import numpy as np
import pytest
import torch
import torchvision

import oddconv
from oddconv.models.importers import dialects
from tests.models.graphs import assert_gives, floats, needs_new_runtime, save

WEIGHTS = floats(1, w=(6, 4, 3, 3), b=(6,))
DCNV2 = "stride = 1, padding = 1, dilation = 1"
WINDOW = "stride = [2, 1], padding = [1, 2], dilation = [1, 2]"
UNEVEN = "strides = [2, 1], dilations = [1, 2]"
GROUPS = "deformable_groups = 2"
INFO = json.dumps(json.dumps({"stride": [1, 1], "padding": [1, 1], "deformable_groups": 2}))
SPELLINGS = [  # the node, its opset, and whether it has the uneven window above
    (f"DeformConv<{UNEVEN}, pads = [1, 2, 1, 2], offset_group = 2>(x, w, offset, b, mask)", 19, True),
    (f"DeformableConv2D<{UNEVEN}, pads = [1, 2], {GROUPS}>(x, w, planes, b)", 9, True),
    (f'DeformableConv2D<strides = [1], pads = [1], {GROUPS}, data_format = "NHWC">(x, w, planes, b)', 16, False),
    (
        "npu.NPUDeformableConv2d<strides = [1, 1, 2, 1], paddings = [1, 1, 2, 2], dilations = [1, 1, 1, 2], "
        f"{GROUPS}, kernel_sizes = [3, 3]>(x, w, planes, b)",
        11,
        True,
    ),
    (f"mmcv.MMCVModulatedDeformConv2d<{WINDOW}, groups = 1, deform_groups = 2>(x, offset, mask, w, b)", 11, True),
    (
        "mmdeploy.MMCVDeformConv2d<stride = [2, 1], padding = [1, 1, 2, 2], dilation = [1, 2], deform_groups = 2>"
        "(x, offset, w)",
        13,
        True,
    ),
    (
        "ModulatedDeformConv2d<stride = [1, 2], padding = [2, 1], dilation = [2, 1], group = 1, deformable_group = 2>"
        "(x, offset, mask, w, b)",
        17,
        True,
    ),
    ("DCNv2<deformable_group = 2>(x, offset, mask, w, b)", 9, False),
    (f"DCNv2_2<{DCNV2}, {GROUPS}>(x, offset, mask, w, b)", 11, False),
    (f"DCNv2_TRT<{WINDOW}, {GROUPS}>(x, packed, w, b)", 11, True),
    (f'Plugin<name = "DCNv2", info = {INFO}>(x, packed, w, b)', 11, False),
]


def one_node(folder, node, opset, inputs, weights=WEIGHTS):
    inputs = {name: array for name, array in inputs.items() if f"{name}," in node or f"{name})" in node}
    declared = ", ".join(f"float[{', '.join('?' * array.ndim)}] {name}" for name, array in inputs.items())
    return save(folder, f"({declared}) => (float[?, ?, ?, ?] y) {{ y = {node} }}", opset, weights), inputs


@pytest.mark.parametrize(("node", "opset", "uneven"), SPELLINGS, ids=[row[0].partition("<")[0] for row in SPELLINGS])
def test_deformable_spellings(node, opset, uneven, tmp_path):
    size = (4, 6) if uneven else (7, 6)
    inputs = floats(x=(2, 4, 7, 6), offset=(2, 36, *size), logits=(2, 18, *size))
    offset, logits = inputs["offset"], inputs.pop("logits")
    inputs["mask"] = mask = 1 / (1 + np.exp(-logits))
    inputs |= {"planes": np.hstack([offset[:, 1::2], offset[:, ::2], mask]), "packed": np.hstack([offset, logits])}
    x, offset, weight, bias, mask = map(torch.from_numpy, (inputs["x"], offset, *WEIGHTS.values(), mask))
    window = ((2, 1), (1, 2), (1, 2)) if uneven else (1, 1, 1)
    modulated = node.endswith("b)") or "mask" in node
    expected = torchvision.ops.deform_conv2d(
        x, offset, weight, bias if modulated else None, *window, mask if modulated else None
    )
    assert_gives(*one_node(tmp_path, node, opset, inputs), expected)


@pytest.mark.parametrize("domain", ["org.openvinotoolkit.", ""])
def test_openvinos_border(domain, tmp_path):
    """Above the image there is nothing; below its last row, that row repeats."""
    offset = np.zeros((1, 2, 2, 2), np.float32)
    offset[0, 0] = [[-0.5, 0.5], [0.5, 1]]
    inputs = {"x": np.float32([[[[1, 2], [10, 20]]]]), "offset": offset}
    node = f"{domain}DeformableConv2D<strides = [1, 1], pads = [0, 0, 0, 0]>(x, offset, w)"
    assert_gives(
        *one_node(tmp_path, node, 13, inputs, {"w": np.ones((1, 1, 1, 1), np.float32)}), [[[[0, 11], [10, 0]]]]
    )


def test_dcnv3(tmp_path):
    inputs = floats(x=(2, 5, 6, 4), offset=(2, 5, 6, 36), mask=(2, 5, 6, 18))
    window = ", ".join(
        f"{name}_{axis} = {n}"
        for name, n in {"kernel": 3, "stride": 1, "pad": 1, "dilation": 1}.items()
        for axis in "hw"
    )
    node = f"mmdeploy.TRTDCNv3<{window}, group = 2, group_channels = 2, offset_scale = 1.5>(x, offset, mask)"
    expected = oddconv.deform_aggregate2d(
        *(x.transpose(0, 3, 1, 2) for x in inputs.values()), 3, padding=1, offset_scale=1.5
    )
    assert_gives(*one_node(tmp_path, node, 11, inputs, {}), expected.transpose(0, 2, 3, 1))


@needs_new_runtime
def test_three_axes(tmp_path):
    inputs, weights = floats(x=(1, 2, 3, 4, 5), offset=(1, 24, 2, 3, 4)), floats(w=(3, 2, 2, 2, 2))
    text = """(float[1, 2, 3, 4, 5] x, float[1, 24, 2, 3, 4] offset) => (float[1, 3, 2, 3, 4] y)
        { y = DeformConv(x, w, offset) }"""
    assert_gives(save(tmp_path, text, 22, weights), inputs, oddconv.deform_conv3d(*inputs.values(), weights["w"]))


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ("strides = [1], pads = [1], modulated = 0", "modulated"),
        ("pads = [1]", "strides"),
        ("strides = [0], pads = [1]", "stride"),
    ],
)
def test_an_attribute_is_honoured_or_refused(attributes, message, tmp_path):
    path, inputs = one_node(
        tmp_path, f"DeformableConv2D<{attributes}>(x, w, planes)", 11, floats(x=(1, 4, 3, 3), planes=(1, 27, 3, 3))
    )
    with pytest.raises(ValueError, match=message):
        oddconv.load(path).run(inputs)


@pytest.mark.parametrize("extra", ["flavour = 3", "output_scale = 2.0", "output_padding = [1, 1]", "bias = [0.5]"])
@pytest.mark.parametrize(("node", "opset"), [row[:2] for row in SPELLINGS[1:]], ids=range(1, len(SPELLINGS)))
def test_an_unknown_attribute_is_refused(node, opset, extra, tmp_path):
    """So is one that has no effect only in another dialect."""
    inputs = floats(**dict.fromkeys(("x", "offset", "mask", "planes", "packed"), (1, 1, 1, 1)))
    path, _ = one_node(tmp_path, node.replace("<", f"<{extra}, ", 1), opset, inputs)
    with pytest.raises(ValueError, match=extra.split()[0]):
        oddconv.load(path)


NVIDIA_LAYER = "a = SparseConvolution<kernel_size = [3, 3, 3], input_spatial_shape = [5, 6, 7]>(x, w)"


@pytest.mark.parametrize(
    "body",
    [
        f'y = Plugin<name = "DCNv2", info = {json.dumps(json.dumps({"flavour": 3}))}>(x, x, w)',
        "y = autoware.IndiceConv<flavour = 3>(x, w, x, x, x)",
        "y = mmdeploy.grid_sampler<flavour = 3>(x, x)",
        "y = mmdeploy.MMCVMultiScaleDeformableAttention<flavour = 3>(x, x, x, x, x)",
        "y = InverseTRT<flavour = 3>(x)",
        f"{NVIDIA_LAYER} y = QuantAdd<flavour = 3>(a, a)",
        f"{NVIDIA_LAYER} y = Relu<flavour = 3>(a)",
        f'{NVIDIA_LAYER} y = ScatterDense<input_spatial_shape = [5, 6, 7], output_layout = "flavour">(a)',
    ],
    ids=range(8),
)
def test_no_node_lets_an_unknown_attribute_pass(body, tmp_path):
    path = save(tmp_path, f"(float[1, 4] x) => (float[?, ?] y) {{ {body} }}", 11, WEIGHTS)
    with pytest.raises(ValueError, match="flavour"):
        oddconv.load(path)


@pytest.fixture
def voxels():
    """Features, indices, a weight as spconv stores it, and the dense result of a layer with stride 2."""
    rng = np.random.default_rng(0)
    indices = rng.permutation(np.argwhere(rng.random((1, 5, 6, 7)) < 0.2)).astype(np.int32)
    features, weight = (
        array.astype(np.float16).astype(np.float32) for array in floats(f=(len(indices), 4), w=(6, 3, 3, 3, 4)).values()
    )
    dense = np.zeros((1, 5, 6, 7, 4), np.float32)
    dense[tuple(indices.T)] = features
    return (
        features,
        indices,
        weight,
        lambda stride: torch.conv3d(*(torch.tensor(a).movedim(-1, 1) for a in (dense, weight)), None, stride, 1),
    )


def test_nvidias_sparse_graph(voxels, tmp_path):
    features, indices, weight, dense = voxels
    text = """(float16[1, 4] features) => (float16[1, 72, 3] y) {
        a = SparseConvolution<kernel_size = [3, 3, 3], stride = [2, 2, 2], padding = [1, 1, 1], dilation = [1, 1, 1],
            input_spatial_shape = [5, 6, 7], activation = "ReLU", rulebook = "down", output_bound = 1000>(features, w)
        b = Add<precision = "int8", input0_dynamic_range = 1.0, input1_dynamic_range = 1.0>(a, a)
        c = ScatterDense<input_spatial_shape = [3, 3, 4], output_shape = [1, 6, 3, 3, 4], format = "zyx">(b)
        d = Transpose<dims = [0, 1, 4, 2, 3]>(c)
        y = Reshape<dims = [1, 72, 3]>(d) }"""
    path, expected = (
        save(tmp_path, text, 11, {"w": weight.astype(np.float16)}),
        2 * dense(2).relu().permute(0, 1, 4, 2, 3),
    )
    assert_gives(
        path, {"features": features.astype(np.float16), "indices": indices}, expected.reshape(1, 72, 3), share=1e-3
    )


@pytest.mark.parametrize(
    ("pairs", "layer"),
    [
        (
            "sites, pairs, mask, order, m = autoware.GetIndicePairsImplicitGemm",
            "ImplicitGemm<is_subm = 1>(f, w, pairs, mask, order)",
        ),
        ("sites, pairs, counts, m = autoware.GetIndicePairs", "IndiceConv<is_subm = 1>(f, w, pairs, counts, m)"),
    ],
    ids=["implicit", "native"],
)
def test_autowares_sparse_graphs(pairs, layer, voxels, tmp_path):
    features, indices, weight, dense = voxels
    text = f"""(float[n, 4] f, int32[n, 4] indices) => (float[n, 6] y, int32[n, 4] sites) {{
        {pairs}<batch_size = 1, spatial_shape = [5, 6, 7], ksize = [3, 3, 3], stride = [1, 1, 1], padding = [0, 0, 0],
            dilation = [1, 1, 1], out_padding = [0, 0, 0], subm = 1, transpose = 0, algo = 1>(indices)
        y = autoware.{layer} }}"""
    expected = dense(1).movedim(1, -1).numpy()[tuple(indices.T)]
    assert_gives(save(tmp_path, text, 17, {"w": weight}), {"f": features, "indices": indices}, expected, indices)


def test_a_users_dialect(tmp_path, monkeypatch):
    path = save(tmp_path, "(float[2] x) => (float[2] y) { y = acme.Twice(x) }")
    with pytest.raises(ValueError, match=r"Twice.*acme.*1"):
        oddconv.load(path)
    monkeypatch.setattr(dialects, "_TABLE", dict(dialects._TABLE))
    oddconv.register_dialect("acme", "Twice", lambda b, node: b.Add(node.inputs[0], node.inputs[0]))
    assert_gives(path, {"x": np.float32([1, 2])}, [2, 4])
