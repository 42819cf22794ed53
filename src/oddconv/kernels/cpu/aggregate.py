"""Weightless deformable aggregation: the depthwise deformable kernels, with weights of one."""

from oddconv.dispatch.binding import serve
from oddconv.kernels.cpu.deform.backward import TiledDepthwise
from oddconv.kernels.cpu.deform.depthwise import Depthwise
from oddconv.ops.aggregate import AGGREGATE

serve(AGGREGATE, Depthwise)
serve(AGGREGATE.gradient, TiledDepthwise)
