"""Pointcept's packages `pointops` and `pointgroup_ops`, where they are absent.

`pointops.ball_query`, `random_ball_query`, `ball_query_and_group` and `pointgroup_ops.Clustering`, which Pointcept does
not use, import and fail when called. `pointops2` is not served.

The numbers are the originals', with these exceptions. Equally near neighbours come by rising row, not in a heap's
order. An index of -1 gives zeros everywhere, as it does in `grouping`; the other originals read the last row, or
outside the array. Sampling reads the first three columns of wider points, where the original takes their memory for
triples. float64 stays float64. `meanActive`, which only sizes a buffer, has no effect.
"""

from oddconv.compat.module import Made, Module

MODULES = {
    "pointops": Module(
        Made.IF_ABSENT, [f"{__name__}.{file}" for file in ("offsets", "searches", "groups", "attention")], compiled=True
    ),
    "pointgroup_ops": Module(Made.IF_ABSENT, [f"{__name__}.clusters"], compiled=True),
}
