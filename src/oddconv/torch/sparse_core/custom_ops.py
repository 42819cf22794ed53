"""The ops beneath the sparse layers: rulebooks, and arithmetic on features and a table."""

from torch import Tensor

from oddconv.ops.cells import CELLS
from oddconv.ops.indices import Indices
from oddconv.ops.neighbours import NEIGHBOURS
from oddconv.ops.rulebook import RULEBOOK
from oddconv.ops.sparse_conv import SPARSE_CONV
from oddconv.ops.sparse_pool import SPARSE_POOL
from oddconv.ops.table import Rulebook
from oddconv.torch.engine.library import Op

rulebook = Op[tuple[Tensor | Indices, Tensor | Rulebook]]("rulebook", RULEBOOK, fixed={"lenient": True})
neighbours = Op[Tensor | Rulebook]("neighbours", NEIGHBOURS)
cells = Op[Tensor | Indices]("cells", CELLS)
sparse_conv = Op("sparse_conv", SPARSE_CONV, lowers=True)
sparse_pool = Op("sparse_pool", SPARSE_POOL)
sparse_conv_inference = Op(
    "sparse_conv_inference",
    SPARSE_CONV,
    lowers=True,
    schema="Tensor features, Tensor weight, Tensor table, Tensor? bias, bool relu, "
    "Tensor? mean, Tensor? var, Tensor? scale, Tensor? shift, float eps",
    renamed={"var": "variance"},
)
# The same with a residual. Exported programs name the one above, so its schema cannot grow.
sparse_conv_fused = Op(
    "sparse_conv_fused",
    SPARSE_CONV,
    lowers=True,
    schema="Tensor features, Tensor weight, Tensor table, Tensor? bias, Tensor? mean, Tensor? variance, "
    "Tensor? scale, Tensor? shift, Tensor? residual, bool relu, float eps",
)
