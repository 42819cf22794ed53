import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import oddconv
from oddconv.dispatch.explain import recording
from tests.support import SHARED, needs_shared

SUM = "(float[N] a, float[N] b) => (float[N] file) { file = Add(a, b) }"
SPARSE = """({features} f, int32[{indices}] i) => ({features} g, int32[{indices}] j)
    {{ g = Identity(f) j = Identity(i) }}"""


def identity(kind):
    return f"({kind} x) => ({kind} y) {{ y = Identity(x) }}"


@needs_shared
@pytest.mark.parametrize(
    "name",
    [
        "real/aliked",
        "real/gtcrn",
        "onnx/cann_dcnv2",
        "onnx/cann_offsets_input",
        "onnx/onnx_torchvision",
        "onnx/upstream_mask_bias",
        "onnx/upstream_offset_groups",
        "onnx/depthwise_convtranspose",
        "onnx/autoware_implicit_gemm",
        "paddle/second_encoder_pir",
    ],
)
def test_the_authors_outputs_are_reproduced_on_tuned_kernels(command, name):
    folder = SHARED / "models" / name
    with recording() as choices:
        command("run", folder, folder / "inputs.npz", "-o", "out.npz")
    assert choices
    assert "reference" not in {choice.kernel.name for choice in choices}
    with np.load("out.npz") as outputs, np.load(folder / "expected.npz") as expected:
        for output, answer in zip(outputs.values(), expected.values(), strict=True):
            np.testing.assert_allclose(output, answer, rtol=0, atol=2e-5 * np.abs(answer).max())


@pytest.mark.parametrize(
    "inputs", [["both.npz"], ["b=b.npy", "a=a.npy"], ["b.npy", "a=a.npy"], ["b.npy", "a.npz"], ["a=both.npz", "b.npy"]]
)
def test_arrays_find_their_inputs(command, make_model, inputs):
    a, b = np.array([1.0, 2.0]), np.array([10, 20])
    np.savez("both.npz", a=a, b=b, label=3)
    np.savez("a.npz", a=a)
    np.save("a.npy", a)
    np.save("b.npy", b)
    assert "float32" in command("run", make_model(SUM), *inputs, "-o", "out.npz")
    assert np.load("out.npz")["file"].tolist() == [11, 22]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["a.npy"], "NAME=a.npy"),
        (["c=a.npy"], "no input named 'c'"),
        (["a=a.npy"], "missing inputs ['b']"),
        (["both.npz", "a=a.npy"], "given twice"),
        (["none.npz"], "does not exist"),
        (["cut.npz"], "cannot read cut.npz"),
        (["a=huge.npy", "a.npy"], "cannot hold the value 1e+300"),
        (["both.npz", "-o", "both.npz"], "also an input"),
        (["both.npz", "-o", "out.txt"], "ends in .npz"),
        (["both.npz", "--mean", "0.5"], "--mean would have no effect"),
        (["both.npz", "--ray"], "many inputs"),
        (["both.npz", "--threads", "0"], "--threads"),
        (["both.npz", "--fast"], "--fast"),
        ([], "INPUT"),
    ],
)
def test_bad_input_is_one_line_and_writes_nothing(command, make_model, words, message):
    np.save("a.npy", np.ones(2))
    np.save("huge.npy", np.full(2, 1e300))
    np.savez("both.npz", a=np.ones(2), b=np.ones(2))
    Path("cut.npz").write_bytes(Path("both.npz").read_bytes()[:100])
    model = make_model(SUM)
    before = {path: path.read_bytes() for path in Path().iterdir()}
    (line,) = command("run", model, *words, status=2).splitlines()
    assert message in line
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(
    ("kind", "flags", "shape", "pixel"),
    [
        ("float[N, 3, H, W]", "", (1, 3, 4, 6), [1, 0.2, 0]),
        ("float[1, 3, 8, 5]", "--channels bgr --mean 0,0.1,0.5 --std 0.5", (1, 3, 8, 5), [0, 0.2, 1]),
        ("float[1, H, W, 3]", "--resize 2x7 --pixel-max 255 --mean 5", (1, 2, 7, 3), [250, 46, -5]),
        ("uint8[3, H, W]", "--resize 2", (3, 2, 2), [255, 51, 0]),
        ("float[1, 1, H, W]", "--pixel-max 255", (1, 1, 4, 6), [106]),
    ],
)
def test_an_image_is_fitted_to_the_input(command, make_model, kind, flags, shape, pixel):
    Image.new("RGB", (6, 4), (255, 51, 0)).save("a.png")
    command("run", make_model(identity(kind)), "a.png", "-o", "out.npz", *flags.split())
    y = np.load("out.npz")["y"]
    assert y.shape == shape
    np.testing.assert_allclose(y[0, 0, 0] if shape[-1] == 3 else y[..., 0, 0].ravel(), pixel, atol=1e-6)


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--mean 123,116,103", "--pixel-max 255"), ("--resize big", "HEIGHTxWIDTH"), ("--std a", "--std")],
)
def test_bad_image_flags(command, make_model, flags, message):
    Image.new("RGB", (6, 4)).save("a.jpg")
    assert message in command("run", make_model(identity("float[1, 3, H, W]")), "a.jpg", *flags.split(), status=2)


