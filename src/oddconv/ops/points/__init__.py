"""The operators on point clouds: find rows by their positions, and gather them.

Points are [n, 3], sample after sample, and `counts` gives each sample's rows. Rows count from the whole array, and -1
is none. A squared distance is (dx * dx + dy * dy) + dz * dz, with each step rounded to the points' dtype, so that every
kernel on every device gives the same answer.
"""

from oddconv.ops.points.farthest import FARTHEST, FarthestProblem
from oddconv.ops.points.gather import GATHER, GatherProblem
from oddconv.ops.points.searches import NEAREST, WITHIN, SearchProblem

__all__ = ["FARTHEST", "GATHER", "NEAREST", "WITHIN", "FarthestProblem", "GatherProblem", "SearchProblem"]
