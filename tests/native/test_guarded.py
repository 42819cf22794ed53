"""Every kind of node on seeded bad inputs, against guard pages and under sanitizers, and with failing allocations."""

import contextlib

import numpy as np
import onnx
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

from oddconv.models.nodes.record import records
from tests.models import point_graphs
from tests.models.graphs import floats
from tests.native import dense_cases
from tests.native.guarded import Case, Guarded, spoilt
from tests.native.test_dense import USUAL

ROUNDS = 30  # spoilt cases for each node and each sound input
GRID = "origin = [0.0, -1.5, 0.25], voxel_size = [0.3, 0.7, 2.0], grid = [14, 6, 2]"
HALVING = "kernel_shape = [3, 3, 2], strides = [2, 2, 2], pads = [1, 1, 0, 1, 1, 0]"
CROSS = [0, 0, 0, 0, 0, 1, 0, 0, -1, 0, 2, 0, -3, 0, 0]
INPUTS = "int32[n, 4] coords, float[n, 4] x, int64[4] extent, float[?, ?] points, float[?, 5] a, float[?, ?, 5] lists"
NODES = f"""
    same, c0, e0 = Rulebook<kind = "submanifold", kernel_shape = [3, 3, 2], lenient = 2>(coords, extent)
    down, coarse, half = Rulebook<kind = "strided", {HALVING}, lenient = 2>(coords, extent)
    up, fine, twice = Rulebook<kind = "transposed", {HALVING}, lenient = 1>(coords, extent)
    back, c1, e1 = Rulebook<kind = "inverse", {HALVING}, lenient = 1>(coarse, half, coords, extent)
    strict, c2, e2 = Rulebook<kind = "submanifold", kernel_shape = [3, 3, 2]>(coarse, half)
    cells = Cells<cell = [2, 2, 2]>(coords)
    reached = Cells<cell = [2, 1, 2], offsets = {CROSS}>(coords)
    near = Neighbours<rank = 3, offsets = {CROSS}>(coords, cells)
    plain = SparseConv<relu = 1>(x, w, same, bias, x)
    grouped = SparseConv<group = 2>(x, w2, down)
    channelwise = SparseConv<group = 4>(x, w4, up, bias)
    again = SparseConv(grouped, w, strict)
    restored = SparseConv(again, w, back)
    largest = SparsePool<mode = "max">(x, down)
    mean = SparsePool<mode = "average">(x, same)
    total = SparsePool<mode = "sum">(x, near)
    merged_coords, merged = Coalesce(coords, x)
    sum_coords, sum = SparseAdd(coords, x, coarse, grouped)
    dense = ToDense<lenient = 1>(coords, x, extent)
    last = ToDense<channels_last = 1>(coarse, grouped, half)
    voxels, voxel_cells, counts, owner = Voxelize<{GRID}, max_voxels = 50, max_points = 3>(points)
    point_cells = DynamicVoxelize<{GRID}>(points)
    scattered_cells, scattered, rows, sizes = DynamicScatter<mode = "max">(point_cells, points)
    areas = BoxOverlap(a, a)
    paired = BoxOverlap<paired = 1>(a, a)
    kept = RotatedNMS(lists, threshold)"""
OUTPUTS = (
    "reached plain channelwise restored largest mean total merged sum dense last voxels scattered areas paired kept"
)


def scene(count):
    rng = np.random.default_rng(count)
    coords = rng.integers(0, (2, 9, 12, 14), (count, 4), np.int32)
    boxes = floats(count, a=(min(count, 37), 5), lists=(2, min(count, 150), 5))
    return {
        "coords": np.unique(coords, axis=0) if count == 300 else coords,
        "extent": np.int64([2, 9, 12, 14]),
        **{name: np.abs(values) * 3 for name, values in boxes.items()},
        **floats(count, x=(len(np.unique(coords, axis=0)) if count == 300 else count, 4), points=(count, 5)),
    }


@pytest.fixture(scope="module")
def lidar(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lidar")
    header = '<ir_version: 9, opset_import: ["" : 19, "oddconv" : 4]>'
    model = onnx.parser.parse_model(f"{header} g ({INPUTS}) => () {{ {NODES} }}")
    for node in model.graph.node:
        node.domain = "oddconv"
        node.name = node.output[0]
    weights = floats(w=(18, 4, 4), w2=(18, 2, 4), w4=(18, 1, 4), bias=(4,)) | {"threshold": np.array(0.1, np.float32)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in OUTPUTS.split())
    onnx.save(model, folder / "source.onnx")
    return Guarded(folder / "source.onnx", folder), [scene(count) for count in (0, 1, 43, 300, 2100)]


@pytest.fixture(scope="module")
def clouds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clouds")
    sizes = [(0, 0, 0), (0, 3, 1), (1, 1, 1), (43, 70, 3), (300, 20, 2), (4500, 9, 1)]
    return Guarded(point_graphs.every_node(folder / "source.onnx"), folder), [point_graphs.feeds(*n) for n in sizes]


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dense")
    sizes = [(0, (3, 4, 2)), (1, (1, 1, 1)), (2, (5, 17, 2)), (1, (11, 7, 3))]
    guarded = Guarded(dense_cases.save(folder / "source.onnx", USUAL), folder)
    return guarded, [dense_cases.feeds(USUAL, *size) for size in sizes]


@pytest.fixture(params=["dense", "lidar", "clouds"])
def subject(request):
    """A built model, and sound inputs for it."""
    return request.getfixturevalue(request.param)


def test_every_kind_of_node_is_here(dense, lidar, clouds):
    kinds = {native.node.op_type for guarded, _ in (dense, lidar, clouds) for native in guarded.graph.nodes}
    assert kinds == {name for name, record in records().items() if record.native}


def test_sound_inputs_and_each_failed_allocation(subject):
    guarded, inputs = subject
    cases = [case._replace(starve=True) for feeds in inputs for case in guarded.cases(feeds)]
    assert set(guarded.run(cases)) == {"ok"}


def test_spoilt_inputs_of_each_node(subject):
    guarded, inputs = subject
    rng = np.random.default_rng(0)
    sound = [case for feeds in inputs for case in guarded.cases(feeds)]
    cases = [spoilt(case, rng, guarded.trusted(case.node)) for case in sound for _ in range(ROUNDS)]
    lines = guarded.run(cases)
    passed = {case.node for case, line in zip(cases, lines, strict=True) if line == "ok"}
    refused = {case.node for case, line in zip(cases, lines, strict=True) if line != "ok"}
    assert passed == refused == set(range(len(guarded.graph.nodes)))


def test_layers_on_the_tables_of_spoilt_sites(lidar):
    guarded, inputs = lidar
    rng = np.random.default_rng(0)
    cases = []
    for feeds in inputs[1:4] * ROUNDS:
        coords, x = spoilt(Case(0, [feeds["coords"], feeds["x"]]), rng).inputs
        with contextlib.suppress(Fail, InvalidArgument):
            cases += [case for case in guarded.cases(feeds | {"coords": coords, "x": x}) if guarded.trusted(case.node)]
    assert len(cases) > ROUNDS
    assert set(guarded.run(cases)) == {"ok"}


def test_the_harness_notices_a_read_past_an_input(lidar):
    guarded, inputs = lidar
    case = next(case for case in guarded.cases(inputs[3]) if "areas" in guarded.graph.nodes[case.node].label)
    with pytest.raises(AssertionError, match="SEGV"):
        guarded.run([case._replace(shift=4)])