@pytest.mark.parametrize("indices", ["N, 4", "4, N"])
def test_a_cloud_is_voxelised_by_flags(command, make_model, indices):
    Path("a.csv").write_text("x,y,z,i\n0.25,0.5,2.5,10\nnan,0,0,0\n0.75,0.5,2.5,20\n3.5,1.5,0.5,7\n9,0,0,1\n")
    model = make_model(SPARSE.format(features="float16[N, 4]", indices=indices))
    assert "--voxel-size" in command("run", model, "a.csv", status=2)
    printed = command("run", model, "a.csv", "-o", "out.npz", "--voxel-size", "1", "--bounds", "-1,0,0,4,4,4")
    assert "4 points, after dropping 1" in printed
    assert "1 points are outside" in printed
    out = np.load("out.npz")
    assert out["g"].tolist() == [[3.5, 1.5, 0.5, 7], [0.5, 0.5, 2.5, 15]]
    assert (out["j"] if indices == "N, 4" else out["j"].T).tolist() == [[0, 0, 1, 4], [0, 2, 0, 1]]
    assert out["voxel_of_point"].tolist() == [1, -1, 1, 0, -1]


def test_a_cap_on_a_voxels_points_is_used_and_stamped(command, make_model):
    Path("a.csv").write_text("x,y,z,i\n0,0,0,10\n0,0,0,20\n0,0,0,60\n")
    words = ["run", make_model(SPARSE.format(features="float[N, 4]", indices="N, 4")), "a.csv", "-o", "out/"]
    for flags, mean in [([], 30), (["--max-points", 2], 15), (["--max-points", 1], 10)]:
        command(*words, "--voxel-size", 1, *flags)
        with np.load("out/a.npz") as out:
            assert (out["g"].tolist(), out["voxel_of_point"].tolist()) == ([[0, 0, 0, mean]], [0, 0, 0])


@pytest.mark.parametrize("name", ["a.xyz", "a.npy"])
@pytest.mark.parametrize("shape", ["N, 3", "1, N, 3", "1, 3, N"])
def test_survey_points_are_refused_without_an_origin(command, make_model, shape, name):
    Path("a.xyz").write_text("1694510.387 1816497.966 5598.359 9\n")
    sides = [3 if side == "3" else 1 for side in shape.split(", ")]
    np.save("a.npy", np.loadtxt("a.xyz")[:3].reshape(sides))
    words = "run", make_model(identity(f"float[{shape}]")), name, "-o", "out.npz"
    assert "--origin 1694510,1816498,5598" in command(*words, status=2)
    assert "--origin" in command(*words, "--origin", "1694510,0,0", status=2)
    command(*words, "--origin", "1694510,1816497,5598")
    np.testing.assert_allclose(np.load("out.npz")["y"].ravel(), [0.387, 0.966, 0.359], atol=1e-7)


@pytest.mark.parametrize(
    ("kind", "rows", "message"),
    [
        ("float", "50000.123 0 0 1\n50001.123 0 0 1", "--origin"),
        ("float", "1694510.387 0 0 1\n0 0 0 1", "--origin"),
        ("float16", "5000.3 0 0 1\n5001.3 0 0 1", "--origin"),
        ("float", "0 0 0 1700000000.5\n1 0 0 1700000001.5", "--features"),
        ("double", "1694510.387 0 0 1700000000.5", None),
        ("float", "1694510.5 0 0 1", None),
        ("float", "70000.123 0 0 1\n-70000.123 0 0 99999999.5", None),
        ("float16", "70.123 0 0 1", None),
    ],
)
def test_voxels_are_refused_where_their_distance_from_zero_costs_their_detail(command, make_model, kind, rows, message):
    Path("a.xyz").write_text(rows)
    model = make_model(SPARSE.format(features=f"{kind}[N, 4]", indices="N, 4"))
    assert (message or "voxels") in command("run", model, "a.xyz", "--voxel-size", 1, status=2 if message else 0)


def test_bounds_that_miss_the_cloud_are_refused(command, make_model):
    Path("a.xyz").write_text("10 20 30 1")
    words = "run", make_model(SPARSE.format(features="float[N, 4]", indices="N, 4")), "a.xyz", "--voxel-size", 1
    assert "span 10,20,30 to 10,20,30; check --bounds" in command(*words, "--bounds", "0,0,0,4,4,4", status=2)


def test_the_flags_that_settle_a_reading(command, make_model):
    np.array([[7, 1, 2, 3]], "i4").tofile("a.bin")
    words = "run", make_model(identity("float[N, 3]")), "a.bin", "-o", "out.npz"
    assert "--dtype" in command(*words, status=2)
    assert "--columns" in command(*words, "--dtype", "int32", status=2)
    assert "dtype must be" in command(*words, "--dtype", "words", status=2)
    command(*words, "--dtype", "int32", "--columns", 4, "--fields", "id,x,y,z")
    assert np.load("out.npz")["y"].tolist() == [[1, 2, 3]]


def test_an_output_that_cannot_fit_is_refused_with_its_size(command, make_model):
    model = make_model("""(float[1, 2, H, W] x) => (float[1, 2, ?, ?] y) <float[2, 1, 1, 1] w = {1, 1}>
        { y = ConvTranspose<group = 2, strides = [100000, 100000]>(x, w) }""")
    np.save("x.npy", np.ones((1, 2, 20, 20), np.float32))
    assert "GiB" in command("run", model, "x.npy", status=2)


def test_help_and_version_load_nothing_heavy(command):
    assert "demo" in command()
    assert "--voxel-size" in command("run", "--help")
    words = [sys.executable, "-X", "importtime", "-m", "oddconv.cli", "--version"]
    done = subprocess.run(words, capture_output=True, text=True, check=True)
    assert done.stdout == f"oddconv {oddconv.__version__}\n"
    assert not {"numba", "onnx", "onnxruntime", "torch", "ray"} & set(done.stderr.split())
