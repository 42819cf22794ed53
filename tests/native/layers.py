"""A small built model for the tests of the library itself: two deformable layers, named first and second."""

import onnx

from tests.models.graphs import floats, save
from tests.native.support import Pair

GRAPH = """(float[N, 4, H, W] x, float[?, 18, ?, ?] offset) => (float[N, 4, H, W] y) {
    t = mmcv.MMCVDeformConv2d<padding = [1, 1]>(x, offset, w)
    y = mmcv.MMCVDeformConv2d<padding = [1, 1]>(t, offset, v) }"""


def two_layers(folder, seed=0):
    path = save(folder, GRAPH, 19, floats(seed, w=(4, 4, 3, 3), v=(4, 4, 3, 3)))
    model = onnx.load(path)
    for node, name in zip(model.graph.node, ("first", "second"), strict=True):
        node.name = name
    onnx.save(model, path)
    return Pair(path)


def image(height=6, width=5):
    return floats(x=(1, 4, height, width), offset=(1, 18, height, width))
