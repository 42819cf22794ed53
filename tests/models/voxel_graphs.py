"""Models of the voxelising and the merging nodes, inputs for them, and NumPy's answers."""

import numpy as np
import onnx

ORIGIN = [0.0, -1.5, 0.25]
SIZE = [0.3, 0.7, 2.0]
GRID = [14, 6, 2]
MAX_VOXELS = 50
MAX_POINTS = 3
MODES = ("sum", "average", "max")


def saved(path, inputs, outputs, nodes):
    """`outputs` maps each name to its type, in ONNX's text form."""
    header = '<ir_version: 9, opset_import: ["" : 19, "oddconv" : 4]>'
    declared = ", ".join(f"{kind} {name}" for name, kind in outputs.items())
    onnx.save(onnx.parser.parse_model(f"{header} g ({inputs}) => ({declared}) {{ {nodes} }}"), path)
    return path


def voxel_model(path, dtype="float"):
    """Hard and dynamic voxelisation, and each reduction of the latter's cells."""
    grid = f"origin = {ORIGIN}, voxel_size = {SIZE}, grid = {GRID}"
    caps = f"max_voxels = {MAX_VOXELS}, max_points = {MAX_POINTS}"
    nodes = f"""
        voxels, cells, counts, voxel_of_point = oddconv.Voxelize<{grid}, {caps}>(points)
        point_cells = oddconv.DynamicVoxelize<{grid}>(points)
    """
    outputs = {
        "voxels": f"{dtype}[?, ?, ?]",
        "cells": "int32[?, 3]",
        "counts": "int32[?]",
        "voxel_of_point": "int64[?]",
        "point_cells": "int32[?, 3]",
    }
    for mode in MODES:
        names = [f"{mode}_cells", mode, f"{mode}_of_point", f"{mode}_counts"]
        nodes += f'{", ".join(names)} = oddconv.DynamicScatter<mode = "{mode}">(point_cells, points)\n'
        outputs |= zip(names, ["int32[?, 3]", f"{dtype}[?, ?]", "int32[?]", "int32[?]"], strict=True)
    return saved(path, f"{dtype}[n, width] points", outputs, nodes)


def clouds(dtype=np.float32):
    """Of many sizes, with points on the borders of cells, outside, not finite, and all in one cell."""
    rng = np.random.default_rng(0)
    for count, width in [(0, 4), (1, 3), (30, 5), (2048, 4), (9000, 19)]:
        points = rng.uniform(-1.5, 5, (count, width))
        points[::3] = points[::3].round(1)
        for start, value in enumerate([np.nan, np.inf, -np.inf, 6e4, -0.0], 1):
            points[start::23, start % 3] = value
        points[7::90, -1] = np.nan
        yield points.astype(dtype)
    yield np.full((5, 4), 100, dtype)
    yield rng.uniform(0.61, 0.62, (3000, 4)).astype(dtype)


def voxel_answers(points):
    """The outputs of `voxel_model`, point by point."""
    positions = points[:, :3].astype(np.promote_types(points.dtype, np.float32))
    located = np.floor((positions - np.float32(ORIGIN)) / np.float32(SIZE))
    inside = ((located >= 0) & (located < GRID)).all(1)
    point_cells = np.where(inside[:, None], located, -1)[:, ::-1].astype(np.int32)
    members = {}
    for point in np.flatnonzero(inside):
        members.setdefault(tuple(point_cells[point]), []).append(point)

    def numbered(cells, dtype):
        voxel_of_point = np.full(len(points), -1, dtype)
        for voxel, cell in enumerate(cells):
            voxel_of_point[members[cell]] = voxel
        return np.int32(cells).reshape(-1, 3), np.int32([len(members[cell]) for cell in cells]), voxel_of_point

    kept = list(members)[:MAX_VOXELS]
    voxels = np.zeros((len(kept), MAX_POINTS, points.shape[1]), points.dtype)
    for voxel, cell in zip(voxels, kept, strict=True):
        voxel[: len(members[cell])] = points[members[cell][:MAX_POINTS]]
    cells, counts, voxel_of_point = numbered(kept, np.int64)
    answers = {
        "voxels": voxels,
        "cells": cells,
        "counts": counts.clip(max=MAX_POINTS),
        "voxel_of_point": voxel_of_point,
        "point_cells": point_cells,
    }
    cells, counts, voxel_of_point = numbered(sorted(members), np.int32)
    for mode, reduce in zip(MODES, (np.sum, np.mean, np.max), strict=True):
        rows = [reduce(points[members[cell]].astype(np.float64), axis=0) for cell in sorted(members)]
        answers[mode] = np.array(rows, points.dtype).reshape(-1, points.shape[1])
        answers |= {f"{mode}_cells": cells, f"{mode}_counts": counts, f"{mode}_of_point": voxel_of_point}
    return answers


def assert_answers(found, expected):
    """Exactly, but for the rounding of sums."""
    assert found.keys() == expected.keys()
    for name, wanted in expected.items():
        if name in ("sum", "average"):
            tolerance = 2e-3 if wanted.dtype == np.float16 else 100 * np.finfo(wanted.dtype).eps
            assert (found[name].dtype, found[name].shape) == (wanted.dtype, wanted.shape)
            np.testing.assert_allclose(found[name], wanted, tolerance, tolerance, err_msg=name)
        else:
            np.testing.assert_array_equal(found[name], wanted, err_msg=name, strict=True)
