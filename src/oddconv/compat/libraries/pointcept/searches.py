"""The functions of `pointops` that find rows. Rows are int32, and count from the whole array."""

from torch import Tensor

from oddconv.compat.libraries.pointcept.offsets import counts_of
from oddconv.compat.pointnet2 import sample_stack, threads_for
from oddconv.torch import points

__all__ = ["farthest_point_sampling", "knn_query"]

_FAR = 1e10  # the squared distance of a spare place. A point must be nearer than that to take the place.


def farthest_point_sampling(xyz: Tensor, offset: Tensor, new_offset: Tensor) -> Tensor:
    """The rows [m] picked from `xyz` [n, 3], in order. `new_offset` says where each sample's picks end.

    Later columns are left out: Pointcept's ModelNet passes the normals too.
    """
    counts = counts_of("offset", offset, len(xyz))
    picks = counts_of("new_offset", new_offset)
    if len(picks) != len(counts):
        raise ValueError(f"new_offset must have an end for each of the {len(counts)} samples, got {len(picks)}")
    return sample_stack(xyz[..., :3], counts, picks, threads_for(max(counts, default=0))).int()


def knn_query(
    nsample: int, xyz: Tensor, offset: Tensor, new_xyz: Tensor | None = None, new_offset: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The nearest of `xyz` [n, 3] to each of `new_xyz` [m, 3], or by default to each of themselves.

    Returns:
        Rows and their distances, both [m, nsample]. Spare places hold -1 and 1e5.
    """
    if new_xyz is None or new_offset is None:
        if (new_xyz is not None and new_xyz is not xyz) or (new_offset is not None and new_offset is not offset):
            raise ValueError("new_xyz and new_offset must both be given, or both be left out")
        new_xyz = xyz
        new_offset = offset
    counts = counts_of("offset", offset, len(xyz))
    query_counts = counts_of("new_offset", new_offset, len(new_xyz))
    rows, squares = points.nearest(xyz, new_xyz, nsample, counts=counts, query_counts=query_counts)
    return rows.int().masked_fill(squares >= _FAR, -1), squares.clamp(max=_FAR).sqrt()
