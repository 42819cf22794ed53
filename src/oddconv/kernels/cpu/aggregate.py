"""Weightless deformable aggregation: the depthwise deformable kernels, with weights of one.

x [N, C, H, W], offset [N, G * points * 2, oH, oW], mask [N, G * points, oH, oW] -> out [N, C, oH, oW].
"""

from oddconv.dispatch.binding import serve
from oddconv.kernels.cpu.deform.backward import TiledDepthwise
from oddconv.kernels.cpu.deform.depthwise import Depthwise
from oddconv.ops.aggregate import AGGREGATE

serve(AGGREGATE, Depthwise)
serve(AGGREGATE.gradient, TiledDepthwise)
