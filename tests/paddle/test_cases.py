"""One op at a time, on negative, tied, integer, infinite, size-1 and free-size inputs, against Paddle's answers.

tools/paddle_fixtures/cases.py lists the cases. Each archive is named after the release that wrote and ran its models.
"""

import io
import json
import tarfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import oddconv
from oddconv.models import conversion
from tests.models.graphs import OLD_RUNTIME

REFUSED = {
    "float32 F.avg_pool2d(x, 2, 1, [0, 1, 1, 0], exclusive=False)": "equal padding",
    "float32 F.max_pool2d(x, 2, 2, 1, ceil_mode=True)": "a window can miss the input",
    "float32 sparse.nn.functional.subm_conv3d(coo(sites, features), kernel(features, 2)).values()": "loses sites",
    "float32 submanifold(coo(sites, features), (3, 3, 3), dilation=[1, 1, 2]).values()": "loses sites",
    "float32 keyed(coo(sites, features), (1, 3, 3), (3, 1, 3)).values()": "key='a' is also that of an earlier layer",
}
# Seen in ONNX Runtime 1.19: PRelu turns an infinity into NaN, and MaxPool pools an input smaller than its window.
OLD_FAULTS = {"F.prelu(": "infinite.npz", "F.max_pool2d(x, 2, 2)": "single.npz"}


def read_cases():
    folders = defaultdict(dict)
    for path in sorted(Path(__file__).with_name("fixtures").glob("cases_*.tar.xz")):
        with tarfile.open(path) as archive:
            for member in archive:
                folder, name = member.name.split("/")
                folders[path.name[6:9], folder][name] = archive.extractfile(member).read()
    cases = {f"{release} {files.pop('label').decode()}": files for (release, _), files in folders.items()}
    assert len(cases) == len(folders), "two cases share a label"
    return cases


CASES = read_cases()


def saved(name, folder):
    for file, content in CASES[name].items():
        if file.startswith("model."):
            (folder / file).write_bytes(content)
    return folder


def check(name, run):
    for feed in (file for file in CASES[name] if file.endswith(".npz")):
        if OLD_RUNTIME and any(part in name and feed == file for part, file in OLD_FAULTS.items()):
            continue
        inputs = dict(np.load(io.BytesIO(CASES[name][feed])))
        expected = [inputs.pop(key) for key in list(inputs) if key.startswith("arr_")]
        for index, (actual, wanted) in enumerate(zip(run(inputs), expected, strict=True)):
            where = f"output {index} on {feed}"
            assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape), where
            if wanted.dtype.kind != "f":
                np.testing.assert_array_equal(actual, wanted, where)
                continue
            if feed == "infinite.npz":  # Paddle's way of computing may turn an infinity into NaN, as in 0 * inf
                actual = np.where(np.isnan(wanted), np.nan, actual)
            np.testing.assert_allclose(actual, wanted, rtol=1e-5, atol=1e-5, err_msg=where)


@pytest.mark.parametrize("name", CASES)
def test_gives_paddles_answer(name, tmp_path):
    if reason := REFUSED.get(name[4:]):
        with pytest.raises(ValueError, match=reason):
            oddconv.load(saved(name, tmp_path))
    else:
        model = oddconv.load(saved(name, tmp_path))
        check(name, lambda inputs: model.run(inputs).values())


@pytest.mark.parametrize(
    "name",
    [
        "3.3 float32 x.squeeze()",
        "3.3 bool paddle.add(a, b)",
        "3.3 float32 regions(x, (2, 3))",
        "3.3 float32 evaluating(nn.LSTM(3, 2))(steps)",
        "3.3 float32 stages.proposals(x, pixel_offset=True)",
        "2.6 float32 stages.collected(features, 9)",
        next(name for name in CASES if "sparse_maxpool" in name),
    ],
)
def test_convert_for_plain_onnxruntime(name, tmp_path):
    session = onnxruntime.InferenceSession(conversion.convert(saved(name, tmp_path)))
    check(name, lambda inputs: session.run(None, inputs))


def test_a_rank_that_later_ops_need_is_checked(tmp_path):
    model = oddconv.load(saved("3.3 float32 x.squeeze().transpose([3, 2, 1, 0])", tmp_path))
    with pytest.raises(ValueError, match=r"squeeze .later ops need the number of axes"):
        model.run({"x": np.ones((1, 2, 3, 4), np.float32)})


@pytest.mark.parametrize("index", [-1, 5])
def test_one_hot_refuses_an_index_outside_its_classes(index, tmp_path):
    model = oddconv.load(saved(next(name for name in CASES if name[:3] == "3.3" and "one_hot" in name), tmp_path))
    with pytest.raises(ValueError, match="less than the depth"):
        model.run({"picks": np.array([[0, index]])})


@pytest.mark.parametrize("counts", [[4, 2], [4, 0, 3], [4, 0, 1]])
def test_roi_align_refuses_counts_that_do_not_fit(counts, tmp_path):
    """The case has three images and six boxes. Cascade R-CNN's export counts a whole batch's boxes as one image's."""

    def recounted(entry):
        attributes = {each["N"]: each["AT"] for each in entry.get("A", [])}
        if "values" in attributes and attributes["dtype"]["D"] == "int32":
            number, size = attributes["values"]["D"][0], attributes["shape"]["D"][0]
            attributes["values"]["D"] = [{**number, "D": count} for count in counts]
            size["D"] = len(counts)
        return entry

    path = saved("3.3 float32 regions(x, (2, 3))", tmp_path) / "model.json"
    path.write_text(json.dumps(json.loads(path.read_text(), object_hook=recounted)))
    with pytest.raises(ValueError, match="a count for each image"):
        oddconv.load(path).run({"x": np.ones((2, 2, 4, 4), np.float32)})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ([{"groups": 2}, {}, {}], "groups=2 is not supported"),
        ([{}, {"subm": False}, {}], "key='a' is also"),
        ([{"key": "a"}, {"subm": False, "key": ""}, {}], "key='a' is also"),
    ],
    ids=["groups", "a strided layer's key", "a key from before a strided layer"],
)
def test_sparse_layers_that_paddle_gets_wrong_are_refused(changes, message, tmp_path):
    path = saved("3.3 float32 parts(keyed(coo(sites, features), (1, 3, 3), (1, 3, 3)))", tmp_path) / "model.json"
    document = json.loads(path.read_text())
    layers = [op for op in document["program"]["regions"][0]["blocks"][0]["ops"] if op["#"] == "1.conv3d_sp"]
    for layer, change in zip(layers, changes, strict=True):
        for attribute in layer["A"]:
            attribute["AT"]["D"] = change.get(attribute["N"], attribute["AT"]["D"])
    path.write_text(json.dumps(document))
    with pytest.raises(ValueError, match=message):
        oddconv.load(path)
