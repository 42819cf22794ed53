"""The cases give each Triton kernel several tiles with a partial one, and take each of its branches both ways.

Conditions are expressions in a kernel's own parameters, tried on the arguments that the cases launch it with.
"""

import ast
import inspect
from collections import defaultdict

import pytest

from oddconv.dispatch import registry
from oddconv.ops.epilogue import NORM
from tests.gpu.cases import CASES
from tests.gpu.declared import declared

pytest.importorskip("triton")

_PIXELS = "out_height * out_width, L.pixels"
_SAMPLING = [_PIXELS, "L.segment, L.lanes", "L.segments, L.together"]
# For each axis along which a kernel is tiled: its length, and a tile's.
AXES = {
    "deform.forward": [*_SAMPLING, "OUTPUTS, BLOCK"],
    "deform.weight_grad": [*_SAMPLING, "OUTPUTS, BLOCK", "tiles, parts"],
    "aggregate.forward": _SAMPLING,
    "sampling.sample_grads": [*_SAMPLING, "OUTPUTS, DEPTH"],
    "attention.forward": ["rows, L.rows", "L.channels, L.lanes"],
    "attention.backward": ["rows, L.rows", "L.channels, L.lanes"],
    "overlap.areas": ["pairs, BLOCK"],
    "nms.clashes": ["count, ROWS", "count, WORD"],
    "contain.inside": ["count, BLOCK"],
    "transposed.forward": [
        "out_height, ROWS * Y.stride",
        "out_width, RUN",
        "out_width * CHANNELS * CHANNELS_LAST, RUN",
    ],
    "transposed.backward": ["height * width, PIXELS", "height * width * CHANNELS_LAST, PIXELS", "CHANNELS, LANES"],
    "rulebook.encode_sites": ["rows, BLOCK"],
    "rulebook.find_repeats": ["rows, BLOCK"],
    "rulebook.mark_cells": ["rows, BLOCK", "cells, 32 * WORDS"],
    "rulebook.list_cells": ["keys.max(), 32 * WORDS"],
    "rulebook.reach_keys": ["rows + 1, BLOCK"],
    "rulebook.decode_keys": ["rows, BLOCK"],
    "rulebook.search": ["outputs, BLOCK"],
    "rulebook.schedule": ["outputs, 1 << BITS", "outputs, TILE"],
    "rulebook.list_pairs": ["outputs, CHUNK"],
    "rulebook.invert": ["outputs, BLOCK"],
    "sparse_conv.convolve": ["out_rows, TILE", "W.inputs, DEPTH", "W.outputs, BLOCK"],
    "sparse_conv.weight_grad": [
        "W.inputs, INPUT_BLOCK",
        "W.outputs, OUTPUT_BLOCK",
        "counts.max(), DEPTH",
        "chunks, parts",
    ],
    "sparse_conv.scale_rows": ["out_rows, ROWS", "CHANNELS, LANES"],
    "sparse_conv.sum_pairs": ["out_rows, ROWS * parts", "CHANNELS, LANES"],
    "neighbours.search": ["outputs, BLOCK"],
    "sparse_pool.reduce": ["out_rows, ROWS", "CHANNELS, LANES"],
    "sparse_pool.collect": ["rows, ROWS", "CHANNELS, LANES"],
}

_PRODUCT = ["mask is None", "L.open", "L.together == 1 or L.lanes != L.segment", "L.together > 4", "L.groups > 1"]
_EPILOGUE = [f"{name} is None" for name in ("bias", *NORM)]
_CHAINED = "successors is not None and (successors >= 0).any()"
# What decides the branches that are not in a kernel's own text: in the functions it calls, and in its data.
CONDITIONS = {
    "deform.forward": [*_PRODUCT, *_EPILOGUE, "CHANNELS_LAST", "len(x) > 1"],
    "deform.weight_grad": [*_PRODUCT, "len(x) > 1"],
    "aggregate.forward": [
        "L.open",
        "L.remove_center",
        "L.together == 1 or L.lanes != L.segment",
        "CHANNELS_LAST",
        "len(x) > 1",
    ],
    "sampling.sample_grads": [*_PRODUCT, "L.remove_center", "len(x) > 1"],
    "transposed.forward": [*_EPILOGUE, "Y.dilation == 1", "X.dilation == 1", "MULTIPLIER > 1", "len(x) > 1"],
    "transposed.backward": ["Y.dilation == 1", "X.dilation == 1", "len(x) > 1"],
    "rulebook.encode_sites": ["findings[0]", "RANK == 4"],
    "rulebook.mark_cells": ["UPWARDS", "AXES[0].dilation == 1", "len(AXES) == 4"],
    "rulebook.list_cells": ["bitmap[pages * WORDS :].all()"],
    "rulebook.reach_keys": ["UPWARDS"],
    "rulebook.search": ["UPWARDS", "centre >= 0", "len(AXES) == 4", "has_order", "has_rows", "step_halvings > 1"],
    "neighbours.search": ["key_rows is None"],
    "sparse_conv.scale_rows": [*_EPILOGUE, _CHAINED],
    "sparse_conv.convolve": [*_EPILOGUE, "W.groups > 1", _CHAINED],
    "sparse_conv.weight_grad": ["W.groups > 1", "counts[1:].any()"],
    "sparse_pool.collect": [_CHAINED],
}


@pytest.fixture(scope="module")
def launches(device, trusted_kernels):
    """The arguments of each launch, by kernel. Only the rulebook's kernels run, as the others' arguments need them."""

    def recording(name, run):
        def record(**arguments):
            found[name].append(arguments)
            if name.startswith("rulebook."):
                run(**arguments)

        return record

    found = defaultdict(list)
    registry.forget()  # a warm kernel is launched directly, past the patch
    with pytest.MonkeyPatch.context() as patch:
        for name, kernel in declared().items():
            patch.setattr(kernel.jitted, "run", recording(name, kernel.jitted.run))
        for case in CASES.values():
            case.run("triton", device)
    registry.forget()
    return found


def own_conditions(kernel):
    tree = ast.parse(inspect.getsource(kernel.jitted.fn))
    return [ast.unparse(node.test) for node in ast.walk(tree) if isinstance(node, ast.If | ast.IfExp)]


def values(expression, launches):
    return [eval(expression, {}, arguments) for arguments in launches]


def test_every_kernel_gets_several_tiles_and_a_partial_one(launches):
    assert AXES.keys() == declared().keys()
    missed = [
        (name, axis)
        for name, axes in AXES.items()
        for axis in axes
        if not any(int(n) > int(tile) and int(n) % int(tile) for n, tile in values(axis, launches[name]))
    ]
    assert missed == []


def test_every_branch_is_taken_both_ways(launches):
    missed = [
        (name, condition)
        for name, kernel in declared().items()
        for condition in own_conditions(kernel) + CONDITIONS.get(name, [])
        if set(map(bool, values(condition, launches[name]))) != {False, True}
    ]
    assert missed == []
